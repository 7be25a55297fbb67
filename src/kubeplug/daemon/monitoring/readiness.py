"""Whether we are of use to the node, and if not, why. No I/O."""

from collections.abc import Iterable, Iterator, Mapping

from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.state import State


def reasons_not_ready(inventories: Iterable[Inventory], states: Mapping[str, State]) -> Iterator[str]:
    """A node that has none of the hardware is ready, or it would hold up a whole rollout."""
    for inventory in inventories:
        snapshot = inventory.snapshot.value
        if snapshot.failure or not snapshot.attempted:
            yield f"{inventory.driver.name}: {snapshot.failure or 'the first discovery has not ended'}"
    for name, state in states.items():
        if not state.ready:
            yield f"{name}: {state.detail}"
