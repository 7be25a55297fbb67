"""What the drivers of GPUs under the kernel's DRM have in common."""

from kubeplug.drivers.drm.health import CardWatch
from kubeplug.drivers.drm.options import DrmOptions

__all__ = ["CardWatch", "DrmOptions"]
