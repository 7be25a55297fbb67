"""Whether a DRA driver copes with several devices in a request, claims in a call, and drivers in a claim."""

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Suite, some
from kubeplug.check.scenarios.dra_claims import DriverClaims, for_each_driver
from kubeplug.check.scenarios.dra_devices import NEEDS_CDI, claim_each, prepared_contents

SUITE = Suite[Harness]()

_OTHER_DRIVER = "other.kubeplug-check.test"


@SUITE.add(
    "dra.prepare-count",
    why="Nothing compares an answer with the allocation, so a pod that claims two devices can start with one.",
    fix="Prepare every result of the allocation, each as its own device. One request can have several.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def prepare_count(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated(count=2)
    names = [result["device"] for result in await claims.results(claim)]
    both = await prepared_contents(harness, claims, claim, " of two devices")
    await claims.end(claim)
    alone = []
    for name in names:
        claim = await claims.allocated(device=name)
        alone.append((await prepared_contents(harness, claims, claim, f" of {name}")).device)
        await claims.end(claim)
    # A pair's answer may be other than the sum of its devices', so only exactly one device's is a sure loss.
    if both.device in alone and (lost := frozenset().union(*(one.items for one in alone)) - both.items):
        raise Fail(f"a claim for {some(names)} gives one device's answer, without {some(sorted(lost))}")
    return "a request for two gets two"


@SUITE.add(
    "dra.several-claims",
    why="One call has all of a pod's claims, and the pod can neither start nor end while one of them has no result.",
    fix="Go through every claim of a request, in both calls.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def several_claims(harness: Harness, claims: DriverClaims) -> str:
    both = list((await claim_each(harness, claims, 2, 2)).values())
    await claims.prepare_all(both, " of two claims")
    await claims.unprepare_all(both, " of two claims")
    return "two claims in one call, and in one unprepare"


@SUITE.add(
    "dra.mixed-claim",
    why="One claim can have a GPU and a NIC, and each driver then reads the other's results and parameters too.",
    fix="Pass over the results and the opaque configs whose driver is not yours.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def mixed_claim(harness: Harness, claims: DriverClaims) -> str:
    (own,) = await claims.results(claim := await claims.allocated())
    await harness.node.delete_claim(claim)
    other = {"request": "other", "driver": _OTHER_DRIVER, "pool": "other", "device": "kubeplug-check-other"}
    claim = await claims.with_results([other, own])
    await claims.prepare(claim, occasion := " of a claim that also has another driver's device")
    await claims.unprepare(claim, occasion)
    return "another driver's device and parameters are passed over"
