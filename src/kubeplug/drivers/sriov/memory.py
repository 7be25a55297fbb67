"""What the host can no longer see of a function once its interface has moved into a pod."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kubeplug.drivers.state_file import StateFile


class Rdma(msgspec.Struct, frozen=True):
    names: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    nodes: tuple[str, ...]


class Seen(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function, when its interface was last on the host."""

    identity: str
    """Its IDs and its driver. With others, the rest no longer holds."""
    link_type: str = ""
    pkey: str = ""
    rdma: Rdma | None = None


class _File(msgspec.Struct):
    version: Literal[1]
    functions: dict[str, Seen]


class Memory:
    """With no directory, it lasts as long as the process."""

    def __init__(self, directory: Path | None) -> None:
        consequence = "after a restart a function that is in a pod may be missing until that ends"
        self._file = StateFile(directory, "functions.json", _File, consequence=consequence)
        self.functions: Mapping[str, Seen] = stored.functions if (stored := self._file.load()) else {}
        self._stored: Mapping[str, Seen] = self.functions

    def replace(self, functions: Mapping[str, Seen]) -> None:
        self.functions = functions
        if functions != self._stored and self._file.save(_File(1, dict(functions))):
            self._stored = functions
