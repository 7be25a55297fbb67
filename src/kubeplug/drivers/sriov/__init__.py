"""Virtual functions, subfunctions and whole NICs, from the config of the SR-IOV network device plugin."""

from kubeplug.drivers.sriov.driver import Sriov

__all__ = ["Sriov"]
