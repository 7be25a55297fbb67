"""Remembers the MPS roots that have had a plan, so that a config which names another still gets its GPUs back."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kubeplug import KubeplugError, make_directories, read_regular_file, write_atomically
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.mps.root import MpsRoot, Plan, State

log = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    version: Literal[1]
    roots: list[Annotated[str, msgspec.Meta(pattern=r"\A/[^\x00]*\Z")]]
    """As the host names them."""


def is_clear(state: State | str) -> bool:
    return isinstance(state, State) and not state.gpus


class PlannedRoots:
    """A former root is followed for as long as this instance lives, and recorded until its state is clear."""

    def __init__(self, host: HostFiles, state_directory: Path | None, current: Path) -> None:
        self._file, self._current = state_directory and state_directory / "mps-roots.json", str(current)
        self._root = MpsRoot(host.locate(current))
        roots = {name: MpsRoot(host.locate(name)) for name in self._load()}
        self.former = {name: root for name, root in roots.items() if self._is_another(root)}
        self.states: dict[str, State | str] = {}
        self._warned: set[str] = set()

    def read_states(self) -> None:
        self.states = {name: root.state_or_problem() for name, root in self.former.items()}

    def problem(self, uuid: str) -> str | None:
        for name, state in self.states.items():
            if isinstance(state, str):
                return state
            if uuid in state.gpus:
                return (
                    state.problems.get(uuid) or f"still under MPS in {name}; is `kubeplug mps` running for that root?"
                )
        return None

    def hand_back(self, *, uses_current: bool) -> None:
        """Empties the former roots' plans, and stores the record. Call it before a plan is written."""
        for root in self.former.values():
            try:
                if self._is_another(root):
                    root.write(Plan())
            except KubeplugError as error:
                self._warn(f"MPS cannot be ended in its former root: {error}")
        unclear = [name for name, state in self.states.items() if not is_clear(state)]
        self._store(sorted([*unclear, *([self._current] if uses_current else [])]))

    def _is_another(self, root: MpsRoot) -> bool:
        """Whether it is still there, and is not the current root by another name."""
        with suppress(OSError):
            return not root.own_directory.samefile(self._root.own_directory)
        return os.path.isdir(root.own_directory)

    def _load(self) -> list[str]:
        try:
            return msgspec.json.decode(read_regular_file(self._file), type=_Record).roots if self._file else []
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            log.warning(
                "%s is unreadable (%s); if mpsRoot has changed, check the GPUs' compute mode", self._file, error
            )
            return []

    def _store(self, roots: list[str]) -> None:
        if not (file := self._file):
            return
        content = msgspec.json.encode(_Record(1, roots))
        try:
            if not roots:
                file.unlink(missing_ok=True)
            elif not file.exists() or read_regular_file(file) != content:
                make_directories(file.parent)
                write_atomically(file, content, mode=0o644, durable=False)  # A reboot ends all that it tells of.
        except OSError as error:
            self._warn(f"cannot write {file} ({error.strerror}); turn MPS off before changing mpsRoot")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)
