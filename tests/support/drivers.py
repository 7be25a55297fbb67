"""A driver whose findings a test sets."""

import asyncio

from kubeplug import Device, Driver, Edits, Update

RESOURCE = "example.com/card"


def card(id, resource=RESOURCE, **fields):
    return Device(id=id, resource=resource, **fields)


def gpus(ids):
    """Cards whose hardware, and whose variable, go by their place among the IDs."""
    return [card(id, hardware=[f"gpu{n}"], edits=Edits(env={f"GPU{n}": "1"})) for n, id in enumerate(ids)]


class Scripted(Driver):
    """`discover` yields `findings`, and raises those that are exceptions."""

    name = "card.example.com"

    def __init__(self, *findings):
        super().__init__()
        self.findings = findings
        self.discoveries = 0
        self._changed = asyncio.Event()

    def set(self, *findings):
        self.findings = findings
        self._changed.set()

    async def changes(self):
        while True:
            await self._changed.wait()
            self._changed.clear()
            yield

    def discover(self):
        self.discoveries += 1
        for finding in self.findings:
            if isinstance(finding, BaseException):
                raise finding
            yield finding


class Updating(Driver):
    """Tells of each change by an `Update`, and is otherwise discovered once."""

    name = Scripted.name
    rescan_interval = 10**6

    def __init__(self, *devices, counter_sets=()):
        super().__init__()
        self.devices = {(device.resource, device.id): device for device in devices}
        self.counter_sets = counter_sets
        self.discoveries = 0
        self._updates = asyncio.Queue()

    def update(self, *devices, gone=()):
        """Each of `gone` is a device."""
        keys = [(device.resource, device.id) for device in gone]
        self.devices = {key: device for key, device in self.devices.items() if key not in keys}
        self.devices |= {(device.resource, device.id): device for device in devices}
        self._updates.put_nowait(Update(devices=devices, gone=keys))

    async def changes(self):
        while True:
            yield await self._updates.get()

    async def discover(self):
        self.discoveries += 1
        return [*self.counter_sets, *self.devices.values()]
