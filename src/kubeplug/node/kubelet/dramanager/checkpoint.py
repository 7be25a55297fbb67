"""`dra_manager_state`, in the kubelet's own format. Fields have the names that they have in the file."""

import zlib
from collections.abc import Iterable

import msgspec

from kubeplug.errors import KubeplugError

_KIND = "DRACheckpoint"
_API_VERSION = "checkpoint.dra.kubelet.k8s.io/v1"


class PreparedDevice(msgspec.Struct, omit_defaults=True):
    PoolName: str
    DeviceName: str
    RequestNames: list[str] | None
    CDIDeviceIDs: list[str] | None
    ShareID: str | None = None


class DriverRecord(msgspec.Struct):
    Devices: list[PreparedDevice] | None = None


class ClaimState(msgspec.Struct):
    ClaimUID: str
    ClaimName: str
    Namespace: str
    PodUIDs: dict[str, dict[str, None]]
    DriverState: dict[str, DriverRecord]


class _Data(msgspec.Struct):
    kind: str
    apiVersion: str
    ClaimInfoStateList: list[ClaimState] | None = None


class _File(msgspec.Struct):
    Data: str
    Checksum: int


def encode(claims: Iterable[ClaimState]) -> bytes:
    data = msgspec.json.encode(_Data(_KIND, _API_VERSION, list(claims)))
    return msgspec.json.encode(_File(data.decode(), zlib.crc32(data)))


def decode(content: bytes) -> list[ClaimState]:
    try:
        file = msgspec.json.decode(content, type=_File)
        if zlib.crc32(file.Data.encode()) != file.Checksum:
            raise KubeplugError("its checksum does not match")
        data = msgspec.json.decode(file.Data, type=_Data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise KubeplugError(str(error)) from error
    if (data.kind, data.apiVersion) != (_KIND, _API_VERSION):
        raise KubeplugError(f"it is not a {_KIND} of {_API_VERSION}")
    return data.ClaimInfoStateList or []
