"""Sets the time-slice interval that a claim asks for, and puts the earlier one back."""

import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from kubeplug import Grant, KubeplugError, read_regular_file, write_atomically
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.tools import Tool, ToolError, require_tool
from kubeplug.drivers.nvidia.parameters import Interval, NvidiaParameters

log = logging.getLogger(__name__)

_NOTE = "intervals.json"
"""The state, in the grant's directory before a GPU is changed: a `prepare` that is killed or fails returns none."""
_ROW = re.compile(rf"\bTimeslice\s+({'|'.join(Interval)})\b".encode())
_GONE = (6, 9, 15)
"""nvidia-smi's statuses for no such GPU, no kernel driver, and a GPU that fell off the bus."""


class _State(msgspec.Struct):
    version: Literal[1]
    intervals: dict[str, Interval]
    """By UUID, what each GPU had before the claim changed it."""


def set_interval(grant: Grant[NvidiaParameters], host: HostFiles) -> Any:
    """Returns the state for `restore_intervals`, or None if there is nothing to put back."""
    if not (wanted := _wanted(grant)) or not (uuids := _whole_gpus(grant, wanted)):
        return None
    smi = require_tool(host, "nvidia-smi")
    differing = {uuid: found for uuid in uuids if (found := _read(smi, uuid)) is not wanted}
    for device in grant.devices:
        if device.id in differing and (device.shareable or device.replica_count > 1):
            cause = "consumableShares" if device.shareable else "its replicas"
            raise KubeplugError(
                f"the interval {wanted} would also apply to other claims, which share {device.id} through {cause}; "
                f"ask for its present one, {differing[device.id]}, or for a GPU that is not shared"
            )
    if not (earlier := differing | _earlier(grant)):
        return None
    state = _State(1, earlier)
    write_atomically(grant.directory / _NOTE, msgspec.json.encode(state))
    for uuid in differing:
        _write(smi, uuid, wanted)
    return msgspec.to_builtins(state)


def restore_intervals(grant: Grant[NvidiaParameters], host: HostFiles) -> None:
    if grant.state is None and not _wanted(grant):
        return
    for uuid, interval in _earlier(grant).items():
        smi = require_tool(host, "nvidia-smi")
        try:
            if _read(smi, uuid) is not interval:  # If we may not set it, the pod must still be able to end.
                _write(smi, uuid, interval)
        except ToolError as error:
            if error.status not in _GONE:
                raise
            log.warning("%s is out of reach, so its interval is not put back to %s: %s", uuid, interval, error)


def _wanted(grant: Grant[NvidiaParameters]) -> Interval | None:
    return grant.parameters.interval if grant.parameters else None


def _whole_gpus(grant: Grant[NvidiaParameters], wanted: Interval) -> Sequence[str]:
    migs = [device.id for device in grant.devices if device.attributes["type"] == "mig"]
    if migs and wanted is not Interval.DEFAULT:
        raise KubeplugError(
            f"the interval {wanted} does not apply to the MIG device {migs[0]}; "
            "list only requests for whole GPUs in the `requests` of this GpuConfig"
        )
    return [device.id for device in grant.devices if device.id not in migs]


def _earlier(grant: Grant[NvidiaParameters]) -> dict[str, Interval]:
    """Joins the state with the note, which is ahead of it if `prepare` ran again and did not return."""
    try:
        stored = msgspec.convert(grant.state, _State).intervals if grant.state else {}
        if not (note := grant.directory / _NOTE).exists():
            return stored
        return msgspec.json.decode(read_regular_file(note), type=_State).intervals | stored
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("the earlier intervals cannot be read, so Default stands in for them: %s", error)
        return {device.id: Interval.DEFAULT for device in grant.devices}


def _read(smi: Tool, uuid: str) -> Interval:
    """Takes a table without the row for Default, to which NVIDIA's DRA driver always goes back."""
    row = _ROW.search(smi.run("compute-policy", "-i", uuid, "-l"))
    return Interval(row[1].decode()) if row else Interval.DEFAULT


def _write(smi: Tool, uuid: str, interval: Interval) -> None:
    smi.run("compute-policy", "-i", uuid, "--set-timeslice", str(list(Interval).index(interval)))
