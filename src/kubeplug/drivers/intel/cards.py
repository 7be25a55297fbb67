"""What GPUs and NPUs have in common: their names, and how a shared one is listed under each API."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kubeplug import Capacity, Device, DeviceNode, Edits, Health, Note, linux
from kubeplug.drivers.intel.options import PluginOptions

VENDOR = "8086"


@dataclass(frozen=True)
class Card:
    """A GPU or an NPU that can be offered."""

    device: Device
    minor: str
    """The kernel's name for it, such as `card0`, which may be another's after a reboot. VFIO gives it none."""
    aliases: Sequence[str] = ()
    """What else a config may call it."""
    management_nodes: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        address, id = (str(self.device.attributes[key]) for key in ("pciAddress", "pciId"))
        number = self.minor.removeprefix("card").removeprefix("accel")
        return [self.device.id, self.minor, number, address, id, id[2:], f"{VENDOR}:{id[2:]}", *self.aliases]


def describe(function: linux.PciFunction, resource: str, edits: Edits, problem: str | None) -> Device:
    """The ID is the name that Intel's DRA driver gives. Unlike a card's number, it outlasts a reboot."""
    health = Health.UNHEALTHY if problem else Health.HEALTHY
    return Device(
        id=f"{function.address.replace(':', '-').replace('.', '-')}-0x{function.device}",
        resource=resource,
        edits=edits,
        health=health,
        message=problem or "",
        numa_nodes=() if function.numa_node is None else [function.numa_node],
        hardware=[function.hardware],
        attributes={
            "driver": function.driver,
            "pciId": f"0x{function.device}",
            "pciAddress": function.address,
            "health": health.value,
            **function.standard_attributes,
        },
    )


def left_out(function: linux.PciFunction, reason: str, *, minor: str = "", resource: str | None = None) -> Note:
    return Note(f"{f'{minor} ({function})' if minor else function} is left out: {reason}", resource=resource)


def without_vendor(sysfs: linux.Sysfs, kernel_drivers: Sequence[str]) -> Iterator[Note]:
    """Names the half-built functions that only their kernel driver shows to be Intel's."""
    for function in sysfs.pci_functions():
        with sysfs.unreadable:
            if not function.vendor and function.driver in kernel_drivers:
                yield left_out(function, "sysfs has no vendor ID for it")


def device_nodes(paths: Iterable[str], options: PluginOptions) -> list[DeviceNode]:
    return [DeviceNode(options.prefix + path) for path in paths]


def offer(cards: Sequence[Card], options: PluginOptions, *, for_claims: bool) -> Iterator[Device | Note]:
    """Excludes, renames and shares."""
    by_id = {card.device.id: card for card in cards}
    # Only one process can open a card through VFIO.
    devices = [replace(card.device, replicas=options.shared_dev_num if card.minor else 1) for card in cards]
    for found in options.offer(devices, lambda device: by_id[device.id].names):
        if isinstance(found, Note):
            yield found
        elif not (minor := by_id[found.id].minor):
            yield replace(found, replicas=1)
        elif for_claims:
            yield _for_claims(found, options)
        else:
            yield replace(found, replicas=[f"{minor}-{number}" for number in range(found.replica_count)])


def _for_claims(device: Device, options: PluginOptions) -> Device:
    device = replace(device, edits=options.with_access(device.edits))
    if (holders := device.replica_count) == 1:
        return device
    if options.claim_sharing == "replicas":  # The first keeps the card's name, which a claim may already hold.
        return replace(device, replicas=[device.id, *(f"{device.id}-{number}" for number in range(1, holders))])
    # Without a default, the first claim would take all of each, and so keep every other out.
    amounts = {
        name: amount if isinstance(amount, Capacity) else Capacity(amount, default=0)
        for name, amount in device.capacity.items()
    }
    amounts["shares"] = Capacity(holders, default=1, minimum=1, maximum=holders, step=1)
    return replace(device, replicas=1, shareable=True, capacity=amounts)
