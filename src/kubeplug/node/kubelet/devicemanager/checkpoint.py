"""The file `kubelet_internal_checkpoint`, in the kubelet's own format."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from kubeplug.errors import KubeplugError
from kubeplug.wire.proto import deviceplugin_pb2 as pb

NO_NUMA_NODE = -1


class CorruptCheckpoint(KubeplugError):
    pass


@dataclass(frozen=True, slots=True)
class Allocation:
    """One container's devices of one resource, with the plugin's answer for them."""

    pod_uid: str
    container: str
    resource: str
    by_numa_node: Mapping[int, Sequence[str]]
    response: pb.ContainerEdits

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self.by_numa_node.values())))


@dataclass(frozen=True)
class DeviceCheckpoint:
    allocations: Sequence[Allocation]
    healthy: Mapping[str, Sequence[str]]


# Go hashes a null list differently from an empty one, so these keep the two apart.
class _Entry(msgspec.Struct):
    PodUID: str = ""
    ContainerName: str = ""
    ResourceName: str = ""
    DeviceIDs: dict[int, list[str] | None] | None = None
    AllocResp: bytes | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None = None
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _File(msgspec.Struct):
    Data: _Data
    Checksum: int


def encode(checkpoint: DeviceCheckpoint) -> bytes:
    entries = [
        _Entry(
            allocation.pod_uid,
            allocation.container,
            allocation.resource,
            {node: list(ids) for node, ids in allocation.by_numa_node.items()},
            allocation.response.SerializeToString(deterministic=True),
        )
        for allocation in checkpoint.allocations
    ]
    data = _Data(entries or None, {resource: list(ids) for resource, ids in sorted(checkpoint.healthy.items())})
    return msgspec.json.encode(_File(data, _checksum(data)))


def decode(content: bytes) -> DeviceCheckpoint:
    try:
        file = msgspec.json.decode(content, type=_File)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpoint(f"it is not a checkpoint: {error}") from error
    if (expected := _checksum(file.Data)) != file.Checksum:
        raise CorruptCheckpoint(f"its checksum is {file.Checksum}, and its content gives {expected}")
    return DeviceCheckpoint(
        [_allocation(entry) for entry in file.Data.PodDeviceEntries or ()],
        {resource: ids or [] for resource, ids in (file.Data.RegisteredDevices or {}).items()},
    )


def _allocation(entry: _Entry) -> Allocation:
    try:
        response = pb.ContainerEdits.FromString(entry.AllocResp or b"")
    except Exception as error:
        raise CorruptCheckpoint(f"the stored response for {entry.ResourceName} is unreadable") from error
    by_numa_node = {node: ids or [] for node, ids in (entry.DeviceIDs or {}).items()}
    return Allocation(entry.PodUID, entry.ContainerName, entry.ResourceName, by_numa_node, response)


def _checksum(data: _Data) -> int:
    """32-bit FNV-1a, not of the JSON but of the text that Go's debug printer makes of the data."""
    entries = None if data.PodDeviceEntries is None else map(_entry_text, data.PodDeviceEntries)
    text = (
        f"(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){_list_text(entries)} "
        f"RegisteredDevices:(map[string][]string){_map_text(data.RegisteredDevices)}}}"
    )
    checksum = 0x811C9DC5
    for byte in text.encode():
        checksum = (checksum ^ byte) * 0x01000193 & 0xFFFFFFFF
    return checksum


def _entry_text(entry: _Entry) -> str:
    return (
        f"{{PodUID:(string){entry.PodUID} ContainerName:(string){entry.ContainerName} "
        f"ResourceName:(string){entry.ResourceName} "
        f"DeviceIDs:(checkpoint.DevicesPerNUMA){_map_text(entry.DeviceIDs)} "
        f"AllocResp:([]uint8){_list_text(entry.AllocResp)}}}"
    )


def _list_text(items: Iterable[object] | None) -> str:
    return "<nil>" if items is None else f"[{' '.join(map(str, items))}]"


def _map_text(lists: Mapping[int, list[str] | None] | Mapping[str, list[str] | None] | None) -> str:
    if lists is None:
        return "<nil>"
    return "map" + _list_text(f"{key}:{_list_text(items)}" for key, items in sorted(lists.items()))
