"""RDMA hardware for a made-up machine, and configs for it."""

import json

from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings

IB, ROCE, INTEL = "0000:41:00.0", "0000:41:00.1", "0000:c1:00.0"
MELLANOX = {"vendors": ["15b3"]}


def add_card(machine, address, ids, driver, interface, number, *, numa_node=0):
    is_infiniband = interface.startswith("ib")
    machine.insert(address, ids, driver, pci_class="0207" if is_infiniband else "02", numa_node=numa_node)
    machine.add_net_interface(address, interface, link_type="infiniband" if is_infiniband else "ether", flags="0x1003")
    machine.add_rdma(address, f"hca{number}", number, link_layer="InfiniBand" if is_infiniband else "Ethernet")
    if is_infiniband:
        entry = machine.add_node(address, "infiniband_mad", f"infiniband/issm{number}")
        machine.write(f"{entry}/ibdev", f"hca{number}\n")


def add_cards(machine):
    """Two ports of one card, and another vendor's card on the other NUMA node."""
    add_card(machine, IB, "15b3:1017", "mlx5_core", "ib0", 0)
    add_card(machine, ROCE, "15b3:101b", "mlx5_core", "ens1", 1)
    add_card(machine, INTEL, "8086:159b", "ice", "ens2", 2, numa_node=1)
    return machine


def nodes(*numbers):
    """The nodes of these of `add_cards`' devices."""
    names = [f"{kind}{number}" for number in numbers for kind in ("uverbs", "umad")] + ["issm0"] * (0 in numbers)
    return {f"/dev/infiniband/{name}" for name in (*names, "rdma_cm")}


def entry(name="shared", slots=2, **keys):
    """One of `configList`. Without other keys, it has the Mellanox card."""
    return {"resourceName": name, "rdmaHcaMax": slots} | ({} if "devices" in keys else {"selectors": MELLANOX}) | keys


def write_config(directory, *entries, **options):
    options = {"configList": entries} | options if entries else options
    (path := directory / "config.json").write_text(
        json.dumps({"drivers": [{"use": "rdma", "options": options}]}, indent=1)
    )
    return path


def rdma(machine, *entries, **options):
    flags = Flags(config=write_config(machine.root, *entries, **options), host_root=machine.root)
    ((driver, _),) = load_drivers(load_settings(flags)).drivers
    return driver
