"""Joins the plugins' answers for one container, as the kubelet does: the first value wins."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from kubeplug.model.edits import DeviceNode, Edits, Mount
from kubeplug.wire.proto import deviceplugin_pb2 as pb

T = TypeVar("T")


def merge_responses(responses: Sequence[pb.ContainerEdits]) -> tuple[Edits, list[str]]:
    """The result, and a line for each value that was lost or is missing."""
    warnings = [line for response in responses for line in _empty_paths(response)]

    def first(kind: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        kept: dict[str, T] = {}
        for key, value in pairs:
            if kept.setdefault(key, value) != value:
                warnings.append(f"the {kind} {key} is set twice: {kept[key]!r} is kept, and {value!r} is dropped")
        return kept

    nodes = (
        (node.container_path, DeviceNode(node.host_path, node.container_path, node.permissions))
        for response in responses
        for node in response.devices
    )
    mounts = (
        (mount.container_path, Mount(mount.host_path, mount.container_path, mount.read_only))
        for response in responses
        for mount in response.mounts
    )
    edits = Edits(
        nodes=list(first("device", nodes).values()),
        mounts=list(first("mount", mounts).values()),
        env=first("variable", (pair for response in responses for pair in sorted(response.envs.items()))),
        annotations=first(
            "annotation", (pair for response in responses for pair in sorted(response.annotations.items()))
        ),
        cdi_devices=list(dict.fromkeys(device.name for response in responses for device in response.cdi_devices)),
    )
    return edits, warnings


def _empty_paths(response: pb.ContainerEdits) -> Iterator[str]:
    for kind, entries in ("device", response.devices), ("mount", response.mounts):
        for entry in entries:
            for field in "host_path", "container_path":
                if not getattr(entry, field):
                    name = entry.host_path or entry.container_path or "''"
                    yield f"the {kind} {name} has no {field}, which a real kubelet does not fill in"
