"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.polling import Poller
from kubeplug.drivers.net.routes import Routes, Uplink, find_routes

__all__ = ["Poller", "Routes", "Uplink", "find_routes"]
