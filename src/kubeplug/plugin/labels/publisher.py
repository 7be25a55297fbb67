"""Keeps one place's labels in step with the drivers'. Stopping removes none, so a restart changes nothing."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Protocol

from kubeplug.errors import describe
from kubeplug.model.dra_names import dns_label
from kubeplug.model.labels import ByDriver, JoinedLabels, join_labels
from kubeplug.model.text import printable
from kubeplug.plugin.dra.leader import Leadership
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.timers import Timers
from kubeplug.system.containment import keep_trying
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import TokenBucket
from kubeplug.system.tasks import background, first_of

log = logging.getLogger(__name__)

_BURST = 10

Decide = Callable[[ByDriver], JoinedLabels]
"""From the labels that are published to those that should be."""


class Target(Protocol):
    name: str
    """For messages. Of the instances on a node that have the same one, one writes."""

    async def write(self, decide: Decide) -> Sequence[str]:
        """Reads the labels, and writes only if they are to change. Returns notes on those that are left out."""

    async def changed(self) -> None:
        """Waits until somebody may have changed what `write` left."""


@dataclass(frozen=True)
class Discovered:
    drivers: Sequence[tuple[str, Mapping[str, str]]] = ()
    unsure: Collection[str] = ()
    """The drivers whose discovery has not run to its end."""
    has_unloaded: bool = True
    """Whether the config has a driver whose code did not load, and whose name is therefore unknown."""


def wanted_labels(discovered: Discovered, published: ByDriver) -> JoinedLabels:
    """Only a whole discovery withdraws a driver's labels, so a restart into a failing one keeps them."""
    drivers = [
        (name, {**published.get(printable(name), {}), **labels} if name in discovered.unsure else labels)
        for name, labels in discovered.drivers
    ]
    served = {printable(name) for name, _ in drivers}
    others = [(name, labels) for name, labels in published.items() if discovered.has_unloaded and name not in served]
    return join_labels([*drivers, *others])


class LabelPublisher:
    def __init__(
        self,
        target: Target,
        inventories: Latest[Sequence[Inventory]],
        has_unloaded: Latest[bool],
        paths: KubeletPaths,
        timers: Timers,
    ) -> None:
        self.notes: Sequence[str] = ()
        """What is not published, and why."""
        self._target = target
        self._inventories = inventories
        self._has_unloaded = has_unloaded
        self._discovered = Latest(Discovered())
        self._limiter = TokenBucket(_BURST, timers.label_write)
        self._leadership = Leadership("labels", paths.own_directory / "labels" / f"{dns_label(target.name)}.lock")

    async def run(self) -> NoReturn:
        """While two instances overlap, the older one writes, or their configs would take turns."""
        try:
            async with background(self._follow_drivers()):
                while True:
                    if not self._leadership.try_take():
                        self._tell([self._leadership.problem or f"another instance writes {self._target.name}"])
                        await self._leadership.taken()
                    writing = keep_trying(f"writing {self._target.name}", self._keep_writing)
                    await first_of(self._leadership.lost(), writing)
        finally:
            self._leadership.release()

    async def _follow_drivers(self) -> NoReturn:
        while True:
            inventories, has_unloaded = self._inventories.value, self._has_unloaded.value
            seen = [(each, each.snapshot.value) for each in inventories]
            drivers = [(each.driver.name, snapshot.labels) for each, snapshot in seen]
            unsure = {each.driver.name for each, snapshot in seen if not snapshot.complete}
            self._discovered.set(Discovered(drivers, unsure, has_unloaded))
            await first_of(
                self._inventories.changed_from(inventories),
                self._has_unloaded.changed_from(has_unloaded),
                *(each.snapshot.changed_from(snapshot) for each, snapshot in seen),
            )

    async def _keep_writing(self) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(self._limiter.delay())
                self._limiter.take()
                discovered = self._discovered.value
                self._tell(await self._target.write(partial(wanted_labels, discovered)))
                await first_of(self._discovered.changed_from(discovered), self._target.changed())
        except Exception as error:
            self.notes = [f"cannot write {self._target.name}: {describe(error)}"]
            raise

    def _tell(self, notes: Sequence[str]) -> None:
        for note in fresh(self.notes, notes):
            log.info("%s", note)
        self.notes = notes
