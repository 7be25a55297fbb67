"""SR-IOV functions. Not yet built: only the names are taken."""

from kubeplug import Driver, SharingOptions


class Sriov(Driver[SharingOptions]):
    name = "sriov.devic.es"
