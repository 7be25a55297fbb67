"""For a kubeplug in a process of its own."""

from kubeplug.drivers import sriov


class Sriov(sriov.Sriov):
    rescan_interval = 3600
