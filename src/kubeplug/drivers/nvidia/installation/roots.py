"""Finds where the NVIDIA driver is installed. NVML, the tools and the CDI spec all come from that one root."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from kubeplug import read_regular_file
from kubeplug.drivers.nvidia.installation.loader import Tree, is_loadable
from kubeplug.drivers.nvidia.options import Flags

NVML = "libnvidia-ml.so.1"

_USUAL_ROOTS = (
    "/run/nvidia/driver",  # The GPU Operator's driver container
    "/home/kubernetes/bin/nvidia",  # GKE
    "/var/lib/nvidia",  # Container-Optimized OS outside GKE
    "/opt/nvidia/current",  # Flatcar
)


class DriverRoot(Tree, frozen=True):
    on_host: Path
    """What the host calls it."""


class Library(Struct, frozen=True):
    root: DriverRoot
    path: Path
    """The file itself, as this process opens it."""
    link: Path
    """Where in the root it was found, by its short name."""


def configured_root(host: Tree, flags: Flags) -> DriverRoot:
    return DriverRoot(host.locate(flags.nvidia_driver_root), Path(flags.nvidia_driver_root or "/"))


def find_library(host: Tree, flags: Flags, name: str = NVML) -> Library | None:
    """Returns the first copy that is of the running kernel module's version, or else the first."""
    first, version = None, _module_version(host)
    for library in _copies(host, flags, name):
        found = library.path.name.partition(".so.")[2]
        if not version or found == version or "." not in found:
            return library
        first = first or library
    return first


def _module_version(host: Tree) -> str | None:
    with suppress(OSError):
        return read_regular_file(host.locate("/sys/module/nvidia/version")).decode(errors="replace").strip()
    return None


def _roots(host: Tree, flags: Flags) -> Iterator[DriverRoot]:
    configured, mounted = configured_root(host, flags), Path(flags.plugin.container_driver_root or "/")
    if mounted != Path("/"):
        yield DriverRoot(mounted, configured.on_host)
    yield configured
    if configured.on_host == Path("/"):
        yield from (DriverRoot(host.locate(path), Path(path)) for path in _USUAL_ROOTS)


def _copies(host: Tree, flags: Flags, name: str) -> Iterator[Library]:
    for root in (root for root in _roots(host, flags) if os.path.isdir(root.seen)):
        for link in root.library_paths(name):
            if is_loadable(path := root.locate(link)):
                yield Library(root, Path(os.path.realpath(path)), link)
            # In a root that is not a container's image, an absolute link means the host's path.
            elif root.on_host != Path("/") and is_loadable(
                path := host.locate(on_host := root.on_host / link.relative_to(link.anchor))
            ):
                path = Path(os.path.realpath(path))
                if path.is_relative_to(os.path.realpath(root.seen)):
                    yield Library(root, path, link)
                else:
                    yield Library(DriverRoot(host.seen, Path("/")), path, on_host)
