"""What a DRA driver answers when claims are prepared and unprepared."""

from dataclasses import replace
from uuid import uuid4

from kubeplug.check.claims import NEEDS_DEVICES, NEEDS_PREPARE, Claims, for_each_driver, published
from kubeplug.check.harness import Bench
from kubeplug.check.outcome import Fail, Skip, Warn, is_refusal, judge, some
from kubeplug.check.scenario import Suite
from kubeplug.model.grant import Claim
from kubeplug.model.text import counted
from kubeplug.node.controlplane.slices import is_tainted
from kubeplug.wire.rpc import RpcError

SUITE = Suite()


@SUITE.add(
    "dra.prepare",
    why="A pod stays pending for as long as its claim's prepare fails, and cannot end while its unprepare does.",
    fix="Answer both calls with a result under each claim's UID, and name the allocated devices in the first.",
    needs=[*NEEDS_DEVICES, "dra.endpoint"],
)
@for_each_driver
async def prepare(bench: Bench, claims: Claims) -> str:
    claim = await claims.allocated()
    prepared, allocated = await claims.prepare(claim), await claims.results(claim)
    await claims.unprepare(claim)
    named = {(pool, device) for pool, device, _ in prepared.devices}
    if missing := [f"{pool}/{device}" for pool, device in allocated if (pool, device) not in named]:
        if named:
            raise Warn(f"the answer does not name {some(missing)}, so its health never reaches the pod")
        raise Warn("the answer has no devices, so the container gets nothing through CDI")
    return f"{some(device for _, device in allocated)} prepared and unprepared"


@SUITE.add(
    "dra.prepare-repeated",
    why="The kubelet prepares a claim again after a restart, a timeout or another driver's failure.",
    fix="Answer a claim that is already prepared with the same devices and CDI IDs.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def prepare_repeated(bench: Bench, claims: Claims) -> str:
    claim = await claims.allocated()
    first, second = await claims.prepare(claim), await claims.prepare(claim, " for the second time")
    lost = set(first.cdi_ids) - set(second.cdi_ids)
    if lost and (not second.cdi_ids or bench.unresolved(lost)):  # The kubelet may keep either answer.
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
async def unprepare_repeated(bench: Bench, claims: Claims) -> str:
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
async def unprepare_unknown(bench: Bench, claims: Claims) -> str:
    await claims.unprepare(Claim(namespace="default", name="kubeplug-check-unknown", uid=str(uuid4())))
    return "succeeds"


@SUITE.add(
    "dra.wrong-uid",
    why="A claim can be deleted and made again under its name, and the old pod would get the new claim's devices.",
    fix="Compare the UID in the request with that of the claim on the API server, and refuse if they differ.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def wrong_uid(bench: Bench, claims: Claims) -> str:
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
async def bad_claim_in_batch(bench: Bench, claims: Claims) -> str:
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
    why="A container cannot be created with a CDI ID that no valid spec defines.",
    fix="Write a valid spec to {cdi_dir} before answering, with the kind and device names that the answer uses.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def cdi_names(bench: Bench, claims: Claims) -> str:
    ids = await claims.cdi_ids(await claims.allocated())
    judge(failures=bench.unresolved(ids))
    return f"{counted(len(set(ids)), 'name')} resolved"


@SUITE.add(
    "dra.double-booking",
    why="After a forced deletion the scheduler hands a device out again, while the old container may still use it.",
    fix="Refuse a device that another prepared claim holds, until that claim is unprepared.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def double_booking(bench: Bench, claims: Claims) -> str:
    devices = [device for device in await published(bench, claims.driver) if not is_tainted(device)]
    if not (names := [one.body["name"] for one in devices if not one.body.get("allowMultipleAllocations")]):
        raise Skip("no device is exclusive")
    await claims.prepare(first := await claims.allocated(device=names[0]))
    bench.note(f"deleting the claim {first.name} without unpreparing it")
    await bench.node.delete_claim(first)
    second = await claims.allocated(device=names[0])
    if not await claims.refusal(second):
        raise Fail(f"{names[0]} was prepared for a second claim while the first still held it")
    await claims.unprepare(first, " of the deleted claim")
    await claims.prepare(second, " of the second claim, once the first was unprepared,")
    return "refused until the first claim was unprepared"
