"""Sharing, renaming and excluding devices, with the keys of NVIDIA's plugin, for any driver."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from kubeplug.errors import KubeplugError
from kubeplug.model.device import Device, Note
from kubeplug.model.grant import Grant
from kubeplug.model.names import resource_name_problem

__all__ = ["SharedResource", "Sharing", "SharingOptions", "TimeSlicing"]

Found = TypeVar("Found")

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_INDEX = re.compile(r"[0-9]{1,4}(:[0-9]{1,4})?")
_NAMING_ATTRIBUTES = "index", "uuid", "serial", "resource.kubernetes.io/pciBusID"
_ANY_DOMAIN = "example.com"


def _spelled_alike(name: str) -> str:
    """Gives one spelling to a name in any case, to `01` and `1`, and to lspci's and nvidia-smi's PCI addresses."""
    name = name.strip().lower()
    if address := _PCI_ADDRESS.fullmatch(name):
        return f"{int(address[1] or '0', 16):04x}:{address[2]}"
    return ":".join(str(int(part)) for part in name.split(":")) if _INDEX.fullmatch(name) else name


def _device_names(entries: Iterable[str]) -> tuple[str, ...]:
    return tuple(_spelled_alike(part) for entry in entries for part in entry.split(",") if part.strip())


def _qualified(name: str, beside: str) -> str:
    """Gives a name that has no domain that of the resource `beside`."""
    return name if "/" in name else f"{beside.partition('/')[0] if '/' in beside else _ANY_DOMAIN}/{name}"


def _require_resource_name(key: str, name: str) -> None:
    if problem := resource_name_problem(_qualified(name, "")):
        raise ValueError(f"{key}: {problem}")


class SharedResource(Struct, frozen=True, rename="camel"):
    name: str
    replicas: Annotated[int, Meta(ge=1, le=65_536)]
    rename: str = ""
    devices: Literal["all"] | int | tuple[str, ...] = "all"

    def __post_init__(self) -> None:
        _require_resource_name("name", self.name)
        if self.rename:
            _require_resource_name("rename", self.rename)
        if isinstance(self.devices, tuple):
            force_setattr(self, "devices", "all" if self.devices == ("all",) else _device_names(self.devices))
        if not self.devices or (isinstance(self.devices, int) and self.devices < 0):
            raise ValueError("devices: give 'all', a count from 1, or a list such as [0]")


if TYPE_CHECKING:
    _Entry = SharedResource  # So that a driver's `TimeSlicing` may have entries of its own.
else:

    class _Entry(SharedResource, frozen=True):
        """A large number is no count but a name, such as the PCI device ID `0x56a0`, which would else take all."""

        devices: Literal["all"] | Annotated[int, Meta(le=256)] | tuple[str, ...] = "all"


class TimeSlicing(Struct, frozen=True, rename="camel"):
    key: ClassVar[str] = "sharing.timeSlicing"

    resources: Annotated[tuple[_Entry, ...], Meta(min_length=1, max_length=1000)]
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool = False

    def __post_init__(self) -> None:
        if not any(entry.replicas > 1 or entry.rename for entry in self.resources):
            raise ValueError("nothing is shared or renamed; set replicas to at least 2, or remove this section")
        taken: defaultdict[str, set[str]] = defaultdict(set)
        for number, entry in enumerate(self.resources):
            _require_resource_name(f"resources[{number}]", self.resource_of(entry, entry.name))
            named = entry.devices if isinstance(entry.devices, tuple) else ("all",) if entry.devices == "all" else ()
            if not taken[entry.name].isdisjoint(("all", *named)):
                raise ValueError(
                    f"resources[{number}]: an earlier entry already takes these devices of {entry.name}; "
                    "give each entry its own `devices`"
                )
            taken[entry.name].update(named)

    def resource_of(self, entry: SharedResource, original: str) -> str:
        if entry.rename:
            return _qualified(entry.rename, original)
        return original + (".shared" if self.rename_by_default and entry.replicas > 1 else "")


class Sharing(Struct, frozen=True, rename="camel"):
    time_slicing: TimeSlicing | None = None

    @property
    def in_use(self) -> TimeSlicing | None:
        """The section that decides the replicas. A driver with another way to share may put its own first."""
        return self.time_slicing


class SharingOptions(Struct, frozen=True, rename="camel"):
    """A base for a driver's options, which gives it the keys `sharing` and `exclude`.

    Pass the devices through `offer` in `discover`, and call `require_allowed` in `prepare`.
    """

    sharing: Sharing = Sharing()
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "exclude", _device_names(self.exclude))

    def offer(
        self, devices: Iterable[Found], names: Callable[[Device], Iterable[str]] | None = None
    ) -> Iterator[Found | Device | Note]:
        """Yields the devices as they are to be offered, and a note for each entry that does not do what it says.

        `names` gives what a config may call a device. By default that is its ID, and its attributes `index`, `uuid`,
        `serial` and `resource.kubernetes.io/pciBusID`. A count takes the first, so pass all, in a stable order.
        What is no device, such as a label, passes through.
        """
        if not self.exclude and not self.sharing.in_use:
            yield from devices
            return
        named: list[tuple[Device, set[str]]] = []
        for found in devices:
            if isinstance(found, Device):
                named.append((found, set(map(_spelled_alike, (names or _usual_names)(found)))))
            else:
                yield found
        if not named:  # In a fleet, the entries are for other nodes.
            return
        excluded = _device_names(self.exclude)  # A subclass's `__post_init__` may not have called ours.
        for name in excluded:
            if not any(name in own for _, own in named):
                yield Note(f"exclude: {name} matches no device on offer")
        for device, own in named:
            if not own.isdisjoint(excluded):
                yield Note(f"{device.id} is left out by `exclude`")
        kept = [(device, own) for device, own in named if own.isdisjoint(excluded)]
        yield from _shared(kept, self.sharing.in_use)

    def excludes(self, names: Iterable[str]) -> bool:
        """Whether `exclude` has one of these names of a device."""
        return bool(self.exclude) and not set(map(_spelled_alike, names)).isdisjoint(_device_names(self.exclude))

    def require_allowed(self, grant: Grant) -> None:
        """Raises `KubeplugError` for a grant that `failRequestsGreaterThanOne` forbids."""
        sharing, count = self.sharing.in_use, len(grant.replica_ids)
        shared = next((device for device in grant.devices if device.replica_count > 1), None)
        if shared and count > 1 and sharing and sharing.fail_requests_greater_than_one:
            raise KubeplugError(
                f"{count} of the shared {shared.resource} were requested, but failRequestsGreaterThanOne allows "
                "only 1; more replicas would bring no more compute, so request 1"
            )

    def sizes(self) -> Iterator[tuple[str, int, int]]:
        """Yields each shared entry's resource, devices and IDs, if it finds one device, for a config's limits."""
        if sharing := self.sharing.in_use:
            yield from ((sharing.resource_of(entry, entry.name), 1, entry.replicas) for entry in sharing.resources)


def _usual_names(device: Device) -> list[str]:
    return [
        device.id,
        *(str(device.attributes[key]) for key in _NAMING_ATTRIBUTES if key in device.attributes),
    ]


def _shared(named: Sequence[tuple[Device, set[str]]], sharing: TimeSlicing | None) -> Iterator[Device | Note]:
    """Each entry takes from the devices that the earlier ones have left."""
    shared: dict[int, Device] = {}
    for number, entry in enumerate(sharing.resources if sharing else ()):
        assert sharing
        key = f"{sharing.key}.resources[{number}]"
        free = {
            place: own
            for place, (device, own) in enumerate(named)
            if place not in shared and device.resource == _qualified(entry.name, device.resource)
        }
        taken = list(free)
        if not free:
            yield Note(f"{key}: this node has no {entry.name} left to share")
        elif isinstance(entry.devices, int):
            if len(free) < entry.devices:
                yield Note(f"{key}: asks for {entry.devices} devices, and gets the {len(free)} that are left")
            taken = taken[: entry.devices]
        elif isinstance(entry.devices, tuple):
            for name in entry.devices:
                if not any(name in own for own in free.values()):
                    yield Note(f"{key}: {name} matches no {entry.name} that is left to share")
            taken = [place for place, own in free.items() if not own.isdisjoint(entry.devices)]
        for place in taken:
            device = named[place][0]
            replicas = entry.replicas if entry.replicas > 1 else device.replicas
            shared[place] = replace(device, resource=sharing.resource_of(entry, device.resource), replicas=replicas)
    yield from (shared.get(place, device) for place, (device, _) in enumerate(named))
