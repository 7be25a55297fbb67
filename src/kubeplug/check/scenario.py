"""What a scenario is."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from kubeplug.check.harness import Bench

Body = Callable[[Bench], Awaitable[str]]
"""Returns what it saw if the plugin passes, and raises a `Verdict` if not."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    id: str
    """Users keep these in their CI, so one is never renamed or given another meaning."""
    why: str
    fix: str
    run: Body
    needs: Sequence[str] = ()
    """Scenarios whose failure leaves this one nothing to try."""
    passive: bool = False
    """It judges the plugin's first start, so it can also tell why that went wrong."""


class Suite(list[Scenario]):
    """One module's scenarios, in the order in which they run."""

    def add(
        self, id: str, *, why: str, fix: str, needs: Sequence[str] = (), passive: bool = False
    ) -> Callable[[Body], Body]:
        def append(run: Body) -> Body:
            self.append(Scenario(id=id, why=why, fix=fix, run=run, needs=needs, passive=passive))
            return run

        return append
