"""AMD's GPUs, in place of AMD's device plugin, node labeller and DRA driver."""

from kubeplug.drivers.amd.driver import Amd

__all__ = ["Amd"]
