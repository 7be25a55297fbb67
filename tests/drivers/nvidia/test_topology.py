import shutil

from kubeplug.drivers.nvidia.hardware import Gpu
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.options import Flags
from kubeplug.testing import Machine


def test_a_gpu_keeps_its_place_while_sysfs_is_unreadable_or_lacks_it(tmp_path):
    def place():
        found = files.with_topology(Gpu(uuid="GPU-0", index=0, pci_address="0000:81:00.0"))
        return found.numa_node, found.pcie_root

    machine, files = Machine(tmp_path), HostFiles(tmp_path, Flags())
    assert place() == (None, None)
    directory = machine.insert("0000:81:00.0", "10de:20b0", numa_node=1, behind="pci0000:80")
    assert place() == (1, "pci0000:80")
    (attribute := machine.path(f"{directory}/numa_node")).unlink()
    attribute.mkdir()
    assert place() == (1, "pci0000:80")
    shutil.rmtree(machine.path("/sys"))
    assert place() == (1, "pci0000:80")
