"""What a scenario is, how it ends, and the evidence that comes with a failure."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, TypeVar

from kubeplug.model.text import excerpt, name_some
from kubeplug.node.timeline import Call, Timeline
from kubeplug.wire.rpc import RpcError, Status

T = TypeVar("T")

_MOST_LINES = 30


@dataclass(frozen=True, kw_only=True)
class Scenario(Generic[T]):
    """One check. `T` is what it is run on: a `Harness`, or the state of a run against a deployed plugin."""

    id: str
    """Users keep these in their CI, so one is never renamed or given another meaning."""
    why: str
    fix: str
    run: Callable[[T], Awaitable[str]]
    """Returns what it saw if the plugin passes, and raises a `Verdict` if not."""
    needs: Sequence[str] = ()
    """Scenarios whose failure leaves this one nothing to try. With --deployed, `--only` brings them along."""
    passive: bool = False
    """It judges the plugin's first start, so it can also tell why that went wrong."""


class Suite(list[Scenario[T]]):
    """One module's scenarios, in the order in which they run."""

    def add(
        self, id: str, *, why: str, fix: str, needs: Sequence[str] = (), passive: bool = False
    ) -> Callable[[Callable[[T], Awaitable[str]]], Scenario[T]]:
        def append(run: Callable[[T], Awaitable[str]]) -> Scenario[T]:
            self.append(Scenario(id=id, why=why, fix=fix, run=run, needs=needs, passive=passive))
            return self[-1]

        return append


class Result(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    SKIP = "skip"


class Verdict(Exception):
    """Ends a scenario with anything but a pass."""

    result: Result


class Fail(Verdict):
    """The plugin makes users lose devices or pods."""

    result = Result.FAIL


class Warn(Verdict):
    """The plugin is slow or untidy."""

    result = Result.WARN


class Skip(Verdict):
    """The scenario cannot be tried."""

    result = Result.SKIP


@dataclass(frozen=True, kw_only=True)
class ScenarioOutcome:
    scenario: Scenario[Any]
    result: Result
    seconds: float = 0.0
    detail: str
    recovery: float | None = None
    """Seconds from the disturbance until the devices were back."""
    accepted: bool = False
    """A failure or warning that the user has declared as known."""
    timeline: Sequence[str] = ()
    log: Sequence[str] | None = ()
    """None if it was not read."""

    @property
    def id(self) -> str:
        return self.scenario.id


def some(items: Iterable[object], most: int = 3, separator: str = ", ") -> str:
    """Names a few of the distinct items, each cut short, since a plugin chooses them."""
    return name_some([excerpt(text)[:300] for text in dict.fromkeys(map(str, items))], most, separator)


def is_refusal(error: RpcError) -> bool:
    """Whether the plugin answered with the error, and did not just time out or go away."""
    return error.status not in (Status.DEADLINE_EXCEEDED, Status.UNAVAILABLE)


def judge(*, failures: Iterable[str] = (), warnings: Iterable[str] = ()) -> None:
    for verdict, problems in (Fail, failures), (Warn, warnings):
        if text := some(problems, separator="; "):
            raise verdict(text)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def timeline_lines(timeline: Timeline, since: float) -> list[str]:
    entries = [(event.time, str(event)) for event in timeline.events] + [
        (call.time, _describe(call)) for call in timeline.calls
    ]
    entries.sort(key=lambda entry: entry[0])
    recent = [entry for entry in entries if entry[0] >= since] or entries
    lines = [f"{time - recent[0][0]:7.3f} s  {text}" for time, text in recent]
    if (hidden := len(lines) - _MOST_LINES) > 0:
        lines[5 : 5 + hidden] = [f"{'':9}  ({hidden:,} more)"]
    return lines


def _describe(call: Call) -> str:
    if call.seconds is None:
        ending = "still open"
    else:
        ending = f"{call.status} after {duration(call.seconds)}" + (f": {excerpt(call.error)}" if call.error else "")
    request = excerpt(" ".join(str(call.request).split()), 120)
    return f"{excerpt(call.subject)}: {call.method}({request}) {ending}"
