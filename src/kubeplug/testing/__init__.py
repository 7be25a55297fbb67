"""Tools for testing drivers and plugins. Installing kubeplug gives pytest the `node` and `machine` fixtures."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kubeplug.node import Constraint, Pod, PodError, Request, Timers, WaitTimeout
    from kubeplug.testing.machine import Machine
    from kubeplug.testing.stub import StubDevice, StubPlugin
    from kubeplug.testing.sync import ServedDriver, SyncNode, SyncStub

__all__ = [
    "Constraint",
    "Machine",
    "Pod",
    "PodError",
    "Request",
    "ServedDriver",
    "StubDevice",
    "StubPlugin",
    "SyncNode",
    "SyncStub",
    "Timers",
    "WaitTimeout",
]


def __getattr__(name: str) -> Any:
    # Every pytest run in the environment imports this package, and most need none of it.
    if name == "Machine":  # It needs none of the node's libraries.
        return importlib.import_module("kubeplug.testing.machine").Machine
    if name in __all__:
        for home in "kubeplug.node", "kubeplug.testing.stub", "kubeplug.testing.sync":
            if hasattr(module := importlib.import_module(home), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
