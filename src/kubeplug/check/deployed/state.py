"""What the scenarios of one run share."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kubeplug.check.deployed.plan import ProbePlan
from kubeplug.check.deployed.probes import Probe, Probes
from kubeplug.check.deployed.settings import DeployedSettings
from kubeplug.check.deployed.survey import NodeSurvey
from kubeplug.check.deployed.workspace import Workspace
from kubeplug.cluster.api import Operator


@dataclass
class ProgressLog:
    show: Callable[[str], None]
    lines: list[str] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def note(self, text: str) -> None:
        self.lines.append(f"{time.monotonic() - self.began:7.3f} s  {text[:600]}")
        self.show(text[:600])


@dataclass
class DeployedRun:
    cluster: Operator
    settings: DeployedSettings
    survey: NodeSurvey
    """From before any probe."""
    resources: Sequence[str]
    drivers: Sequence[str]
    timeline: ProgressLog
    recovery: float | None = None


@dataclass
class Disruption:
    trial: DeployedRun
    plan: ProbePlan
    workspace: Workspace
    probes: Probes
    has_second: bool
    """Whether a second device can be had beside the holder's."""
    holder: Probe | None = None
    """The probe that keeps its device while others come and go."""
