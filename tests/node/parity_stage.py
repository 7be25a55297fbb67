"""Runs the parity scenarios side by side on one kubelet, so that they share its restarts."""

import asyncio
from contextlib import AsyncExitStack

from kubeplug.node import Role
from kubeplug.testing import StubPlugin
from kubeplug.wire.rpc import RpcError
from tests.support.sides import manifest


class Stage:
    """One scenario's view of a side, with resource and pod names of its own."""

    def __init__(self, side, name, upset):
        self.side, self.name, self.upset = side, name.replace("_", "-"), upset
        self.resource = f"parity.test/{self.name}"
        self.stack = AsyncExitStack()

    def stub(self, devices=2, resource=None, **script):
        stub = StubPlugin(self.side.root, resource or self.resource, devices, **script)
        self.stack.push_async_callback(stub.stop)
        return stub

    async def serve(self, devices=2, resource=None, **script):
        """Starts a plugin, and waits until the node has its list."""
        await (stub := self.stub(devices, resource, **script)).start()
        await self.side.until(lambda: self.side.resource(stub.resource), lambda counts: counts[0])
        return stub

    async def refusal(self, **script):
        try:
            await self.stub(**script).start()
        except RpcError as error:
            return error.status.name
        return "accepted"

    async def counts(self, *awaited, resource=None):
        """Capacity and allocatable, once they are `awaited` or patience has run out."""
        return await self.side.until(lambda: self.side.resource(resource or self.resource), awaited.__eq__)

    async def counts_later(self):
        """For showing that nothing changes: the counts once a later plugin's list has come through."""
        await self.serve(1, f"{self.resource}-later")
        return await self.side.resource(self.resource)

    async def true(self, condition):
        async def probe():
            return bool(condition())

        return await self.side.until(probe)

    def pod(self, suffix=""):
        return f"{self.name}{suffix}"

    async def submit(self, limits=1, suffix="", before=()):
        """`before` has (name, count, role) for each container that precedes `app`."""
        containers = [(name, {self.resource: count}, role) for name, count, role in before]
        containers.append(("app", limits if isinstance(limits, dict) else {self.resource: limits}, Role.APP))
        await self.side.submit(manifest(self.pod(suffix), containers))

    async def admit(self, limits=1, suffix="", before=()):
        await self.submit(limits, suffix, before)
        return await self.verdict(suffix)

    async def verdict(self, suffix="", accept=bool):
        return await self.side.until(lambda: self.side.verdict(self.pod(suffix)), accept)

    async def inside(self, suffix="", container="app"):
        return await self.side.inside(self.pod(suffix), container)

    async def health(self, awaited):
        return await self.side.until(lambda: self.side.health(self.pod()), awaited.__eq__)


async def play(side, scenarios, upset=None):
    """Each scenario's outcome, by name. `upset` runs once, when all have asked for it or ended."""
    arrived = {scenario: asyncio.Event() for scenario in scenarios}
    over = asyncio.Event()

    async def perform(scenario):
        async def join():
            arrived[scenario].set()
            await over.wait()

        stage = Stage(side, scenario.__name__, join)
        try:
            async with stage.stack:
                return await scenario(stage)
        except Exception as error:
            return error
        finally:
            arrived[scenario].set()

    async def direct():
        for event in arrived.values():
            await event.wait()
        if upset:
            await getattr(side, upset)()
        over.set()

    *outcomes, _ = await asyncio.gather(*map(perform, scenarios), direct())
    return {scenario.__name__: outcome for scenario, outcome in zip(scenarios, outcomes, strict=True)}
