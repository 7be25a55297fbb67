"""Reads the grants in the kubelet's `kubelet_internal_checkpoint`, whichever device plugin made them."""

import logging
from functools import cached_property
from pathlib import Path

import msgspec

from kubeplug import linux
from kubeplug.driver import Api
from kubeplug.plugin.holdings.availability import Holding, Key
from kubeplug.system.files import NotRegularFile, Stamp, is_absent, read_regular_file, stamp
from kubeplug.system.stored import DAMAGE
from kubeplug.wire.proto import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

FILE_NAME = "kubelet_internal_checkpoint"


class _Entry(msgspec.Struct, dict=True):
    PodUID: str = ""
    ResourceName: str = ""
    DeviceIDs: dict[str, list[str] | None] | None = None
    AllocResp: bytes | None = None

    @cached_property
    def ids(self) -> tuple[str, ...]:
        return tuple(id for ids in (self.DeviceIDs or {}).values() for id in ids or ())


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None = None


class _File(msgspec.Struct):
    Data: _Data


class KubeletCheckpoint:
    """Unlike PodResources, it has the plugins' replies, and the grants of init containers and of a starting kubelet.

    It also keeps those of ended pods, until the kubelet next writes it.
    """

    def __init__(self, plugin_directory: Path) -> None:
        self.entries: dict[Key, _Entry] | None = None
        """None while the file is missing or unreadable."""
        self._all: list[_Entry] = []
        self._path = plugin_directory / FILE_NAME
        self._stamp: Stamp | None = None

    def read(self) -> bool:
        """Catches up with the file, and says whether it has been written."""
        if (present := stamp(self._path)) == self._stamp:
            return False
        content = b""
        try:
            content = read_regular_file(self._path)
        except OSError as error:
            if not is_absent(error) and not isinstance(error, NotRegularFile):
                return False  # What was last read stands, and the next call tries again.
        self._stamp, self.entries, self._all = present, None, []
        try:
            self._all = msgspec.json.decode(content, type=_File).Data.PodDeviceEntries or []
            self.entries = {
                (Api.DEVICE_PLUGIN, entry.ResourceName, id): entry for entry in self._all for id in entry.ids
            }
        except DAMAGE as error:
            log.debug("cannot read %s: %s", self._path, error)
        return True

    def may_need(self, pod_uid: str, name: str) -> bool:
        """Whether it has that pod, or a reply with `name` in it, or cannot tell."""
        return self.entries is None or any(
            entry.PodUID == pod_uid or name.encode() in (entry.AllocResp or b"") for entry in self._all
        )

    def pod_uid(self, key: Key) -> str | None:
        return self.entries[key].PodUID if self.entries and key in self.entries else None

    def holding(self, key: Key) -> Holding:
        """Returns what is known of a grant, which is only its ID if the file lacks it."""
        entry = (self.entries or {}).get(key, _Entry())
        try:
            reply = pb.ContainerEdits.FromString(entry.AllocResp or b"")
        except Exception:
            reply = pb.ContainerEdits()
        nodes = [(spec.host_path, spec.container_path) for spec in reply.devices or reply.mounts]
        nodes = [
            (host, inside)
            for host, inside in nodes
            if host.startswith("/") and "\0" not in host and not linux.is_control_node(host)
        ]
        api, resource, id = key
        return Holding(
            api=api,
            plugin=resource,
            id=id,
            resource=resource,
            replica_id=id,
            nodes=tuple(nodes),
            granted_with=entry.ids,
        )
