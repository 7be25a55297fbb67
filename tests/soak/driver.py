"""The soak's own driver, beside the built-in ones. Files in one directory make its hooks fail, and trace them."""

import asyncio
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from soak_probe import probe

from kubeplug import Device, DeviceNode, Driver, Edits, Health, watch


@dataclass
class Options:
    directory: Path
    resource: str
    cdi_directory: Path
    edit: int
    """The number of the config."""
    sabotage: str = ""
    """The invariant to break on purpose."""


class Soak(Driver):
    name = "soak.example.com"
    Options = Options
    apis = "device-plugin", "dra"
    discovery_grace = hook_timeout = 0.25

    async def __aenter__(self):
        self._probe = probe()
        return self

    def changes(self):
        return watch(self.host_root / "dev/soak/*")

    def discover(self):
        names = os.listdir(self.host_root / "dev/soak")
        for name in sorted(name for name in names if name.startswith("card")):
            if self.options.sabotage == "allocatable" and name == "card0" and self._probe.hoard:
                continue
            health = Health.UNHEALTHY if f"sick-{name}" in names else Health.HEALTHY
            yield Device(id=name, resource=self.options.resource, edits=_edits(name), health=health)
            if name == "card1":  # Halfway, so that a failure leaves some devices unseen.
                self._misbehave("discover")
        self._probe.report_edit(self.options.edit)

    def prefer(self, choice):
        self._misbehave("prefer")
        return list(choice.available)[::-1]

    def prepare(self, grant):
        self._trace("prepare", grant)
        self._misbehave("prepare")
        self._sabotage()
        if self.options.sabotage == "exclusive" and len(grant.devices) == 1:
            return _edits("card0")
        return grant.edits

    def before_start(self, grant):
        self._misbehave("before_start")

    def release(self, grant):
        self._misbehave("release")
        if self.options.sabotage != "released":
            self._trace("release", grant)

    def _misbehave(self, hook):
        while (self.options.directory / f"{hook}.hang").exists():
            time.sleep(0.002)
        if (self.options.directory / f"{hook}.raise").exists():
            raise RuntimeError("an injected fault")

    def _trace(self, hook, grant):
        if grant.claim:
            with (self.options.directory / "trace").open("a") as file:
                file.write(" ".join([hook, grant.claim.name, *(device.id for device in grant.devices)]) + "\n")

    def _sabotage(self):
        hoard = self._probe.hoard
        match self.options.sabotage:
            case "allocatable":
                hoard.append("card0")
            case "cdi":
                for path in self.options.cdi_directory.glob("*soak.example.com*.json"):
                    path.write_text("{}")
            case "descriptors":
                hoard += os.pipe()
            case "threads":
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            case "tasks":
                hoard.append(event := asyncio.Event())
                asyncio.run_coroutine_threadsafe(event.wait(), self._probe.loop)
            case "memory":
                hoard.append(b"x" * 2**22)
            case "alive":
                os._exit(3)


def _edits(name):
    return Edits(nodes=[DeviceNode(f"/dev/soak/{name}")])
