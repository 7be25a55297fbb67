"""The names of `kubeplug.scheduling` that the node's parts share."""

from kubeplug.scheduling.allocator import allocate
from kubeplug.scheduling.claims import Constraint, Request, Unschedulable
from kubeplug.scheduling.devices import PublishedDevice, current_pools, published_devices

__all__ = [
    "Constraint",
    "PublishedDevice",
    "Request",
    "Unschedulable",
    "allocate",
    "current_pools",
    "published_devices",
]
