"""`dra_manager_state`, in the kubelet's own format. Fields have the names that they have in the file."""

import zlib
from collections.abc import Iterable

import msgspec

from kubeplug.errors import KubeplugError

_KIND = "DRACheckpoint"
_API_VERSION = "checkpoint.dra.kubelet.k8s.io/v1"


class DeviceRecord(msgspec.Struct, kw_only=True):
    PoolName: str
    DeviceName: str
    ShareID: str | msgspec.UnsetType | None = msgspec.UNSET
    """Unset in a release that has no such field. The others write it even when it is null."""
    RequestNames: list[str] | None
    CDIDeviceIDs: list[str] | None


class DriverRecord(msgspec.Struct):
    Devices: list[DeviceRecord] | None = None


class ClaimState(msgspec.Struct):
    ClaimUID: str
    ClaimName: str
    Namespace: str
    PodUIDs: dict[str, dict[str, None]]
    DriverState: dict[str, DriverRecord]


class _ClaimsData(msgspec.Struct):
    kind: str
    apiVersion: str
    ClaimInfoStateList: list[ClaimState] | None = None


class _ClaimsFile(msgspec.Struct):
    Data: str
    Checksum: int


def encode(claims: Iterable[ClaimState]) -> bytes:
    data = msgspec.json.encode(_ClaimsData(_KIND, _API_VERSION, list(claims)))
    return msgspec.json.encode(_ClaimsFile(data.decode(), zlib.crc32(data)))


def decode(content: bytes) -> list[ClaimState]:
    try:
        file = msgspec.json.decode(content, type=_ClaimsFile)
        if zlib.crc32(file.Data.encode()) != file.Checksum:
            raise KubeplugError("its checksum does not match")
        data = msgspec.json.decode(file.Data, type=_ClaimsData)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise KubeplugError(str(error)) from error
    if (data.kind, data.apiVersion) != (_KIND, _API_VERSION):
        raise KubeplugError(f"it is not a {_KIND} of {_API_VERSION}")
    return data.ClaimInfoStateList or []
