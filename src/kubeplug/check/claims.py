"""Claims that a scenario allocates, prepares and unprepares in the scheduler's and the kubelet's place."""

import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from kubeplug.check.harness import Bench
from kubeplug.check.outcome import Fail, Skip, Warn, is_refusal, some
from kubeplug.cluster.api import RESOURCE_CLAIMS
from kubeplug.errors import KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.node.controlplane.allocation import PublishedDevice, Request, Unschedulable
from kubeplug.wire import dra_methods
from kubeplug.wire.rpc import Reply, RpcError, Status, Unary

NEEDS_DEVICES = ["dra.slices-published", "dra.slices-complete"]
NEEDS_PREPARE = [*NEEDS_DEVICES, "dra.endpoint", "dra.prepare"]


@dataclass(frozen=True)
class Prepared:
    """A driver's answer for one claim."""

    error: str = ""
    devices: Sequence[tuple[str, str, tuple[str, ...]]] = ()
    """Pool, name and CDI IDs."""

    @property
    def cdi_ids(self) -> list[str]:
        return [id for _, _, ids in self.devices for id in ids]


async def published(bench: Bench, driver: str) -> list[PublishedDevice]:
    """Waits for them, since a driver may register before it publishes."""

    def devices() -> list[PublishedDevice]:
        return [device for device in bench.node.published if device.driver == driver]

    # On a machine without the hardware, one wait is enough for all scenarios.
    ever_had_any = bench.findings.get((published, driver))
    found = await bench.wait(devices, 0 if ever_had_any is False else None)
    bench.findings[published, driver] = found or bool(ever_had_any)
    if not found:
        raise Skip(f"{driver} publishes no device")
    return devices()


class Claims:
    """One driver's. Made by `for_each_driver`."""

    def __init__(self, bench: Bench, driver: str) -> None:
        self.driver = driver
        self._bench = bench
        self._made: list[Claim] = []

    async def allocated(self, *, count: int = 1, device: str | None = None) -> Claim:
        """Reserved for a pod, as every claim is by the time that the kubelet prepares it."""
        await published(self._bench, self.driver)
        claim = await self._create(Request(driver=self.driver, count=count, device=device))
        try:
            await self._bench.node.scheduler.reserve(claim.name, claim.name, str(uuid4()), namespace=claim.namespace)
        except Unschedulable as error:
            raise Skip(str(error)) from error
        return claim

    async def for_a_vanished_device(self) -> Claim:
        pool = (await published(self._bench, self.driver))[0].pool
        claim, cluster = await self._create(Request(driver=self.driver)), self._bench.node.cluster
        body = await cluster.get(RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
        result = {"request": Request().name, "driver": self.driver, "pool": pool, "device": "kubeplug-check-gone"}
        body["status"] = {
            "allocation": {"devices": {"results": [result]}},
            "reservedFor": [{"resource": "pods", "name": claim.name, "uid": str(uuid4())}],
        }
        await cluster.update_status(RESOURCE_CLAIMS, body)
        return claim

    async def _create(self, request: Request) -> Claim:
        self._made.append(
            claim := await self._bench.node.create_claim(f"kubeplug-check-{secrets.token_hex(4)}", request)
        )
        return claim

    async def results(self, claim: Claim) -> list[tuple[str, str]]:
        body = await self._bench.node.cluster.get(RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
        return [(result["pool"], result["device"]) for result in body["status"]["allocation"]["devices"]["results"]]

    async def ask(self, *claims: Claim) -> dict[str, Prepared]:
        """One NodePrepareResources call. The answers are by UID."""
        reply = await self._call(dra_methods.PREPARE, claims)
        return {
            uid: Prepared(
                answer.error, [(one.pool_name, one.device_name, tuple(one.cdi_device_ids)) for one in answer.devices]
            )
            for uid, answer in reply.claims.items()
        }

    async def refusal(self, claim: Claim) -> str:
        """Why the driver does not prepare it, in any way that stops the kubelet; empty if it does."""
        try:
            answers = await self.ask(claim)
        except RpcError as error:
            if not is_refusal(error):
                raise
            return str(error)
        return answers[claim.uid].error if claim.uid in answers else "no result for the claim"

    async def prepare(self, claim: Claim, occasion: str = "") -> Prepared:
        """Fails the scenario where the pod would be stuck."""
        answers = await self.ask(claim)
        _accept(f"prepare{occasion}", claim, {uid: answer.error for uid, answer in answers.items()})
        return answers[claim.uid]

    async def cdi_ids(self, claim: Claim) -> list[str]:
        """Prepares it, for a scenario that has nothing to try without them."""
        if not (ids := (await self.prepare(claim)).cdi_ids):
            raise Skip("the answer has no CDI ID")
        return ids

    async def unprepare(self, claim: Claim, occasion: str = "") -> None:
        reply = await self._call(dra_methods.UNPREPARE, [claim])
        _accept(f"unprepare{occasion}", claim, {uid: answer.error for uid, answer in reply.claims.items()})

    async def _call(self, methods: Mapping[str, Unary[Any, Reply]], claims: Sequence[Claim]) -> Reply:
        bench = self._bench
        if (endpoint := bench.dra_endpoint(self.driver)) is None:
            raise RpcError(Status.UNAVAILABLE, f"{self.driver} is not registered")
        await bench.wait(lambda: endpoint.connected or bench.process.ended)
        method = methods[endpoint.service]
        named = [{"namespace": claim.namespace, "name": claim.name, "uid": claim.uid} for claim in claims]
        return await endpoint.call(
            method, method.request(claims=named), min(bench.limits.start, bench.node.timers.prepare)
        )

    async def aclose(self) -> None:
        """A driver may have changed its hardware for a claim, so each is unprepared whatever the verdict."""
        with suppress(RpcError):
            for claim in self._made:
                await self._call(dra_methods.UNPREPARE, [claim])
        for claim in self._made:
            with suppress(KubeplugError):
                await self._bench.node.delete_claim(claim)


def _accept(what: str, claim: Claim, errors: Mapping[str, str]) -> None:
    if claim.uid not in errors:
        raise Fail(f"the answer to {what} has no result under the claim's UID")
    if errors[claim.uid]:
        raise Fail(f"{what} failed: {some([errors[claim.uid]])}")
    if others := errors.keys() - {claim.uid}:
        raise Fail(f"the answer to {what} has results for claims that were not asked for: {some(others)}")


def for_each_driver(body: Callable[[Bench, Claims], Awaitable[str]]) -> Callable[[Bench], Awaitable[str]]:
    """One process may hold several drivers. The scenario is skipped only if it can be tried on none."""

    async def run(bench: Bench) -> str:
        seen, lesser = [], []
        for driver in bench.drivers:
            try:
                async with aclosing(Claims(bench, driver)) as claims:
                    seen.append(await body(bench, claims))
            except (Skip, Warn) as verdict:
                lesser.append(verdict)
        if warning := next((verdict for verdict in lesser if isinstance(verdict, Warn)), None):
            raise warning
        if not seen:
            raise lesser[0] if lesser else Skip("no driver is registered")
        return some(seen, separator="; ")

    return run
