"""RDMA devices that many pods share, in place of the RDMA shared device plugin."""

from kubeplug.drivers.rdma.driver import Rdma

__all__ = ["Rdma"]
