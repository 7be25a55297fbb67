"""Judges adapters by the states of their ports, and the node by RDMA's namespace mode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from kubeplug import Health, name_some
from kubeplug.drivers.rdma.adapters import Adapter
from kubeplug.linux import NetInterface, RdmaDevice, Sysfs

EXCLUSIVE_MODE = (
    "RDMA's namespace mode is exclusive, so a pod with a network of its own sees no shared device; "
    "run `rdma system set netns shared` on the host, or give out VFs with the sriov driver"
)

_CARRYING = "ACTIVE", "ACTIVE_DEFER"  # The second rides out a short error of the link.
_IFF_UP = 1


def is_exclusive(sysfs: Sysfs, seen: dict[str, str]) -> bool:
    """`rdma system set netns` changes this parameter too, with no event. What it reads is added to `seen`."""
    if not (parameters := sysfs.entry("/sys/module/ib_core/parameters")):
        return False
    mode = seen[f"{parameters.path}/netns_mode"] = parameters.read("netns_mode")
    return mode == "N"


@dataclass(frozen=True)
class Ports:
    """One reading of an adapter's ports."""

    faults: list[str | None]
    files: dict[str, str]
    """What was read, with its values."""

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        files: dict[str, str] = {}
        return cls(list(_port_faults(adapter, files)), files)


def judge_ports(readings: Sequence[Ports], required: str) -> tuple[Health, str]:
    """`required` says whether any, all or none of the ports must be active."""
    faults = [fault for ports in readings for fault in ports.faults]
    down = [fault for fault in faults if fault]
    is_sick = bool(down) and (required == "all" or (required == "any" and len(down) == len(faults)))
    return Health.UNHEALTHY if is_sick else Health.HEALTHY, name_some(down, 3, "; ")


def _port_faults(adapter: Adapter, seen: dict[str, str]) -> Iterator[str | None]:
    for device in adapter.devices:
        for port, state in device.port_states.items():
            seen[f"{device.path}/ports/{port}/state"] = device.read(f"ports/{port}/state")
            if state in _CARRYING:
                yield None
            else:
                cause = _cause(device, port, state, adapter.interfaces, seen)
                yield f"port {port} of {device.name} is {state or 'in no known state'}: {cause}"


def _cause(device: RdmaDevice, port: int, state: str, interfaces: Sequence[NetInterface], seen: dict[str, str]) -> str:
    if state in ("INIT", "ARMED"):
        return "it has a link, and waits for a subnet manager"
    # An InfiniBand port is up whatever its IP interface does.
    if device.read(f"ports/{port}/link_layer") == "Ethernet" and len(interfaces) == 1:
        (interface,) = interfaces
        flags = seen[f"{interface.path}/flags"] = interface.read("flags")
        if flags and not int(flags, 16) & _IFF_UP:
            return f"{interface.name} is set down; set it up on the host"
        return f"{interface.name} has no carrier"
    if device.read(f"ports/{port}/phys_state").endswith("Disabled"):
        return "it is disabled, or has no cable"
    return "it has no link"
