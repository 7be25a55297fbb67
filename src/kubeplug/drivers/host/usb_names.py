"""IDs for USB devices that outlast replugging, new device numbers and new bus numbers."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from kubeplug import write_atomically
from kubeplug.drivers.host.sysfs import UsbDevice

log = logging.getLogger(__name__)


class _Serials(msgspec.Struct):
    """The stored format. A serial is written `<vendor>:<serial>`."""

    version: Literal[1]
    owners: dict[str, str]
    """For each serial, the socket of the device that is named by it."""
    shared: set[str]
    """The serials that two devices have had at once. Their owners no longer change."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _own_serial(device: UsbDevice) -> str | None:
    """Returns `<vendor>:<serial>`, unless the serial is missing or a whole production run's, as 0001 is."""
    serial = device.fact("serial")
    if any(run.startswith(serial.upper().lstrip("0")) for run in ("123456789ABCDEF", "1234567890ABCDEF")):
        return None
    return f"{device.fact('vendor')}:{serial}"


class UsbNames:
    """Names a device by its serial where that tells it from the others, and else by where it is plugged in.

    The product is no part of the name, since many devices change theirs when firmware or a mode is loaded.
    A device that was here before its twin keeps its name: under a new one it would look free, and go to a second
    pod. That depends on the past, so it is stored for the instance that follows a reload or a restart.
    """

    def __init__(self, state_directory: Path | None) -> None:
        self._path = state_directory and state_directory / "usb-serials.json"
        self._serials = _Serials(1, {}, set())
        self._write_failed = False
        self._warned: set[str] = set()

    def observe(self, devices: Iterable[UsbDevice]) -> None:
        """Learns which serials are unique. It reads the file each time, as two instances scan during a reload."""
        sockets = defaultdict(list)
        for device in devices:
            if key := _own_serial(device):
                sockets[key].append(device.socket)
        stored, known = self._load(), self._serials
        owners = stored.owners | known.owners if self._write_failed else known.owners | stored.owners
        shared = known.shared | stored.shared | {key for key, found in sockets.items() if len(found) > 1}
        owners |= {key: found[0] for key, found in sockets.items() if key not in shared}
        self._serials = _Serials(1, owners, shared)
        if self._path and self._serials != stored:
            self._save(self._path)

    def name(self, device: UsbDevice) -> str:
        if (key := _own_serial(device)) and self._serials.owners.get(key) == device.socket:
            vendor, _, serial = key.partition(":")
            if not re.fullmatch(r"[-\w.]{1,36}", serial, re.ASCII):
                serial = f"{re.sub('[^A-Za-z0-9]+', '-', serial)[:27]}-{digest(serial)}"
            return f"usb-{vendor}-{serial}"
        return f"usb-port-{device.name.partition('-')[2] or 0}-{digest(device.socket)}"

    def _load(self) -> _Serials:
        try:
            if self._path and self._path.exists():
                return msgspec.json.decode(self._path.read_bytes(), type=_Serials)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self._warn_once(f"{self._path} is unreadable ({error})")
        return _Serials(1, {}, set())

    def _save(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, msgspec.json.encode(self._serials, order="deterministic"))
            self._write_failed = False
        except OSError as error:
            self._warn_once(f"cannot write {path} ({error.strerror})")
            self._write_failed = True

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s, so a reload or a restart may give new IDs to USB devices that share a serial", problem)
