"""Made-up machines with Intel's cards."""

from pathlib import Path

HERE = Path(__file__).parent
I915, XE, MONITORING, ACCEL = (
    "gpu.intel.com/i915",
    "gpu.intel.com/xe",
    "gpu.intel.com/monitoring",
    "npu.intel.com/accel",
)
IGPU, ARC = "0000:00:02.0", "0000:03:00.0"
IGPU_NAME, ARC_NAME = "0000-00-02-0-0x46a6", "0000-03-00-0-0x56a0"


def load(machine, name):
    machine.load(HERE / f"machines/{name}.json")
    return machine


def add_gpu(machine, address, card, device="56a0", driver="i915", render=None, **attributes):
    machine.insert(address, f"8086:{device}", driver, pci_class="03", **attributes)
    machine.add_drm(address, card=card, render=128 + card if render is None else render)


def add_both(machine, igpu=0, arc=1):
    """An integrated GPU and an Arc A770, with these card numbers."""
    add_gpu(machine, IGPU, igpu, "46a6", sriov_totalvfs="7", sriov_numvfs="0")
    add_gpu(machine, ARC, arc)


def sysfs(address, path=""):
    return f"/sys/bus/pci/devices/{address}/{path}"


def nodes(edits):
    return [node.host_path for node in edits.nodes]


def add_npu(machine):
    machine.insert("0000:00:0b.0", "8086:643e", "intel_vpu")
    machine.add_node("0000:00:0b.0", "accel", "accel/accel0", (261, 0))
