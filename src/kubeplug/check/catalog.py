"""All scenarios, and the user's choice among them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Self

from kubeplug.check.scenario import Result, Scenario
from kubeplug.check.scenarios import (
    dp_allocation,
    dp_answers,
    dp_leaks,
    dp_listing,
    dp_restarts,
    dra_claims,
    dra_devices,
    dra_health,
    dra_registration,
    dra_restarts,
    dra_together,
    start,
    staying,
    whole_pods,
)
from kubeplug.errors import ConfigError

_MODULES = (
    start,
    dp_listing,
    dp_allocation,
    dp_answers,
    dp_restarts,
    dp_leaks,
    dra_registration,
    dra_claims,
    dra_devices,
    dra_together,
    dra_health,
    dra_restarts,
    whole_pods,
    staying,
)

# The passive ones come first, while the node of the first start is still there.
SCENARIOS = sorted((scenario for module in _MODULES for scenario in module.SUITE), key=lambda one: not one.passive)
BY_ID = {scenario.id: scenario for scenario in SCENARIOS}


@dataclass(frozen=True)
class Selection:
    only: frozenset[str] = frozenset()
    skipped: frozenset[str] = frozenset()
    accepted: frozenset[str] = frozenset()

    @classmethod
    def parse(
        cls,
        only: Iterable[str] = (),
        skip: Iterable[str] = (),
        accept: Iterable[str] = (),
        known: Collection[str] = BY_ID,
    ) -> Self:
        selection = cls(
            _expand("--only", only, known), _expand("--skip", skip, known), _expand("--accept", accept, known)
        )
        if not (selection.only or frozenset(known)) - selection.skipped:
            raise ConfigError("--skip leaves no scenario to run")
        return selection

    def accepts(self, id: str, result: Result) -> bool:
        """Whether it is a failure or a warning that the user has declared as known."""
        return id in self.accepted and result in (Result.FAIL, Result.WARN)

    def lists(self, scenario: Scenario[Any], kinds: Collection[str]) -> bool:
        """Whether the report has a row for it. The other API's scenarios have none unless they were asked for."""
        if self.only:
            return scenario.id in self.only
        return not kinds or scenario.id.partition(".")[0] in {*kinds, "plugin"}


def _expand(flag: str, values: Iterable[str], known: Collection[str]) -> frozenset[str]:
    ids: set[str] = set()
    for value in values:
        if not (patterns := value.replace(",", " ").split()) and flag == "--only":
            raise ConfigError("--only is empty; give scenario IDs, which --list shows")
        for pattern in patterns:
            if not (matches := [id for id in known if fnmatchcase(id, pattern.lower())]):
                near = get_close_matches(pattern.lower(), known, 1)
                advice = f"did you mean {near[0]}?" if near else "--list shows them"
                raise ConfigError(f"{flag} {pattern!r} matches no scenario; {advice}")
            ids.update(matches)
    return frozenset(ids)
