"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.polling import Poller
from kubeplug.drivers.net.routes import Uplink, find_uplinks

__all__ = ["Poller", "Uplink", "find_uplinks"]
