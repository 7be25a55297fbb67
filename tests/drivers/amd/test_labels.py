from dataclasses import replace

import pytest

from kubeplug.model.device import Label
from kubeplug.model.labels import label_problem
from tests.drivers.amd.findings import discover
from tests.drivers.amd.machines import APU, MI210, MI300X, RADEON


def own(labels, domain="amd.com"):
    return {name.removeprefix(f"{domain}/gpu."): value for name, value in labels.items() if name.startswith(domain)}


def test_alike_cards_have_plain_labels_and_counted_beta_ones(host):
    for _ in range(2):
        host.add(MI300X, mode=("QPX", "NPS4"))
    labels = discover(host).labels
    common = {"vram": "48G", "cu-count": "76", "simd-count": "304", "family": "AI"}
    by_card = {"device-id": "74a1", "product-name": "AMD_Instinct_MI300X_OAM"}
    assert own(labels) == common | by_card | {
        "driver-version": "6.12.12",
        "driver-src-version": "0123456789ABCDEF0123456",
        "compute-memory-partition": "qpx_nps4",
        "compute-partitioning-supported": True,
        "memory-partitioning-supported": True,
    }
    counts = {f"{kind}.{value}": 8 if kind in common else 2 for kind, value in (common | by_card).items()}
    assert own(labels, "beta.amd.com") == common | by_card | counts


def test_cards_that_differ_are_counted_and_an_excluded_one_is_not(host):
    host.add(APU), host.add(MI210), host.add(MI210)
    labels = own(discover(host).labels)
    assert labels.items() >= {"vram.2G": 1, "vram.64G": 2, "product-name.AMD_Instinct_MI210": 2}.items()
    assert not {"vram", "product-name", "compute-memory-partition"} & labels.keys()
    assert own(discover(host, exclude=("0x15bf",)).labels)["vram"] == "64G"


def test_each_flag_of_the_labeller_is_an_option(host):
    host.write(host.add(MI210), "fw_version/sdma_fw_version", "0x00000019")
    found = discover(host, cu_count=False, driver_version=False, firmware=True)
    assert not [name for name in found.labels if "cu-count" in name or "driver-version" in name]
    assert found.labels["beta.amd.com/gpu.firmware.SDMA0.fw.25"] == 1
    assert "*.feat.* need libdrm" in found.notes[0]


def test_a_consumer_cards_name_comes_from_libdrms_list_and_makes_valid_labels(host):
    host.add(RADEON)
    assert "product-name" not in own(discover(host).labels)
    name = "AMD Radeon(TM) Example 1/Example 2 with a name that is far too long"
    host.machine.write("/usr/share/libdrm/amdgpu.ids", f"# IDs\n1.0.0\n744C,\tCC,\tOther\n744C,\tC8,\t{name}\n")
    labels = discover(host).labels
    assert labels["amd.com/gpu.product-name"].startswith("AMD_RadeonTM_Example_1/")
    assert [label_problem(Label(*label)) for label in labels.items()] == [None] * len(labels)


@pytest.mark.parametrize(
    ("version", "revision", "family"),
    [(90012, 0, "RV"), (100302, 0, "NV"), (100306, 6, "GC_10_3_6"), (100306, 7, "GC_10_3_7"), (990000, 0, None)],
)
def test_the_family_follows_from_the_graphics_core(host, version, revision, family):
    host.write(host.add(replace(APU, gfx_target_version=version)), "ip_discovery/die/0/GC/0/revision", revision)
    assert own(discover(host).labels).get("family") == family
