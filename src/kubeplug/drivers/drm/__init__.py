"""What the drivers of GPUs under the kernel's DRM have in common."""

from kubeplug.drivers.drm.health import CardWatch, cards_with_news, is_asleep
from kubeplug.drivers.drm.options import DrmOptions
from kubeplug.drivers.drm.temperature import Limit, sensors

__all__ = ["CardWatch", "DrmOptions", "Limit", "cards_with_news", "is_asleep", "sensors"]
