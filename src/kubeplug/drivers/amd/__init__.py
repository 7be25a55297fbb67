"""AMD's GPUs. Not yet built: only the names are taken."""

from kubeplug import Driver, SharingOptions


class Amd(Driver[SharingOptions]):
    name = "gpu.amd.com"
