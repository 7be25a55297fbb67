"""Keeps the checkpoint file in step with the ledger."""

import asyncio
import itertools
from pathlib import Path

from kubeplug.errors import describe
from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.checkpoint import Checkpoint, CorruptCheckpoint, decode, encode
from kubeplug.node.kubelet.devicemanager.ledger import Ledger
from kubeplug.system.files import write_atomically

# The file holds every resource. To write it for each change, or at a fixed rate, would take quadratic time.
_SHORTEST_DELAY = 0.2
_BYTES_A_SECOND = 50_000


class Store:
    def __init__(self, context: Context) -> None:
        self._layout, self._timeline = context.layout, context.timeline
        self._scheduled: asyncio.TimerHandle | None = None
        self._delay = _SHORTEST_DELAY
        self.ledger = Ledger(self._load())

    def changed(self) -> None:
        self._scheduled = self._scheduled or asyncio.get_running_loop().call_later(self._delay, self.flush)
        self._timeline.touch()

    def flush(self) -> None:
        if self._scheduled is None:
            return
        self._scheduled.cancel()
        self._scheduled = None
        content = encode(self.ledger.checkpoint())
        self._delay = max(_SHORTEST_DELAY, len(content) / _BYTES_A_SECOND)
        try:
            # Our pods do not outlive this process, so there is no need to outlive a power cut.
            write_atomically(self._layout.checkpoint, content, durable=False)
        except OSError as error:
            self._timeline.warn("kubelet", f"cannot write {self._layout.checkpoint}: {error.strerror}")

    def _load(self) -> Checkpoint:
        path = self._layout.checkpoint
        try:
            return decode(path.read_bytes())
        except FileNotFoundError:
            pass
        except (CorruptCheckpoint, OSError) as error:
            kept = _set_aside(path, self._layout.root)
            self._timeline.warn("kubelet", f"{path} is corrupt, and now at {kept}: {describe(error)}")
        return Checkpoint([], {})


def _set_aside(path: Path, directory: Path) -> Path:
    """Moves a file to where no kubelet wipes it, and over no earlier one."""
    names = (directory / f"{path.name}.corrupt-{number}" for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
