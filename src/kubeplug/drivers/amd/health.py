"""Judges each card by the kernel's signs, and each GPU by what AMD's metrics exporter says."""

import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from kubeplug import Note, linux
from kubeplug.drivers.amd.cards import Card
from kubeplug.drivers.amd.kfd import Topology
from kubeplug.drivers.amd.options import AmdOptions
from kubeplug.drivers.drm import CardWatch, is_asleep

EXPORTER_SOCKET = "/var/lib/amd-metrics-exporter/amdgpu_device_metrics_exporter_grpc.socket"
PATIENCE = 1.0
"""Seconds that a discovery waits for the exporter. A later answer counts in the next one."""

_COUNTER_FILE = re.compile(r"(\w+)_err_count|aca_(\w+)")
_UNCORRECTABLE = re.compile(r"^ue: ([0-9]{1,20})$", re.MULTILINE)


class KernelSigns:
    """Keep one for the driver's life. A card answers nothing while it is reset, and then keeps its last verdict."""

    def __init__(self, watch: CardWatch, options: AmdOptions) -> None:
        self._watch, self._options = watch, options
        self._errors: dict[str, dict[str, int]] = {}
        self._verdicts: dict[str, str | None] = {}
        self._listed_by_kfd: set[str] = set()

    def problem(self, function: linux.PciFunction, card: Card, topology: Topology) -> str | None:
        unreadable = linux.Unreadable()
        with unreadable:
            self._verdicts[card.address] = self._watch.problem(function) or self._memory_problem(function)
        if any(isinstance(error, TimeoutError) for error in unreadable.errors):
            return unreadable.take()[0]
        return self._verdicts.get(card.address) or self._compute_problem(card, topology)

    def _memory_problem(self, function: linux.PciFunction) -> str | None:
        """Reads the counters of RAS, which server cards have. They last until the kernel driver binds again."""
        known = self._errors.get(function.address, {})
        if not is_asleep(function):
            counts: dict[str, int] = {}
            for name in filter(None, map(_COUNTER_FILE.fullmatch, function.names("ras"))):
                block, found = name[1] or name[2], _UNCORRECTABLE.search(function.read(f"ras/{name[0]}"))
                counts[block] = max(counts.get(block, 0), int(found[1]) if found else known.get(block, 0))
            known = self._errors[function.address] = counts
        if sum(known.values()) <= self._options.max_uncorrectable_errors:
            return None
        blocks = ", ".join(f"{count} in {block}" for block, count in known.items() if count)
        return f"RAS counts uncorrectable errors ({blocks}); reload amdgpu or reboot, or raise maxUncorrectableErrors"

    def _compute_problem(self, card: Card, topology: Topology) -> str | None:
        """A card that KFD never took can still transcode, but AMD's `pulse` calls a node with no other sick."""
        if card.gpus[0].kfd:
            self._listed_by_kfd.add(card.address)
        elif topology.is_complete and (
            card.address in self._listed_by_kfd or (self._options.pulse and not topology.gpus)
        ):
            return "KFD does not list it, so ROCm cannot use it; see dmesg"
        return None


class ExporterSigns:
    """Asks the exporter on a thread, so that one which hangs delays no discovery for long."""

    def __init__(self, host_root: Path) -> None:
        self._root = host_root
        self._asking: threading.Thread | None = None
        self._answer: Mapping[str, bool] | str = {}
        """Whether each device that it names is sick, or why there was no answer."""
        self._is_slow = False

    def refresh(self) -> Iterator[Note]:
        if not self._asking or not self._asking.is_alive():
            path = None
            with linux.Unreadable():
                path = linux.Sysfs(self._root).file(EXPORTER_SOCKET) and linux.locate(EXPORTER_SOCKET, self._root)
            if not path:
                self._answer, self._is_slow = {}, False
                return
            self._asking = threading.Thread(target=self._ask, args=[path], name="kubeplug-amd-exporter", daemon=True)
            self._asking.start()
            self._asking.join(PATIENCE / 20 if self._is_slow else PATIENCE)
            self._is_slow = self._asking.is_alive()
        if isinstance(answer := self._answer, str):
            yield Note(f"AMD's metrics exporter does not answer at {EXPORTER_SOCKET} ({answer}), so it is ignored")

    def problems(self, card: Card) -> Iterator[tuple[str, str]]:
        """A partition that the exporter does not name is as sick as its card."""
        sick = {} if isinstance(answer := self._answer, str) else answer
        for gpu in card.gpus:
            if sick.get(gpu.id, sick.get(card.address)):
                yield gpu.id, "AMD's metrics exporter reports that it is unhealthy"

    def _ask(self, path: str) -> None:
        from kubeplug.drivers.amd import exporter  # Most nodes have none, and need not load gRPC's client.

        try:
            self._answer = exporter.ask(path)
        except exporter.NoAnswer as error:
            self._answer = str(error)
