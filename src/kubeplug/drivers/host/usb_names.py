"""IDs and names of hardware for USB devices, which outlast replugging, new device numbers and new bus numbers."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Literal

import msgspec

from kubeplug.drivers.host.view import View
from kubeplug.drivers.state_file import StateFile
from kubeplug.linux import Unreadable, UsbDevice

_LONGEST_CHANGE = 30.0
"""Seconds for which a device may be away while it loads firmware or switches its mode."""


class _Identity(msgspec.Struct, frozen=True, gc=False):
    """What a device is named by."""

    serial: str | None
    socket: str


class _Occupant(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The device that was last on a physical port."""

    vendor: str
    product: str
    own: _Identity
    former: _Identity | None = None
    """What it goes on under, if it came as another product."""
    gone: bool = False
    """Whether it left so long ago that another product there is another device."""


class _Serials(msgspec.Struct, omit_defaults=True):
    """The stored format. A serial is written `<vendor>:<serial>`."""

    version: Literal[1]
    owners: dict[str, str]
    """For each serial, the socket of the device that is named by it."""
    shared: set[str]
    """The serials that two devices have had at once. Their owners no longer change."""
    ports: dict[str, _Occupant] = {}
    """The physical ports on which a group has found a device."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def is_factory_serial(serial: str) -> bool:
    """Whether it is missing or a whole production run's, as 0001 is."""
    run = serial.upper().lstrip("0")
    return "123456789ABCDEF".startswith(run) or "1234567890ABCDEF".startswith(run)


def _occupant(device: UsbDevice, socket: str) -> _Occupant:
    vendor, serial = device.read("idVendor"), device.read("serial")
    own = _Identity(None if is_factory_serial(serial) else f"{vendor}:{serial}", socket)
    return _Occupant(vendor, device.read("idProduct"), own)


def _hardware_name(serial: str | None, port: str) -> str:
    return "usb/" + (serial or f"port {port}").replace("%", "%25").replace("/", "%2F")


def _is_same(first: _Occupant, second: _Occupant) -> bool:
    return (first.vendor, first.product, first.own.serial) == (second.vendor, second.product, second.own.serial)


class UsbNames:
    """Names a device by its serial where that tells it from the others, and else by where it is plugged in.

    The product is no part of the name, since many devices change theirs when firmware or a mode is loaded. Some change
    their serial and their socket with it, and go on under the identity that they had. A device that was here before
    its twin keeps its ID. Both depend on the past, so they are stored for the instance that follows a reload or a
    restart.
    """

    def __init__(self, state_directory: Path | None) -> None:
        consequence = "a reload or a restart may give some USB devices new IDs"
        self._file = StateFile(state_directory, "usb-serials.json", _Serials, consequence=consequence)
        self._serials = _Serials(1, {}, set())
        self._write_failed = False
        self._left_at: dict[str, float] = {}
        self._present: dict[str, tuple[str, _Occupant, Sequence[str]]] = {}
        """Each observed device's physical port, description and names of hardware, by its name in sysfs."""
        self._errors: dict[str, OSError] = {}
        """Why the others could not be observed."""

    @contextmanager
    def observing(self, view: View, named: Set[str | None]) -> Iterator[None]:
        """Spans one scan. It reads the file each time, as two instances scan during a reload.

        `named` has the vendors whose devices get IDs, or None for all. Others are read only once they matter.
        """
        stored, known = self._file.load() or _Serials(1, {}, set()), self._serials
        first, second = (known, stored) if self._write_failed else (stored, known)
        ports = dict(first.ports or second.ports)
        self._serials = _Serials(1, second.owners | first.owners, known.shared | stored.shared, ports)
        self._view, self._named, self._present, self._errors = view, named, {}, {}
        if vendors := named | {occupant.vendor for occupant in ports.values()}:
            with Unreadable():  # The groups that need USB will meet the error again.
                self._observe(vendors)
        self._note_departures()
        yield
        del self._view
        self._present = {}
        if self._serials != stored:
            self._write_failed = not self._file.save(self._serials)

    def name(self, device: UsbDevice) -> str:
        _, occupant, _ = self._present[device.name]
        identity = occupant.former or occupant.own
        if identity.serial and self._serials.owners.get(identity.serial) == identity.socket:
            vendor, _, serial = identity.serial.partition(":")
            if not re.fullmatch(r"[-\w.]{1,36}", serial, re.ASCII):
                serial = f"{re.sub('[^A-Za-z0-9]+', '-', serial)[:27]}-{digest(serial)}"
            return f"usb-{vendor}-{serial}"
        hops = identity.socket.rpartition(" ")[2].rpartition("-")[2]
        return f"usb-port-{hops or 0}-{digest(identity.socket)}"

    def hardware(self, device: UsbDevice, interface: int | None) -> Sequence[str]:
        """Names a device that a group has found, or one interface of it, and from now on follows its port."""
        if device.name not in self._present and device.name not in self._errors:
            self._observe({device.read("idVendor")})
        if device.name not in self._present:
            raise self._errors[device.name]
        port, occupant, names = self._present[device.name]
        if occupant.vendor and occupant.product:
            self._serials.ports[port] = occupant
        return names if interface is None else [f"{name}/{interface}" for name in names]

    def _observe(self, vendors: Set[str | None]) -> None:
        """Finds out who the devices of these vendors are, and then which serials are unique."""
        devices, seen, ports = [], [], []
        for device in self._view.usb:
            with (unreadable := Unreadable()):
                if None in vendors or device.read("idVendor") in vendors:
                    occupant, port = _occupant(device, self._view.socket(device)), self._view.connector(device)
                    devices.append(device)
                    seen.append(occupant)
                    ports.append(port)
            if unreadable.errors:
                self._errors[device.name] = unreadable.errors[0]
        occupants = [self._continued(port, occupant, seen) for port, occupant in zip(ports, seen, strict=True)]
        counts = Counter([occupant.own.serial for occupant in occupants])
        counts.update(each.former.serial for each in occupants if each.former and each.former.serial != each.own.serial)
        sockets = defaultdict(list)
        for device, port, occupant in zip(devices, ports, occupants, strict=True):
            identity = occupant.former or occupant.own
            names = [_hardware_name(identity.serial if counts[identity.serial] == 1 else None, port)]
            if occupant.former:
                names.append(_hardware_name(occupant.own.serial if counts[occupant.own.serial] == 1 else None, port))
            self._present[device.name] = port, occupant, names
            if port in self._serials.ports and occupant.vendor and occupant.product:
                self._serials.ports[port] = occupant
            if identity.serial and (None in self._named or occupant.vendor in self._named):
                sockets[identity.serial].append(identity.socket)
        self._serials.shared |= {serial for serial, found in sockets.items() if len(found) > 1}
        self._serials.owners |= {key: found[0] for key, found in sockets.items() if key not in self._serials.shared}

    def _continued(self, port: str, new: _Occupant, seen: Sequence[_Occupant]) -> _Occupant:
        """Gives `new` the identity of the port's last occupant, if it is that device."""
        old = self._serials.ports.get(port)
        if not old or old == new or old.vendor != new.vendor:
            return new
        if _is_same(old, new):
            former = old.former
        elif old.product == new.product or old.gone or self._is_overdue(port) or self._were_moved(old, new, seen):
            former = None
        else:
            former = old.former or old.own
        return msgspec.structs.replace(new, former=None if former == new.own else former)

    def _were_moved(self, old: _Occupant, new: _Occupant, seen: Sequence[_Occupant]) -> bool:
        """Whether the old device is on another port now, and the new one was on another before."""
        if not old.own.serial or not new.own.serial or {old.own.serial, new.own.serial} & self._serials.shared:
            return False
        known = self._serials.ports.values()
        return any(_is_same(old, other) for other in seen) and any(_is_same(new, other) for other in known)

    def _is_overdue(self, port: str) -> bool:
        return port in self._left_at and monotonic() - self._left_at[port] > _LONGEST_CHANGE

    def _note_departures(self) -> None:
        """Times the empty ports, and forgets those that have been empty for long, unless they have an identity."""
        ports, now = self._serials.ports, monotonic()
        empty = ports.keys() - {port for port, _, _ in self._present.values()}
        self._left_at = {port: self._left_at.get(port, now) for port in empty}
        for port in filter(self._is_overdue, empty):
            if (occupant := ports.pop(port)).former:
                ports[port] = msgspec.structs.replace(occupant, gone=True)
