"""Decides which nodes a held device's container gets at its next start, under both APIs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kubeplug.model.edits import DeviceNode
from kubeplug.plugin.holdings.availability import Holding, Orphans, not_covered, overlap
from kubeplug.plugin.holdings.offers import Offer, OfferIndex
from kubeplug.system.files import (
    Identity,
    identity,
    is_still_at,
)

_REPLACED = 0, 0


class Following:
    """A replug makes a node anew. So a node's inode tells whether it is still the one that the device had."""

    def __init__(self, index: Callable[[], OfferIndex], orphans: Callable[[], Orphans]) -> None:
        self._index = index
        self._orphans = orphans
        self._inodes: dict[tuple[str, str], dict[str, tuple[str, Identity | None]]] = {}
        """By resource and device, each host path with our own path to it, and the file that was last seen there."""

    def destination(self, holding: Holding, offer: Offer | None, paths: Sequence[str]) -> Offer | None:
        """Returns the device that the holding may move to from `paths`: its ID's, or else one with its hardware."""
        if not (offer := offer or (self._index().with_hardware(holding) if holding.follows else None)):
            return None
        present = [node.host_path for node in offer.device.edits.nodes]
        for orphan in self._orphans().overlapping(not_covered(offer.hardware, holding.hardware)):
            # Another pod has that hardware. Unless ours has really moved, as when two swap, it stays where it is.
            has_moved = present == list(paths) or any(self._is_replaced(holding, path) for path in paths)
            if orphan.holding.key != holding.key and (orphan.offered_as is None or not has_moved):
                return None
        if holding.follows and present != list(paths) and self._is_at_anothers_path(offer):
            return None
        if holding.follows:
            self.remember((holding.resource, holding.device), offer)
        return offer

    def _is_at_anothers_path(self, offer: Offer) -> bool:
        """Whether a pod that was granted other hardware, and cannot follow that, would get this at a restart."""
        return any(
            overlap(self._index().behind(other, shared=False), offer.hardware)
            for other in (orphan.holding for orphan in self._orphans().all)
            if not other.follows and not overlap(other.hardware[:1], offer.hardware)
        )

    def traced(self, holding: Holding) -> Holding | None:
        """Returns a grant that was recorded without its hardware, with the one device that its nodes lead to now.

        That must be stored, since after a replug they would tell of another.
        """
        known = self._index().identified(holding)
        if not self._index().is_one_device(known.hardware):  # A long ID counts as hardware, in case it names some.
            known = replace(known, hardware=tuple(sorted(self._index().behind(holding))))
        return known if known.nodes and self._index().is_one_device(known.hardware) else None

    def remember(self, device: tuple[str, str], offer: Offer) -> None:
        """Notes which files the offer's nodes are now."""
        self._inodes[device] = {node.host_path: self._look(node.host_path) for node in offer.device.edits.nodes}

    def forget(self, device: tuple[str, str]) -> None:
        """Drops what was noted. A replug under one pod says nothing of the next pod's nodes."""
        self._inodes.pop(device, None)

    def forget_all_but(self, holdings: Iterable[Holding]) -> None:
        if self._inodes:
            held = {(holding.resource, holding.device) for holding in holdings}
            self._inodes = {device: seen for device, seen in self._inodes.items() if device in held}

    def is_lost(self, holding: Holding, host_path: str) -> bool:
        """Whether a node of a holding with no destination has gone, or has passed to other hardware."""
        behind = self._index().behind(replace(holding, nodes=((host_path, ""),)), shared=False)
        return self._is_replaced(holding, host_path) or (
            bool(behind) and not overlap(behind, holding.hardware or behind)
        )

    def _is_replaced(self, holding: Holding, host_path: str) -> bool:
        seen = self._inodes.setdefault((holding.resource, holding.device), {})
        if host_path not in seen or seen[host_path][1] is None:
            seen[host_path] = self._look(host_path)
        located, inode = seen[host_path]
        if is_replaced := inode == _REPLACED or (inode is not None and not is_still_at(located, inode)):
            seen[host_path] = located, _REPLACED  # For good, since inodes are reused.
        return is_replaced

    def _look(self, host_path: str) -> tuple[str, Identity | None]:
        located = self._index().locate(host_path)
        return located, identity(located)


def followed_nodes(granted: Sequence[tuple[str, str]], offer: Offer) -> list[DeviceNode | None]:
    """Returns, for each node that was granted, the one that the device has for it now."""
    if len(present := offer.device.edits.nodes) == len(granted):
        return list(present)
    by_container_path = {node.container_path: node for node in present}
    return [by_container_path.get(path) for _, path in granted]
