import json
import stat

import pytest

from kubeplug import Api, KubeplugError
from tests.drivers.host.machine import placed
from tests.drivers.sriov.machine import RESOURCE, VARIABLE, VFS, Scan, resource

INFO = "/var/run/k8s.cni.cncf.io/devinfo/dp"


def sections(edits, id):
    info = json.loads(edits.env[f"{VARIABLE}_INFO"])[id]
    assert info.pop("generic") == {"deviceID": id}
    return info


def device_info(machine, id):
    path = machine.path(f"{INFO}/intel.com-vf-{id}-device.json")
    assert stat.S_IMODE(path.stat().st_mode) == 0o444
    return json.loads(path.read_text())


def test_variables_list_the_devices_in_the_order_asked_for_and_keep_hyphens(machine):
    first, second = machine.add_nic("41", "a", 2)
    edits = machine.scan(name="net-a", resourcePrefix="my-co.example").prepare(second, first)
    assert edits.nodes == ()
    assert edits.env == {
        "PCIDEVICE_MY-CO_EXAMPLE_NET-A": "0000:41:10.1,0000:41:10.0",
        "PCIDEVICE_MY-CO_EXAMPLE_NET-A_INFO": '{"0000:41:10.0":{"generic":{"deviceID":"0000:41:10.0"}},'
        '"0000:41:10.1":{"generic":{"deviceID":"0000:41:10.1"}}}',
    }


def test_one_grant_of_two_resources_sets_the_variables_of_both(machine):
    first, second = machine.add_nic("41", "a", 2)
    edits = Scan(machine.driver(resource({"pfNames": ["a#0"]}, "x"), resource())).prepare()
    assert (edits.env["PCIDEVICE_INTEL_COM_X"], edits.env[VARIABLE]) == (first, second)


def test_vfio_vhost_and_extra_information(machine):
    first, second = machine.add_nic("41", "a", 2, "vfio-pci")
    machine.touch("/dev/vhost-net", "/dev/net/tun")
    extra = {"*": {"token": "all", "zone": 'a "b"'}, second: {"token": "own"}}
    edits = machine.scan(VFS | {"needVhostNet": True}, additionalInfo=extra).prepare()
    assert list(placed(edits)) == ["/dev/vfio/vfio", "/dev/vfio/0", "/dev/vhost-net", "/dev/net/tun", "/dev/vfio/1"]
    assert {node.permissions for node in edits.nodes} == {"rw"}
    assert sections(edits, first)["extra"] == extra["*"]
    assert sections(edits, second) == {
        "vfio": {"mount": "/dev/vfio/vfio", "dev-mount": "/dev/vfio/1"},
        "vhost": {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"},
        "extra": {"token": "own", "zone": 'a "b"'},
    }
    assert device_info(machine, first) == {"type": "pci", "version": "1.1.0", "pci": {"pci-address": first}}


def test_a_missing_vhost_net_is_named(machine):
    (vf,) = machine.add_nic("41", "a", 1)
    scan = machine.scan(VFS | {"needVhostNet": True})
    assert sections(scan.prepare(), vf) == {}
    assert "there is no /dev/vhost-net" in scan.notes


def test_a_group_without_an_iommu_has_its_plain_name_and_a_warning(machine):
    machine.add_nic("41", "a", 1, "vfio-pci")
    machine.path("/dev/vfio/0").rename(machine.path("/dev/vfio/noiommu-0"))
    assert placed(machine.scan().prepare())["/dev/vfio/0"] == "/dev/vfio/noiommu-0"
    assert "all of the host's memory" in machine.scan().notes
    machine.path("/dev/vfio/noiommu-0").unlink()
    assert machine.scan().ids == []
    assert "left out 0000:41:10.0: there is no VFIO node" in machine.scan().notes


def test_functions_of_one_iommu_group_are_one_piece_of_hardware(machine):
    first, second = machine.add_nic("41", "a", 2, "vfio-pci")
    machine.join_iommu_group(second, 0)
    scan = machine.scan()
    assert [{f"pci/{first}", f"pci/{second}"} <= set(device.hardware) for device in scan.devices] == [True, True]
    assert "only one pod at a time can open IOMMU group 0" in scan.notes
    machine.bind(second, "iavf")
    assert machine.scan().problems == {
        first: f"VFIO cannot open IOMMU group 0 while {second} is bound to iavf; bind that to vfio-pci too"
    }


def test_uio(machine):
    (vf,) = machine.add_nic("41", "a", 1, "igb_uio")
    assert "there is no UIO node" in machine.scan().notes
    machine.add_node(vf, "uio", "uio3")
    edits = machine.scan().prepare()
    assert (list(placed(edits)), sections(edits, vf)) == (["/dev/uio3"], {"uio": {"mount": "/dev/uio3"}})


def test_rdma_nodes_come_only_with_is_rdma(machine):
    _, vf = machine.add_nic("41", "a", 2)
    machine.add_rdma(vf, "mlx5_4", 4)
    machine.write(f"{machine.add_node(vf, 'infiniband_mad', 'infiniband/issm4')}/ibdev", "mlx5_4\n")
    assert machine.scan().prepare().nodes == ()
    edits = machine.scan({"isRdma": True}).prepare()
    paths = {name.rstrip("4"): f"/dev/infiniband/{name}" for name in ("uverbs4", "umad4", "issm4", "rdma_cm")}
    assert set(placed(edits)) == set(paths.values())
    assert sections(edits, vf) == {"rdma": paths | {"rdma_dev": "mlx5_4"}}
    assert device_info(machine, vf)["pci"] == {"pci-address": vf, "rdma-device": "mlx5_4"}


def test_vdpa(machine):
    vhost, virtio, _ = machine.add_nic("41", "a", 3, "mlx5_core")
    machine.add_on_bus(virtio, "vdpa", "vdpa1", "virtio_vdpa")
    machine.touch(f"{machine.add_on_bus(vhost, 'vdpa', 'vdpa0', 'vhost_vdpa')}/vhost-vdpa-7/dev", "/dev/vhost-vdpa-7")
    edits = machine.scan({"vdpaType": "vhost"}).prepare()
    assert list(placed(edits)) == ["/dev/vhost-vdpa-7"]
    assert sections(edits, vhost) == {"vdpa": {"mount": "/dev/vhost-vdpa-7"}}
    assert device_info(machine, vhost) == {
        "type": "vdpa",
        "version": "1.1.0",
        "vdpa": {"parent-device": "vdpa0", "driver": "vhost", "path": "/dev/vhost-vdpa-7", "pci-address": vhost},
    }
    edits = machine.scan({"vdpaType": "virtio"}).prepare()
    assert (edits.nodes, edits.env[VARIABLE], sections(edits, virtio)) == ((), virtio, {"vdpa": {}})
    assert device_info(machine, virtio)["vdpa"] == {"parent-device": "vdpa1", "driver": "virtio", "pci-address": virtio}


def test_device_information_follows_the_hosts_links_and_a_failure_names_the_directory(machine):
    (vf,) = machine.add_nic("41", "a", 1)
    machine.link("/var/run", "/run")
    machine.touch("/run")
    with pytest.raises(KubeplugError, match=f"cannot write {INFO}/.*writable"):
        machine.scan().prepare()
    machine.path("/run").unlink()
    machine.scan().prepare()
    assert (machine.root / f"run/k8s.cni.cncf.io/devinfo/dp/intel.com-vf-{vf}-device.json").exists()


def test_use_cdi_gives_the_nodes_by_the_plugins_cdi_names(machine, request):
    (vf,) = machine.add_nic("41", "a", 1, "vfio-pci")
    machine.add_nic("42", "b", 1)
    cdi = machine.path("/run/cdi")
    request.applymarker(pytest.mark.kubeplug(cdi_directories=[cdi]))
    node = request.getfixturevalue("node")
    node.serve(machine.driver(**{"use-cdi": True}))
    pod = node.admit({RESOURCE: 2})
    assert (pod.edits.cdi_devices, sorted(pod.edits.env[VARIABLE].split(","))[0]) == ((f"intel.com/net-pci={vf}",), vf)
    (spec,) = (json.loads(path.read_text()) for path in cdi.iterdir())
    (entry,) = spec["devices"]
    assert [each["path"] for each in entry["containerEdits"]["deviceNodes"]] == ["/dev/vfio/vfio", "/dev/vfio/0"]


def test_use_cdi_leaves_no_spec_of_what_is_gone_and_names_the_plugins_own(machine, tmp_path):
    (vf,) = machine.add_nic("41", "a", 1, "vfio-pci")
    driver = machine.driver(useCdi=True, state_directory=tmp_path)
    driver.served_through = Api.DEVICE_PLUGIN
    assert Scan(driver).notes == ""
    (spec,) = machine.path("/run/cdi").iterdir()
    machine.unplug(vf)
    machine.write("/run/cdi/sriov-dp-intel.com-net-pci-vf.yaml", "kind: intel.com/net-pci\n")
    assert "has the plugin's sriov-dp-intel.com-net-pci-vf.yaml; delete" in Scan(driver).notes
    assert not spec.exists()


def test_device_information_is_back_after_a_reboot_that_brings_no_allocate(machine, node):
    (vf,) = machine.add_nic("41", "a", 1)
    assert machine.scan().ids == [vf]
    assert not machine.path(INFO).exists()  # Looking changes nothing.
    node.serve(machine.driver())
    assert device_info(machine, vf)["pci"] == {"pci-address": vf}


def test_a_scan_that_saw_the_interface_just_before_a_rebind_still_gives_the_vfio_nodes(machine):
    (vf,) = machine.add_nic("41", "a", 1, "vfio-pci")
    machine.add_net_interface(vf, "av0")
    assert [node.host_path for node in machine.scan().prepare().nodes] == ["/dev/vfio/vfio", "/dev/vfio/0"]
