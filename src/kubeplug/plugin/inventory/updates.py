"""Lays the `Update`s that a driver's `changes` yields over its snapshot. No I/O."""

from kubeplug.model.device import Device, Note, Update
from kubeplug.model.frozen import FrozenMap
from kubeplug.plugin.inventory.snapshot import DeviceKey, Snapshot, from_findings

_MOST_REJECTIONS = 1000


def shares_or_excludes(options: object) -> bool:
    """Whether a driver's devices pass through `SharingOptions.offer`, which needs all of them and not an update's."""
    from kubeplug.sharing import SharingOptions

    return isinstance(options, SharingOptions) and bool(options.exclude or options.sharing.in_use)


class Updates:
    """The newest word on each device, so that a burst is applied as one."""

    def __init__(self) -> None:
        self._devices: dict[DeviceKey, Device | None] = {}
        self._notes: list[Note] | None = None
        self._problems: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._devices or self._problems or self._notes is not None)

    def add(self, update: Update) -> None:
        for pair in update.gone:
            match pair:
                case [str(resource), str(id)]:
                    self._devices[resource, id] = None
                case _:
                    self._problems["an Update's `gone` takes (resource, id) pairs, as in [('example.com/a', '0')]"] = (
                        None
                    )
        for device in update.devices:
            if isinstance(device, Device):
                self._devices[str(device.resource), str(device.id)] = device
            else:
                self._problems[f"an Update's `devices` takes Device objects, not a {type(device).__name__}"] = None
        if update.notes is not None:
            self._notes = [note for note in update.notes if isinstance(note, Note)]
            if len(self._notes) < len(update.notes):
                self._problems["an Update's `notes` takes Note objects"] = None

    def clear(self) -> None:
        self._notes = None
        self._devices.clear()
        self._problems.clear()

    def applied_to(self, snapshot: Snapshot) -> Snapshot:
        """As in a discovery, a device that is not valid is left out."""
        if not self:
            return snapshot
        noted = snapshot if self._notes is None else from_findings(self._notes, Snapshot())
        checked = from_findings(filter(None, self._devices.values()), snapshot)
        changes = {key: checked.by_key.get(key) for key in self._devices}
        invalid = {key: text for key, text in snapshot.invalid.items() if key not in changes} | dict(checked.invalid)
        ended = set(snapshot.invalid.values()) - set(invalid.values())
        kept = (text for text in snapshot.rejections if text not in ended)
        return snapshot.updated(
            changes,
            notes=noted.notes,
            awaited=noted.awaited,
            rejections=tuple(dict.fromkeys([*kept, *checked.rejections, *self._problems]))[-_MOST_REJECTIONS:],
            invalid=FrozenMap(dict([*invalid.items()][-_MOST_REJECTIONS:])),
        )
