"""How one section of a config file treats its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Slip = tuple[Literal["error", "warning"], tuple[str | int, ...], str]
"""A valid value that is unlikely to be meant: how grave that is, the keys that lead to it, and the cause and fix."""


@dataclass(frozen=True, kw_only=True)
class KeyRules:
    """A class of options may have these as its `key_rules`. By default every unknown key is an error."""

    shorthand: str | None = None  # The key that a bare string stands for.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other spellings, which are accepted.
    synonyms: Mapping[str, str] = field(default_factory=dict)  # Not accepted, but the message names the right key.
    trims: bool = False  # Text loses the white space around it, and empty text is as good as no key.
    never_blank: tuple[str, ...] = ()  # Keys that need a value if they are there at all.
    wider_blank: tuple[str, ...] = ()  # Keys that may be blank, with a warning, since the default gives the most.
    lenient: bool = False  # An unknown key is a warning, unless losing it could expose more than was meant.
    restricting: tuple[str, ...] = ()  # Keys that limit access, so that a near miss of one is always an error.
    narrowing: str = "remove it"  # What to do instead of a made-up key that holds devices back.
    selects: bool = False  # Its keys narrow a match, so a key that resembles none is taken to restrict too.
    neighbour: str | None = None  # A class whose keys may stray into this section.
    slips: str | None = None  # As `module:name`, a function that takes the section and yields each `Slip` in it.
    sized_by: str | None = None  # The key to blame if `sizes()`, of resource, devices and IDs, passes a limit.
