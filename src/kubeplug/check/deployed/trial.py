"""What the scenarios of one run share."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kubeplug.check.deployed.plan import Plan
from kubeplug.check.deployed.probes import Probe, Probes
from kubeplug.check.deployed.settings import DeployedSettings
from kubeplug.check.deployed.survey import Survey
from kubeplug.check.deployed.workspace import Workspace
from kubeplug.cluster.api import Operator


@dataclass
class Timeline:
    show: Callable[[str], None]
    lines: list[str] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def note(self, text: str) -> None:
        self.lines.append(f"{time.monotonic() - self.began:7.3f} s  {text[:600]}")
        self.show(text[:600])


@dataclass
class Trial:
    cluster: Operator
    settings: DeployedSettings
    survey: Survey
    """From before any probe."""
    resources: Sequence[str]
    drivers: Sequence[str]
    timeline: Timeline
    recovery: float | None = None


@dataclass
class Disruption:
    trial: Trial
    plan: Plan
    workspace: Workspace
    probes: Probes
    has_second: bool
    """Whether a second device can be had beside the holder's."""
    holder: Probe | None = None
    """The probe that keeps its device while others come and go."""


T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Step(Generic[T]):
    """A scenario for a deployed plugin."""

    id: str
    why: str
    fix: str
    run: Callable[[T], Awaitable[str]]
    """Returns what it saw if the plugin passes, and raises a `Verdict` if not."""
    needs: Sequence[str] = ()
    """These must have passed, and run even if `--only` leaves them out."""


class Steps(list[Step[T]]):
    def add(
        self, id: str, *, why: str, fix: str, needs: Sequence[str] = ()
    ) -> Callable[[Callable[[T], Awaitable[str]]], Step[T]]:
        def append(run: Callable[[T], Awaitable[str]]) -> Step[T]:
            self.append(Step(id=id, why=why, fix=fix, run=run, needs=needs))
            return self[-1]

        return append
