"""Keeps each GPU's history in a file until the next boot, so that restarting kubeplug forgets no Xid."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from kubeplug import write_atomically
from kubeplug.drivers.nvidia.health import Fault, History

log = logging.getLogger(__name__)

_SAVE_DELAY = 0.02


class _Record(msgspec.Struct):
    version: Literal[1]
    boot: str
    history: History


class Records:
    """Serving GPUs matters more than remembering them, so nothing here raises."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unsaved: dict[str, History] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._boot = ""
        with suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def load(self) -> dict[str, History]:
        histories = filter(None, map(self._read, sorted(self._directory.glob("*.json"))))
        return {history.gpu.uuid: history for history in histories}

    def faults(self, uuid: str) -> tuple[Fault, ...]:
        """Those in the file now, which another process may have written."""
        history = self._read(self._path(uuid), logging.DEBUG)
        return history.faults if history else ()

    def _path(self, uuid: str) -> Path:
        return self._directory / f"{quote(uuid, safe='')}.json"

    def _read(self, path: Path, level: int = logging.WARNING) -> History | None:
        try:
            record = msgspec.json.decode(path.read_bytes(), type=_Record)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.log(level, "%s is unreadable (%s), so that GPU's earlier Xids are forgotten", path, error)
            return None
        return record.history if record.boot == self._boot else None

    def save_soon(self, history: History) -> None:
        """The kubelet hears first, and a storm of Xids costs few writes."""
        self._unsaved[history.gpu.uuid] = history
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SAVE_DELAY, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._unsaved:
            self._save(self._unsaved.popitem()[1])

    def _save(self, history: History) -> None:
        path = self._path(history.gpu.uuid)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, msgspec.json.encode(_Record(1, self._boot, history)), mode=0o644, durable=False)
        except OSError as error:
            level = logging.WARNING if history.faults else logging.DEBUG
            log.log(
                level,
                "cannot write %s (%s), so a restart would forget its Xids; set health.stateDirectory",
                path,
                error,
            )
