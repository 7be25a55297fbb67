"""What the drivers of network hardware have in common."""

from kubeplug.drivers.net.polling import Poller

__all__ = ["Poller"]
