"""A directory of named configs, and which of them a label's value chooses, by the rules of NVIDIA's config-manager."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubeplug.config.document import parse_document
from kubeplug.config.settings import Flags
from kubeplug.errors import ConfigError
from kubeplug.model.names import QUALIFIED_NAME, is_label_key
from kubeplug.model.text import name_some

DEFAULT_LABEL = "nvidia.com/device-plugin.config"
FALLBACKS = ("named", "single", "empty")

EMPTY = "<empty>"
"""The choice of the fallback `empty`. No label can have this value."""
EMPTY_CONFIG = b"version: v1\n"


@dataclass(frozen=True)
class NamedConfigs:
    directory: Path
    label: str = DEFAULT_LABEL
    default: str | None = None
    fallbacks: Sequence[str] = ("named", "single")

    def __post_init__(self) -> None:
        if not is_label_key(self.label):
            raise ConfigError(f"--config-label: {self.label[:80]!r} is no label's name; give one like {DEFAULT_LABEL}")
        if unknown := [each for each in self.fallbacks if each not in FALLBACKS]:
            raise ConfigError(f"--config-fallbacks: {unknown[0][:80]!r} is unknown; use {', '.join(FALLBACKS)}")

    def names(self) -> list[str]:
        """The files that a label can name, but for drivers' code. That leaves out a ConfigMap's `..data`."""
        try:
            entries = os.listdir(self.directory)
        except OSError as error:
            raise ConfigError(f"--config-directory: cannot list {self.directory}: {error.strerror}") from error
        possible = (name for name in entries if QUALIFIED_NAME.fullmatch(name) and not name.endswith(".py"))
        return sorted(name for name in possible if os.path.isfile(self.directory / name))

    def choose(self, value: str) -> str:
        """Takes the label's value, which is only ever compared with the names. Raises `ConfigError`."""
        names = self.names()
        there = f"{self.directory} has {name_some(names, 20) if names else 'no config'}"
        if wanted := value or self.default:
            if wanted not in names:
                asker = f"the Node's label {self.label}" if value else "--default-config"
                raise ConfigError(f"{asker} names the config {wanted[:80]!r}, but {there}; correct it, or add that")
            return wanted
        for fallback in self.fallbacks if names else ():
            if fallback == "named" and "default" in names:
                return "default"
            if fallback == "single" and len(names) == 1:
                return names[0]
            if fallback == "empty":
                return EMPTY
        raise ConfigError(
            f"the Node has no label {self.label}, no fallback applies, and {there}; set the label, or --default-config"
        )

    def applied_to(self, flags: Flags, name: str) -> Flags:
        document = parse_document(EMPTY_CONFIG, EMPTY) if name == EMPTY else None
        return replace(flags, config=self.directory / name, piped_config=document)
