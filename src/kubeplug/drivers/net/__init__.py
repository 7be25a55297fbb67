"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.routes import Routes, Uplink, find_routes

__all__ = ["Routes", "Uplink", "find_routes"]
