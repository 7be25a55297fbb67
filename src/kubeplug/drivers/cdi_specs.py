"""CDI specs under the names that a vendor's plugin gave its devices, for the drivers that replace one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kubeplug import DeviceNode, Note, linux, make_directories, name_some, read_regular_file, write_atomically

DIRECTORY = "/run/cdi"
"""Runtimes call it /var/run/cdi, by a link that a pod's view of the host may lack."""


def directory(host_root: Path) -> Path:
    return Path(linux.locate(DIRECTORY, host_root))


def write(path: Path, kind: str, devices: Mapping[str, Sequence[DeviceNode]]) -> None:
    """Leaves a file alone that says so already. With no node it removes it, as a runtime refuses what is empty."""
    entries = [
        {"name": name, "containerEdits": {"deviceNodes": [*map(_node, nodes)]}}
        for name, nodes in devices.items()
        if nodes
    ]
    present = linux.unless_absent(read_regular_file, str(path))
    content = json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": entries}).encode() + b"\n"
    if entries and content != present:
        make_directories(path.parent)
        write_atomically(path, content, mode=0o644, durable=False)
    elif not entries and present is not None:
        path.unlink(missing_ok=True)


def _node(node: DeviceNode) -> dict[str, str]:
    moved = {} if node.container_path == node.host_path else {"hostPath": node.host_path}
    return {"path": node.container_path, **moved, "permissions": node.permissions}


def note_rivals(directory: Path, pattern: str, kind: str) -> Iterator[Note]:
    """Tells of the specs of this kind that the plugin left. A runtime resolves no name that two specs have."""
    found = []
    for path in sorted(directory.glob(pattern)):
        with suppress(OSError):
            found += [path.name] if kind.encode() in read_regular_file(path) else []
    if found:
        yield Note(f"containers cannot start while {directory} has the plugin's {name_some(found)}; delete them")
