"""Intel's GPUs and NPUs. Not yet built: only the names are taken."""

from kubeplug import Driver, SharingOptions


class Intel(Driver[SharingOptions]):
    name = "gpu.intel.com"


class IntelNpu(Driver[SharingOptions]):
    name = "npu.intel.com"
