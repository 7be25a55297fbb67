"""Logs what has changed between two snapshots, and nothing that has not."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from kubeplug import linux
from kubeplug.model.device import Device, Health
from kubeplug.model.text import counted, name_some
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.logs import DriverLog

log = logging.getLogger(__name__)


def log_changes(driver: str, old: Snapshot, new: Snapshot) -> None:
    say = DriverLog(log, driver)
    if new.failure and new.failure != old.failure:
        say.error(f"{new.failure}; still trying")
    elif old.failure and not new.failure:
        say.info("discovery works again")
    for note in fresh(old.notes, new.notes):
        say.info(note)
    for rejection in fresh(old.rejections, new.rejections):
        say.error(rejection)
    if new.complete and not new.devices and (old.devices or not old.complete):
        say.info("found no devices; waiting for some to appear")
    _log_devices(driver, old, new)


def fresh(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Returns the messages of `new` that have not been logged as part of `old`."""
    seen = set(old)
    return [text for text in new if text not in seen]


def _log_devices(driver: str, old: Snapshot, new: Snapshot) -> None:
    events: defaultdict[tuple[str, int, str], list[Device]] = defaultdict(list)
    for key in new.by_key.changed_since(old.by_key):
        if not (device := new.by_key.get(key)):
            events[key[0], logging.WARNING, "gone"].append(old.by_key[key])
            continue
        earlier = old.by_key.get(key)
        state = f"{device.health}: {device.message}" if device.message else device.health
        level = logging.INFO if device.health is Health.HEALTHY else logging.WARNING
        if earlier is None:
            events[device.resource, level, f"found, {state}"].append(device)
        elif (earlier.health, earlier.message) != (device.health, device.message):
            events[device.resource, level, f"now {state}"].append(device)
    for (resource, level, event), devices in events.items():
        log.log(
            level,
            "%s: %s (%s) %s",
            resource,
            counted(len(devices), "device"),
            name_some([_label(device) for device in devices]),
            event,
            extra={"driver": driver, "resource": resource},
        )


def _label(device: Device) -> str:
    """Names a device by its ID and the first node of its own, since an ID may be a hash."""
    own = next((node.host_path for node in device.edits.nodes if not linux.is_control_node(node.host_path)), None)
    return f"{device.id} at {own}" if own else device.id
