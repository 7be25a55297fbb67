"""What a DRA driver answers for claims, which a scenario allocates, prepares and unprepares in Kubernetes' place."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from kubeplug.check.harness import Harness
from kubeplug.check.pods import new_name
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, is_refusal, judge, some
from kubeplug.cluster.api import RESOURCE_CLAIMS, Object
from kubeplug.errors import KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.model.text import counted
from kubeplug.node.controlplane.slices import is_tainted
from kubeplug.node.kubelet.dramanager.endpoint import claims_request
from kubeplug.scheduling.claims import Request, Unschedulable, results_of
from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.wire import dra_methods
from kubeplug.wire.rpc import Reply, RpcError, Status, Unary

NEEDS_DEVICES = ["dra.slices-published", "dra.slices-complete"]
NEEDS_PREPARE = [*NEEDS_DEVICES, "dra.endpoint", "dra.prepare"]

SUITE = Suite[Harness]()


@dataclass(frozen=True)
class PrepareAnswer:
    """A driver's answer for one claim."""

    error: str = ""
    devices: Sequence[tuple[str, str, tuple[str, ...]]] = ()
    """Pool, name and CDI IDs."""
    requests: Sequence[Sequence[str]] = ()
    """For each of the devices."""

    def for_request(self, request: str) -> "PrepareAnswer":
        """The part that a container gets which names this request."""
        pairs = zip(self.devices, self.requests, strict=True)
        return PrepareAnswer(devices=[device for device, names in pairs if request in names or not names])

    @property
    def cdi_ids(self) -> list[str]:
        return [id for _, _, ids in self.devices for id in ids]


async def published(harness: Harness, driver: str) -> list[PublishedDevice]:
    """Waits for the driver's devices, since it may register before it publishes. Skips if there are none."""

    def devices() -> list[PublishedDevice]:
        return [device for device in harness.node.published if device.driver == driver]

    # On a machine without the hardware, one wait is enough for all scenarios.
    ever_had_any = harness.findings.get((published, driver))
    found = await harness.wait(devices, 0 if ever_had_any is False else None)
    harness.findings[published, driver] = found or bool(ever_had_any)
    if not found:
        raise Skip(f"{driver} publishes no device")
    return devices()


async def usable(harness: Harness, driver: str) -> list[PublishedDevice]:
    if not (devices := [device for device in await published(harness, driver) if not is_tainted(device)]):
        raise Skip(f"every device of {driver} is tainted")
    return devices


class DriverClaims:
    """The claims that one scenario makes for one driver. Made by `for_each_driver`."""

    def __init__(self, harness: Harness, driver: str) -> None:
        self.driver = driver
        self._harness = harness
        self._made: list[Claim] = []

    async def allocated(
        self, *, count: int = 1, device: str | None = None, requests: Sequence[str] = (Request.name,)
    ) -> Claim:
        """Creates a claim and reserves it for a pod, as every claim is by the time that the kubelet prepares it."""
        await published(self._harness, self.driver)
        claim = await self._create(
            *(Request(name=name, driver=self.driver, count=count, device=device) for name in requests)
        )
        try:
            await self._harness.node.scheduler.reserve(claim.name, claim.name, str(uuid4()), namespace=claim.namespace)
        except Unschedulable as error:
            raise Skip(str(error)) from error
        return claim

    async def for_a_vanished_device(self) -> Claim:
        pool = (await published(self._harness, self.driver))[0].pool
        result = {"request": Request.name, "driver": self.driver, "pool": pool, "device": "kubeplug-check-gone"}
        return await self.with_results([result])

    async def with_results(self, results: Sequence[Object]) -> Claim:
        """A claim that no scheduler has seen, with a request for each result. Another driver's has parameters too."""
        claim = await self._create(*(Request(name=result["request"], driver=self.driver) for result in results))
        cluster = self._harness.node.cluster
        body = await cluster.get(RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
        others = [result["driver"] for result in results if result["driver"] != self.driver]
        opaque: list[Object] = [{"driver": driver, "parameters": {"kind": "OtherConfig"}} for driver in others]
        if (parameters := self._harness.settings.parameters) is not None:
            opaque.append({"driver": self.driver, "parameters": parameters})
        config = [{"source": "FromClaim", "opaque": each} for each in opaque]
        body["status"] = {
            "allocation": {"devices": {"results": list(results), "config": config}},
            "reservedFor": [{"resource": "pods", "name": claim.name, "uid": str(uuid4())}],
        }
        await cluster.update_status(RESOURCE_CLAIMS, body)
        return claim

    async def _create(self, *requests: Request) -> Claim:
        configured = (replace(request, parameters=self._harness.settings.parameters) for request in requests)
        self._made.append(claim := await self._harness.node.create_claim(new_name(), *configured))
        return claim

    async def results(self, claim: Claim) -> list[Object]:
        return results_of(await self._harness.node.cluster.get(RESOURCE_CLAIMS, claim.name, namespace=claim.namespace))

    async def ask(self, *claims: Claim, turns: int = 1) -> dict[str, PrepareAnswer]:
        """One NodePrepareResources call. The answers are by UID. It may have to wait for `turns` calls in all."""
        reply = await self._call(dra_methods.PREPARE, claims, turns)
        return {
            uid: PrepareAnswer(
                answer.error,
                [(one.pool_name, one.device_name, tuple(one.cdi_device_ids)) for one in answer.devices],
                [list(one.request_names) for one in answer.devices],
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

    async def prepare(self, claim: Claim, occasion: str = "", *, turns: int = 1) -> PrepareAnswer:
        """Prepares the claim, and fails the scenario where the pod would be stuck."""
        return (await self.prepare_all([claim], occasion, turns=turns))[claim.uid]

    async def prepare_all(self, claims: Sequence[Claim], occasion: str, *, turns: int = 1) -> dict[str, PrepareAnswer]:
        answers = await self.ask(*claims, turns=turns * len(claims))
        _accept(f"prepare{occasion}", claims, {uid: answer.error for uid, answer in answers.items()})
        return answers

    async def try_one(self, occasion: str) -> None:
        """Prepares and unprepares a new claim."""
        await self.prepare(claim := await self.allocated(), occasion)
        await self.unprepare(claim, occasion)

    async def cdi_ids(self, claim: Claim) -> list[str]:
        """Prepares it, for a scenario that has nothing to try without them."""
        if not (ids := (await self.prepare(claim)).cdi_ids):
            raise Skip("the answer has no CDI ID")
        return ids

    async def unprepare(self, claim: Claim, occasion: str = "") -> None:
        await self.unprepare_all([claim], occasion)

    async def unprepare_all(self, claims: Sequence[Claim], occasion: str) -> None:
        reply = await self._call(dra_methods.UNPREPARE, claims, len(claims))
        _accept(f"unprepare{occasion}", claims, {uid: answer.error for uid, answer in reply.claims.items()})

    async def end(self, claim: Claim) -> None:
        """Frees its devices for another claim."""
        await self.unprepare(claim)
        await self._harness.node.delete_claim(claim)
        self._made.remove(claim)

    async def _call(self, methods: Mapping[str, Unary[Any, Reply]], claims: Sequence[Claim], turns: int = 1) -> Reply:
        harness = self._harness
        if (endpoint := harness.dra_endpoint(self.driver)) is None:
            raise RpcError(Status.UNAVAILABLE, f"{self.driver} is not registered")
        await harness.wait(lambda: endpoint.connected or harness.process.ended)
        timeout = min(harness.timeouts.start * turns, harness.node.timers.prepare)
        method = methods[endpoint.service]
        return await harness.within(timeout, method.name, endpoint.call(method, claims_request(claims), None))

    async def aclose(self) -> None:
        """Unprepares and deletes every claim whatever the verdict, since a driver may have changed its hardware."""
        with suppress(RpcError):
            for claim in self._made:
                await self._call(dra_methods.UNPREPARE, [claim])
        for claim in self._made:
            with suppress(KubeplugError):
                await self._harness.node.delete_claim(claim)


def _accept(what: str, claims: Sequence[Claim], errors: Mapping[str, str]) -> None:
    for claim in claims:
        if claim.uid not in errors:
            raise Fail(f"the answer to {what} has no result under the UID of {claim.name}")
        if errors[claim.uid]:
            raise Fail(f"{what} failed: {some([errors[claim.uid]])}")
    if others := errors.keys() - {claim.uid for claim in claims}:
        raise Fail(f"the answer to {what} has results for claims that were not asked for: {some(others)}")


def for_each_driver(body: Callable[[Harness, DriverClaims], Awaitable[str]]) -> Callable[[Harness], Awaitable[str]]:
    """Runs a scenario for each of the process's drivers. It is skipped only if it can be tried on none."""

    async def run(harness: Harness) -> str:
        seen, lesser = [], []
        for driver in harness.drivers:
            try:
                async with aclosing(DriverClaims(harness, driver)) as claims:
                    seen.append(await body(harness, claims))
            except (Skip, Warn) as verdict:
                lesser.append(verdict)
        if warning := next((verdict for verdict in lesser if isinstance(verdict, Warn)), None):
            raise warning
        if not seen:
            raise lesser[0] if lesser else Skip("no driver is registered")
        return some(seen, separator="; ")

    return run


@SUITE.add(
    "dra.prepare",
    why="A pod stays pending for as long as its claim's prepare fails, and cannot end while its unprepare does.",
    fix="If claims need parameters, use --parameters. Otherwise answer both calls with a result under each claim's "
    "UID, and name the allocated devices in the first.",
    needs=[*NEEDS_DEVICES, "dra.endpoint"],
)
@for_each_driver
async def prepare(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated()
    try:
        prepared = await claims.prepare(claim)
    except (Fail, RpcError) as error:
        if harness.settings.parameters is not None or (isinstance(error, RpcError) and not is_refusal(error)):
            raise
        raise Fail(
            f"{some([error])}. The claim has no parameters; if it needs some, give them with --parameters"
        ) from error
    allocated = [(result["pool"], result["device"]) for result in await claims.results(claim)]
    await claims.unprepare(claim)
    named = {(pool, device) for pool, device, _ in prepared.devices}
    if missing := [f"{pool}/{device}" for pool, device in allocated if (pool, device) not in named]:
        if named:
            raise Warn(f"the answer does not name {some(missing)}, so its health never reaches the pod")
        raise Warn("the answer has no devices, so the container gets nothing through CDI")
    if not prepared.cdi_ids:
        raise Warn("the answer has no CDI ID, so the container gets nothing through CDI")
    return f"{some(device for _, device in allocated)} prepared and unprepared"


@SUITE.add(
    "dra.prepare-repeated",
    why="The kubelet prepares a claim again after a restart, a timeout or another driver's failure.",
    fix="Answer a claim that is already prepared with the same devices and CDI IDs.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def prepare_repeated(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated()
    first, second = await claims.prepare(claim), await claims.prepare(claim, " for the second time")
    lost = set(first.cdi_ids) - set(second.cdi_ids)
    if lost and (not second.cdi_ids or harness.runtime.unresolved(lost)):  # The kubelet may keep either answer.
        raise Fail(f"the second answer no longer has {some(sorted(lost))}")
    if sorted(first.devices) != sorted(second.devices):
        raise Warn("the second answer differs from the first")
    return "the same answer twice"


@SUITE.add(
    "dra.unprepare-repeated",
    why="The kubelet repeats an unprepare whose answer it missed, and the pod cannot end until one succeeds.",
    fix="Answer with success for a claim that is already unprepared, and let its devices be prepared again.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def unprepare_repeated(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated()
    await claims.prepare(claim)
    await claims.unprepare(claim)
    await claims.unprepare(claim, " for the second time")
    await claims.prepare(claim, " after an unprepare")
    return "succeeds twice, and the claim can be prepared again"


@SUITE.add(
    "dra.unprepare-unknown",
    why="The kubelet also unprepares claims whose prepare never arrived, and their pods cannot end until it succeeds.",
    fix="Answer with success for an unknown claim, and do not read the claim from the API server to unprepare it.",
    needs=["dra.endpoint"],
)
@for_each_driver
async def unprepare_unknown(harness: Harness, claims: DriverClaims) -> str:
    await claims.unprepare(Claim(namespace="default", name="kubeplug-check-unknown", uid=str(uuid4())))
    return "succeeds"


@SUITE.add(
    "dra.wrong-uid",
    why="A claim can be deleted and made again under its name, and the old pod would get the new claim's devices.",
    fix="Compare the UID in the request with that of the claim on the API server, and refuse if they differ.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def wrong_uid(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated()
    earlier = replace(claim, uid=str(uuid4()))
    if not await claims.refusal(earlier):
        await claims.unprepare(earlier)
        raise Fail("it prepared the claim under a UID that is not the claim's")
    await claims.prepare(claim, " with the right UID, after a wrong one,")
    return "refused"


@SUITE.add(
    "dra.bad-claim-in-batch",
    why="One call has all of a pod's claims, and an allocated device can be gone by the time that it arrives.",
    fix="Put the error in the bad claim's own result, and prepare the others.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def bad_claim_in_batch(harness: Harness, claims: DriverClaims) -> str:
    bad, good = await claims.for_a_vanished_device(), await claims.allocated()
    try:
        answers = await claims.ask(bad, good)
    except RpcError as error:
        if not is_refusal(error):
            raise
        problem = f"the whole call failed: {some([error])}"
    else:
        if bad.uid in answers and not answers[bad.uid].error:
            raise Fail("it prepared a claim for a device that it does not have, so the pod would start without one")
        problem = "" if bad.uid in answers else "the bad claim has no result"
        if good.uid not in answers or answers[good.uid].error:
            problem = "the good claim was not prepared"
    await claims.prepare(good, " of the good claim alone, afterwards,")
    if problem:
        raise Warn(problem)
    return "it fails alone"


@SUITE.add(
    "dra.cdi-names",
    why="A container cannot be created with a CDI ID that no valid spec defines, or whose files the host lacks.",
    fix="Write a valid spec to {cdi_dir} before answering, with the kind and device names that the answer uses.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def cdi_names(harness: Harness, claims: DriverClaims) -> str:
    ids = await claims.cdi_ids(await claims.allocated())
    judge(failures=harness.runtime.unresolved(ids))
    return f"{counted(len(set(ids)), 'name')} resolved"


@SUITE.add(
    "dra.double-booking",
    why="After a forced deletion the scheduler hands a device out again, while the old container may still use it.",
    fix="Refuse a device that another prepared claim holds, until that claim is unprepared.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def double_booking(harness: Harness, claims: DriverClaims) -> str:
    return await book_twice(harness, claims)


async def book_twice(
    harness: Harness, claims: DriverClaims, meanwhile: Callable[[Harness], Awaitable[None]] | None = None
) -> str:
    devices = await usable(harness, claims.driver)
    if not (names := [one.body["name"] for one in devices if not one.body.get("allowMultipleAllocations")]):
        raise Skip("no device is exclusive")
    await claims.prepare(first := await claims.allocated(device=names[0]))
    if meanwhile:
        await meanwhile(harness)
    harness.note(f"deleting the claim {first.name} without unpreparing it")
    await harness.node.delete_claim(first)
    second = await claims.allocated(device=names[0])
    if not await claims.refusal(second):
        raise Fail(f"{names[0]} was prepared for a second claim while the first still held it")
    await claims.unprepare(first, " of the deleted claim")
    await claims.prepare(second, " of the second claim, once the first was unprepared,")
    return "refused until the first claim was unprepared"
