"""What is stored of a grant's CDI spec or directory, in `.kubeplug/grants/`, which outlives a reboot.

    <name>.json    the record: which IDs it is for and, for a spec, what goes into it
    <name>/        a grant's directory
    <ids>.current  a link to the directory that these IDs have now, since PreStartContainer tells nothing else

A record is written first and removed last, so nothing is ever left without one.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from kubeplug.errors import KubeplugError
from kubeplug.plugin.directories import make_grant_directory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.files import make_directories, read_regular_file, sync_directory, write_atomically
from kubeplug.system.stored import NewerFormat, Stored, read_stored

FORMAT = 1
SUFFIX = ".json"


class StoredNode(msgspec.Struct, omit_defaults=True):
    host_path: str
    container_path: str
    permissions: str
    uid: int | None = None
    gid: int | None = None
    file_mode: int | None = None


class StoredSpec(msgspec.Struct):
    host_root: str
    nodes: list[StoredNode]
    """As the Allocate's reply has them, so they may be links."""
    edits: dict[str, Any]
    """The rest, as CDI's `containerEdits`."""


class Record(Stored, omit_defaults=True):
    """Other releases read this, so fields are only ever added, and with a default."""

    resource: str
    ids: list[str]
    spec: StoredSpec | None = None
    link: str = ""
    """Of a directory: the name of the link that leads to it, or once did."""


def read_record(path: Path) -> Record:
    """Raises `OSError` or `KubeplugError`."""
    try:
        return read_stored(path, Record, FORMAT)
    except NewerFormat as newer:
        raise KubeplugError(f"a newer kubeplug wrote {path}, in format {newer.version}; it is left alone") from None
    except KubeplugError as error:
        raise KubeplugError(f"{path} is damaged ({error}); delete it, and the pod that it was for") from error


def write_record(directory: Path, name: str, record: Record) -> None:
    """Stores it as durably as the kubelet stores the reply that depends on it. A repeat only changes its stamp."""
    path, content = directory / (name + SUFFIX), msgspec.json.encode(record)
    with suppress(OSError):
        if read_regular_file(path) == content:
            os.utime(path)
            return
    for private in directory.parent, directory:
        make_directories(private, 0o700)
    write_atomically(path, content)


def current_directory(paths: KubeletPaths, link: Path, resource: str, ids: Sequence[str]) -> Path:
    """Returns the directory that `link` leads to, and makes both if they are missing. It runs in a driver's hook."""
    if not os.path.islink(link):
        if (on_host := paths.plugin_directory_on_host()) != paths.plugin_directory:
            raise KubeplugError(
                f"grant.directory must have the same path on the host, but {on_host} is mounted at "
                f"{paths.plugin_directory}; mount it at its own path"
            )
        name = os.urandom(8).hex()
        write_record(link.parent, name, Record(FORMAT, resource, sorted(ids), link=link.name))
        with suppress(FileExistsError):  # Another thread of the hook was first.
            link.symlink_to(name)
        sync_directory(link.parent)
    return make_grant_directory(link.parent, link.readlink().name)
