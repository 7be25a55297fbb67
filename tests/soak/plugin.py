"""The `kubeplug run` processes."""

import asyncio
import io
import json
import os
import resource
import signal
import struct
import time
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import count

from tests.soak.invariants import Violation
from tests.support.waiting import eventually


class Instance:
    def __init__(self, process, vitals_file):
        self.process, self.send, self._vitals_file = process, process.send, vitals_file
        self.ended_by = None
        self._has_started = False
        self.may_fail_to_start = False
        self.baselines = {}
        self.faults_survived = 0

    @property
    def up(self):
        """Whether its start is over. The soak's driver is set up before the others are."""
        self._has_started = self._has_started or (self._vitals_file.exists() and " serving " in self.process.log)
        return self._has_started and self.process.running

    @property
    def edit(self):
        """The number of the config that it serves."""
        with suppress(FileNotFoundError):
            return int(self._vitals_file.with_suffix(".edit").read_text())
        return None

    async def wait_until_up(self):
        await eventually(lambda: self.up or not self.process.running, 60, lambda: self.process.log)

    def end(self, signal_number):
        self.ended_by = self.ended_by or signal_number
        self.send(signal_number)

    @contextmanager
    def short_of_descriptors(self, spare):
        """Lowers the limit of a process that has started, which leaves it what it has open, and `spare` more."""
        limits = None
        with suppress(ProcessLookupError, FileNotFoundError, PermissionError):  # It has just been killed.
            if self.up:
                pid = self.process.pid
                used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
                limit = [number for number in range(len(used) + spare + 1) if number not in used][spare]
                limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                if limits and self.process.running:
                    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    async def vitals(self):
        def read():
            return json.loads(self._vitals_file.read_text())

        before = read()["number"]
        self.send(signal.SIGUSR1)
        await eventually(lambda: read()["number"] > before or not self.process.running)
        return read()

    def problem(self):
        """What is wrong with how it ran or ended."""
        if "Traceback" in (log := self.process.log):
            return f"it logged a traceback:\n{log[log.index('Traceback') - 200 :][:4000]}"
        if self.process.running or self.ended_by == signal.SIGKILL:
            return None
        status = self.process.wait()
        if self.ended_by and status in (0, -signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM):
            return None
        if self.may_fail_to_start and "registered on" not in log and status > 0:
            return None
        return f"it ended with status {status}:\n{log[-1500:]}"


class Plugin:
    """Does what a DaemonSet would, but restarts only a process that had a reason to end."""

    def __init__(self, directory, launch):
        self._directory, self._launch = directory, launch
        self._instances, self._numbers = [], count(1)
        self._bad_disks = 0
        self.current = None
        (directory / "clock").touch()
        self.set_clock(0)

    def start(self, revision=None, config=None):
        """By default, it runs the revision under test on the soak's config."""
        vitals = self._directory / f"vitals-{next(self._numbers)}"
        env = {"SOAK_CLOCK": str(self._directory / "clock"), "SOAK_VITALS": str(vitals)}
        self.current = Instance(self._launch(env, revision, config), vitals)
        self.current.may_fail_to_start = bool(self._bad_disks)
        self._instances.append(self.current)
        return self.current

    def start_if_none(self):
        if self.current.ended_by:
            self.start()

    def kill(self):
        self.current.end(signal.SIGKILL)

    async def end_all(self, signal_number):
        for instance in self._instances:
            instance.end(signal_number)
        await self.wait_for_ends()

    async def wait_for_ends(self):
        def are_over():
            return not any(each.ended_by and each.process.running for each in self._instances)

        await eventually(are_over, 60, lambda: "an instance that was told to end is still running")

    @contextmanager
    def unable_to_start(self):
        """While its directories cannot be written, a process may refuse to start."""
        for instance in self._instances:
            instance.may_fail_to_start |= not instance.up
        self._bad_disks += 1
        try:
            yield
        finally:
            self._bad_disks -= 1

    def set_clock(self, offset):
        self._clock_offset = offset
        with (self._directory / "clock").open("r+b") as file:
            file.write(struct.pack("q", offset))

    async def vitals(self):
        began = time.time()
        vitals = await self.current.vitals()
        if self.current.up:
            assert began - 1 < vitals["time"] - self._clock_offset < time.time() + 1, "the clock was not stepped"
        return vitals

    def supervise(self):
        """Returns what it still waits for, if anything."""
        for instance in [each for each in self._instances if not each.process.running]:
            if problem := instance.problem():
                raise Violation("alive", problem)
            self._discard(instance)
            if instance is self.current:
                self.start()
        if len(self._instances) > 1:
            return "an instance that was told to end is still running"
        return None if self.current.up else "it has not started to serve"

    def _discard(self, instance):
        self._instances.remove(instance)
        with redirect_stdout(io.StringIO()) as printed:
            instance.process.__exit__()
        with (self._directory / "plugin.log").open("a") as log:
            log.write(f"--- an instance ---\n{printed.getvalue()}")

    async def close(self):
        for instance in list(self._instances):
            await asyncio.to_thread(instance.process.kill)
            self._discard(instance)
