"""Finds a shared library in a tree of files as that tree's own dynamic loader would, without running anything."""

import fnmatch
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

from kubeplug import linux, read_regular_file

_MULTIARCH = f"{os.uname().machine.replace('ppc64le', 'powerpc64le')}-linux-gnu"
_DIRECTORIES = (
    # The loader's own, and those of NVIDIA's container toolkit.
    *(f"{prefix}/{name}" for prefix in ("/usr", "") for name in ("lib64", f"lib/{_MULTIARCH}", "lib")),
    f"/usr/lib/{_MULTIARCH}/nvidia/current",  # Debian, before an alternative is chosen.
    "/",
    # Those of systems with no cache, or with one that is not in /etc.
    "/run/opengl-driver/lib",  # NixOS
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/local/lib",  # Older Talos
    "/usr/lib64/nvidia/tesla",  # Bottlerocket
    "/usr/local/nvidia/lib64",  # A container that was given the driver as a volume.
)
_CACHE_MAGIC, _CACHE_HEADER = b"glibc-ld.so.cache1.1", 48
_CACHE_ENTRY = struct.Struct("=4xII12x")
_PT_INTERP = 3


class Tree(Struct, frozen=True):
    """A directory that is `/` to the links and the loader's files in it."""

    seen: Path
    """Where this process has it."""

    def locate(self, *parts: str | Path) -> Path:
        """Returns the path by which this process opens a path of the tree, given whole or in parts."""
        path = Path("/", *parts)
        try:
            return Path(linux.locate(path, self.seen))
        except OSError:  # A loop of links, which whoever opens the path reports.
            return self.seen / path.relative_to(path.anchor)

    def library_paths(self, name: str) -> Iterator[Path]:
        """Yields the tree's paths at which the library may be, best first."""
        if self.seen == Path("/"):
            yield from (Path(each, name) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each)
        yield from self._cached(name)
        # An installer may not have run ldconfig yet, and on a read-only root it cannot.
        yield from (Path(directory, name) for directory in self._configured(Path("/etc/ld.so.conf"), set()))
        yield from (Path(directory, name) for directory in _DIRECTORIES)

    def _cached(self, name: str) -> Iterator[Path]:
        """Reads glibc's format. Before glibc 2.32, a table in an older format stands in front of it."""
        with suppress(OSError, ValueError, struct.error):
            data = read_regular_file(self.locate("/etc/ld.so.cache"))
            data, wanted = data[data.index(_CACHE_MAGIC) :], os.fsencode(name) + b"\0"
            (count,) = struct.unpack_from("=I", data, len(_CACHE_MAGIC))
            for key, value in _CACHE_ENTRY.iter_unpack(data[_CACHE_HEADER : _CACHE_HEADER + count * _CACHE_ENTRY.size]):
                if data.startswith(wanted, key):
                    yield Path(os.fsdecode(data[value : data.index(b"\0", value)]))

    def _configured(self, path: Path, visited: set[Path]) -> Iterator[str]:
        if (located := self.locate(path)) in visited:
            return
        visited.add(located)
        with suppress(OSError, ValueError):
            for line in os.fsdecode(read_regular_file(located)).splitlines():
                text = line.partition("#")[0].strip()
                if text.startswith("/") and "\0" not in text:
                    yield text
                elif text.split()[:1] == ["include"]:
                    for pattern in text.split()[1:]:
                        for included in self._matches(path.parent / pattern):
                            yield from self._configured(included, visited)

    def _matches(self, pattern: Path) -> list[Path]:
        try:
            names = fnmatch.filter(os.listdir(self.locate(pattern.parent)), pattern.name)
        except OSError:
            return []
        return [Path(os.path.normpath(pattern.parent / name)) for name in sorted(names)]


def is_loadable(path: Path) -> bool:
    """Whether the file is there and not for another architecture. The loader gives the reason for a damaged one."""
    return os.path.isfile(path) and _architecture(path) in (None, _own_architecture())


def interpreter(program: Path) -> str | None:
    """Returns the dynamic loader that a 64-bit program names."""
    with suppress(OSError, ValueError, OverflowError, struct.error), program.open("rb") as file:
        magic, table, size, count = struct.unpack("=5s27xQ14xHH", file.read(58))
        for number in range(count if magic == b"\x7fELF\x02" else 0):
            kind, offset = struct.unpack("=I4xQ", os.pread(file.fileno(), 16, table + number * size))
            if kind == _PT_INTERP:
                return os.fsdecode(os.pread(file.fileno(), 4096, offset).partition(b"\0")[0])
    return None


def _architecture(path: str | Path) -> bytes | None:
    """Returns an ELF file's word size, byte order and machine."""
    with suppress(OSError), open(path, "rb") as file:
        if (header := file.read(20)).startswith(b"\x7fELF"):
            return header[4:6] + header[18:]
    return None


@cache
def _own_architecture() -> bytes | None:
    return _architecture(sys.executable)
