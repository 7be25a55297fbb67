"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.routes import Routes, Uplink, find_routes
from kubeplug.drivers.net.switchdev import without_representors

__all__ = ["Routes", "Uplink", "find_routes", "without_representors"]
