"""Intel's GPUs and NPUs. Each driver is imported when it is asked for, so that neither pays for the other."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Intel", "IntelNpu"]

if TYPE_CHECKING:
    from kubeplug.drivers.intel.gpu import Intel
    from kubeplug.drivers.intel.npu import IntelNpu
else:

    def __getattr__(name: str) -> object:
        if module := {"Intel": "gpu", "IntelNpu": "npu"}.get(name):
            return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
