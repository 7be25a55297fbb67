"""Keeps the grants' CDI specs true while pods may need them, and then removes them and the grants' directories.

The kubelet replays a reply at each start of the container, also after a reboot has emptied the CDI directory.
"""

import asyncio
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from kubeplug.driver import Api
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.deviceplugin.grant_files import GrantFiles
from kubeplug.plugin.deviceplugin.grant_records import SUFFIX, Record, read_record
from kubeplug.plugin.deviceplugin.specs import check_directory, spec_path, write_spec
from kubeplug.plugin.directories import remove_tree
from kubeplug.plugin.holdings.podresources import Follower
from kubeplug.plugin.state import Phase
from kubeplug.system.containment import contained, keep_trying
from kubeplug.system.files import Stamp, list_directory, stamp
from kubeplug.system.tasks import background
from kubeplug.system.watch import on_change


@dataclass
class _Entry:
    record: Record
    stamp: Stamp | None
    pod_uid: str | None = None
    """Its pod. That is noted when one of its IDs is granted again, since the ID's holding then says nothing of it."""


class GrantKeeper:
    def __init__(self, files: GrantFiles) -> None:
        self._files = files
        self._context = files.context
        self._grants = files.context.account.grants
        self._entries: dict[str, _Entry] = {}
        self._checkpoint_asked_at = -math.inf

    async def run(self) -> None:
        context, due, is_watching = self._context, self._files.due, False
        follower = Follower(self._on_poll, self._poll_interval, "the grants' files")
        with context.pod_resources.followed_by(follower):
            async with background(context.account.links.moved.on_change(due.fire)) as spawn:
                async for _ in due.follow():
                    self._read()
                    context.pod_resources.prompt_if_needed_sooner()
                    if not is_watching and any(entry.record.spec for entry in self._entries.values()):
                        is_watching = True
                        ours = spec_path(context.paths, "*").name
                        pattern = f"{escape(os.fspath(context.paths.cdi_directory))}/{ours}"
                        spawn(keep_trying("watching the CDI directory", on_change, pattern, due.fire))
                    # Specs go first, since a container may be waiting for one, and a directory may be large.
                    for name, entry in sorted(self._entries.items(), key=lambda item: not item[1].record.spec):
                        with contained(f"{entry.record.resource}: keeping the files of the grant {name}"):
                            await self._keep(name, entry)

    def note_regranted(self, resource: str, ids: Sequence[str]) -> None:
        """Call it in an Allocate. The kubelet's checkpoint then still names the pod that had the IDs last."""
        for entry in self._entries.values():
            if entry.record.resource == resource and not entry.pod_uid:
                keys = ((Api.DEVICE_PLUGIN, resource, id) for id in entry.record.ids if id in ids)
                entry.pod_uid = next(filter(None, map(self._grants.checkpoint.pod_uid, keys)), None)

    def note_answered(self, resource: str, ids: Sequence[str]) -> None:
        """A directory that these IDs still have has passed to the new grant's pod."""
        for name, entry in self._entries.items():
            record = entry.record
            if (
                entry.pod_uid
                and (record.resource, record.ids) == (resource, sorted(ids))
                and self._is_current(name, record)
            ):
                entry.pod_uid = None

    def _on_poll(self) -> None:
        """Only the kubelet's checkpoint can end a holding that it has not shown, and only a list has that written."""
        self._files.due.fire()
        records, now = (entry.record for entry in self._entries.values()), asyncio.get_running_loop().time()
        keys = {(Api.DEVICE_PLUGIN, record.resource, id) for record in records for id in record.ids}
        unshown = [
            self._grants.holdings[key] for key in keys & self._grants.holdings.keys() if not self._grants.is_shown(key)
        ]
        # One that never had a pod's name may be an init container's, and last for months.
        timers = self._context.timers
        pause = timers.kubelet_checkpoint if any(holding.pod for holding in unshown) else timers.audit
        if unshown and not self._grants.has_new and now - self._checkpoint_asked_at > pause:
            self._checkpoint_asked_at = now
            self._context.account.wants_checkpoint.fire()

    def _poll_interval(self) -> float | None:
        return self._context.timers.pod_resources_poll if self._entries else None

    def _path(self, name: str) -> Path:
        return self._files.records / (name + SUFFIX)

    def _read(self) -> None:
        names = [file.removesuffix(SUFFIX) for file in list_directory(self._files.records) if file.endswith(SUFFIX)]
        known, self._entries = self._entries, {}
        for name in names:
            with contained(f"reading the grant {name}"):
                present = stamp(path := self._path(name))
                is_same = name in known and known[name].stamp == present
                self._entries[name] = known[name] if is_same else _Entry(read_record(path), present)

    async def _keep(self, name: str, entry: _Entry) -> None:
        record, paths = entry.record, self._context.paths
        standing = self._files.standing(record.resource)
        if standing is Phase.REGISTERED and self._has_ended(name, entry):
            if record.spec:
                spec_path(paths, name).unlink(missing_ok=True)
            else:
                if self._is_current(name, record):
                    (self._files.records / Path(record.link).name).unlink()
                await remove_tree(self._files.records / name)
            self._path(name).unlink(missing_ok=True)
            del self._entries[name]
        elif record.spec:
            if not (is_there := spec_path(paths, name).exists()):
                check_directory(paths)
            # Two instances that see the host differently would undo each other's work.
            if not is_there or (record.spec.nodes and standing is not Phase.STANDBY):
                await write_spec(self._context, name, record.spec, self._files.host_root or Path(record.spec.host_root))
                if stamp(self._path(name)) is None:  # Another instance has just removed both.
                    spec_path(paths, name).unlink(missing_ok=True)

    def _is_current(self, name: str, record: Record) -> bool:
        link = self._files.records / Path(record.link).name
        return link.is_symlink() and link.readlink().name == name

    def _has_ended(self, name: str, entry: _Entry) -> bool:
        """Whether no pod can need it again. In doubt it has not."""
        record, grants = entry.record, self._grants
        if not grants.kubelet_has_told or grants.journal.has_unread or entry.stamp != stamp(self._path(name)):
            return False
        if self._files.is_awaited(record.resource, record.ids):
            return False
        if not any((Api.DEVICE_PLUGIN, record.resource, id) in grants.holdings for id in record.ids):
            return dns_label(record.resource) not in grants.journal.incomplete or grants.checkpoint.entries is not None
        return entry.pod_uid is not None and not grants.checkpoint.may_need(entry.pod_uid, name)
