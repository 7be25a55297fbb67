"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.routes import Routes, Uplink, find_routes
from kubeplug.drivers.net.switchdev import without_representors

__all__ = ["LONGEST_ATTRIBUTE", "Routes", "Uplink", "find_routes", "without_representors"]

LONGEST_ATTRIBUTE = 64
"""Bytes of text in a ResourceSlice. Multus wants a resource's whole name there, which can be longer."""
