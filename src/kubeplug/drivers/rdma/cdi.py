"""The CDI spec and the annotation of the plugin's --use-cdi."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from kubeplug import Edits, make_directories, read_regular_file, write_atomically
from kubeplug.drivers.rdma.adapters import Adapter

_KIND = "nvidia.com/net-rdma"
_ANNOTATION = "cdi.k8s.io/nvidia.com_net-rdma"
_FILE = "kubeplug-net-rdma.json"


def cdi_edits(adapters: Iterable[Adapter]) -> Edits:
    return Edits(annotations={_ANNOTATION: ",".join(f"{_KIND}={adapter.name}" for adapter in adapters)})


def write_spec(directory: Path, adapters: Sequence[Adapter]) -> None:
    """Describes every adapter, whatever the config selects, so that the two instances of a reload agree."""
    devices = [
        {"name": each.name, "containerEdits": {"deviceNodes": [{"path": n, "permissions": "rw"} for n in each.nodes]}}
        for each in adapters
    ]
    if not devices:  # A runtime refuses a spec without any.
        (directory / _FILE).unlink(missing_ok=True)
        return
    content = json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}).encode()
    with suppress(FileNotFoundError):
        if read_regular_file(directory / _FILE) == content:
            return
    make_directories(directory)
    write_atomically(directory / _FILE, content, mode=0o644, durable=False)


def rival_specs(directory: Path) -> list[str]:
    """Returns those that the plugin left. A runtime resolves no name that two specs have."""
    found = []
    for path in sorted(directory.glob("nvidia.com_*")):
        with suppress(OSError):
            found += [path.name] if _KIND.encode() in read_regular_file(path) else []
    return found
