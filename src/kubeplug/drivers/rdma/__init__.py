"""Shared RDMA devices. Not yet built: only the names are taken."""

from kubeplug import Driver, SharingOptions


class Rdma(Driver[SharingOptions]):
    name = "rdma.devic.es"
