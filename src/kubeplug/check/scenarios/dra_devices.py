"""Whether each claim gets its own devices from a DRA driver, and keeps them beside other claims."""

import asyncio
from contextlib import suppress

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Skip, Suite, judge, some
from kubeplug.check.scenarios.dp_allocation import spread
from kubeplug.check.scenarios.dp_answers import judge_sharing
from kubeplug.check.scenarios.dra_claims import NEEDS_PREPARE, DriverClaims, PrepareAnswer, for_each_driver, usable
from kubeplug.check.sharing import Answers, Contents
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Claim
from kubeplug.model.text import counted

SUITE = Suite[Harness]()

_SAMPLE = 8
NEEDS_CDI = [*NEEDS_PREPARE, "dra.cdi-names"]


async def claim_each(harness: Harness, claims: DriverClaims, most: int, least: int = 1) -> dict[str, Claim]:
    """A claim for each of a sample of devices, by name. One that overlaps an earlier one is left out."""
    names = list(dict.fromkeys(device.body["name"] for device in await usable(harness, claims.driver)))
    found: dict[str, Claim] = {}
    for name in spread(names, _SAMPLE):
        with suppress(Skip):
            found[name] = await claims.allocated(device=name)
        if len(found) == most:
            break
    if len(found) < least:
        raise Skip(f"{counted(least, 'device')} cannot be allocated at once")
    return found


def _contents(harness: Harness, answer: PrepareAnswer) -> Contents:
    return harness.runtime.contents(Edits(cdi_devices=answer.cdi_ids))


async def prepared_contents(harness: Harness, claims: DriverClaims, claim: Claim, occasion: str) -> Contents:
    """Prepares the claim, and returns what can be compared with another's."""
    contents = _contents(harness, await claims.prepare(claim, occasion))
    return Contents(contents.nodes, frozenset(_anonymous(text, claim) for text in contents.rest))


def _anonymous(text: str, claim: Claim) -> str:
    """A variable with its claim's name differs whatever the device is. A mount of the claim's own may hold anything."""
    return text if text.startswith("/") else text.replace(claim.uid, "*").replace(claim.name, "*")


@SUITE.add(
    "dra.prepare-each",
    why="The scheduler picks any published device, and the kubelet prepares the claims of several pods at once.",
    fix="Publish only devices that can be prepared, and let calls overlap or wait for each other. "
    "Give one with allowMultipleAllocations to several claims.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def prepare_each(harness: Harness, claims: DriverClaims) -> str:
    each = await claim_each(harness, claims, _SAMPLE)
    summary = f"{counted(len(each), 'device')}, all at once"
    for device in await usable(harness, claims.driver):
        if device.is_shareable and (name := device.body["name"]) in each:
            with suppress(Skip):
                each[f"a second share of {name}"] = await claims.allocated(device=name)
            break
    calls = [claims.prepare(claim, f" of {name}", turns=len(each)) for name, claim in each.items()]
    for answer in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(answer, BaseException):
            raise answer
        judge(failures=harness.runtime.unresolved(answer.cdi_ids))
    for name, claim in each.items():
        await claims.unprepare(claim, f" of {name}")
    return summary


@SUITE.add(
    "dra.prepare-several",
    why="A container that names one request of a claim gets only the devices that the answer lists under that name.",
    fix="Answer with every allocated device, each with its own request in request_names.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def prepare_several(harness: Harness, claims: DriverClaims) -> str:
    claim = await claims.allocated(requests=["first", "second"])
    answer, results = await claims.prepare(claim, " of two requests"), await claims.results(claim)
    await claims.unprepare(claim, " of two requests")
    if not answer.cdi_ids:
        raise Skip("the answer has no CDI ID")
    warnings = []
    for result in results:
        request, given = result["request"], answer.for_request(result["request"])
        names = {name for _, name, _ in given.devices}
        if not given.cdi_ids or (result["device"] not in names and names & {one["device"] for one in results}):
            raise Fail(f"a container that names the request {request!r} does not get its {result['device']}")
        if others := names & {one["device"] for one in results} - {result["device"]}:
            warnings.append(f"a container that names only the request {request!r} also gets {some(others)}")
    judge(warnings=warnings)
    return "each of two requests gets its own device"


@SUITE.add(
    "dra.claims-apart",
    why="A container is created from the CDI specs as they are then, long after other claims have come and gone.",
    fix="Give each claim a spec file and CDI names of its own, and delete only those when it is unprepared.",
    needs=NEEDS_CDI,
)
@for_each_driver
async def claims_apart(harness: Harness, claims: DriverClaims) -> str:
    first, second = (await claim_each(harness, claims, 2, 2)).values()
    if not (answer := await claims.prepare(first)).cdi_ids:
        raise Skip("the answer has no CDI ID")
    before = _contents(harness, answer)
    for step, doing in (claims.prepare, "prepared"), (claims.unprepare, "unprepared"):
        await step(second, " of a second claim")
        occasion = f"once another claim was {doing}"
        judge(failures=[f"{occasion}, {problem}" for problem in harness.runtime.unresolved(answer.cdi_ids)])
        if (now := _contents(harness, answer)).device != before.device:
            raise Fail(f"{occasion}, the first claim's CDI IDs give {now}, and no longer {before}")
    return "a claim keeps its devices while another comes and goes"


@SUITE.add(
    "dra.distinct-devices",
    why="Nothing compares an answer with the allocation, so pods that get one device for two names share it.",
    fix="Prepare the very device that the allocation names. If names stand for one device on purpose, use --shared.",
    needs=[*NEEDS_CDI, "dra.prepare-each"],
)
@for_each_driver
async def distinct_devices(harness: Harness, claims: DriverClaims) -> str:
    each = await claim_each(harness, claims, _SAMPLE, 2)
    by_name = {name: await prepared_contents(harness, claims, claim, f" of {name}") for name, claim in each.items()}
    shared = harness.settings.is_shared(claims.driver)
    return judge_sharing([Answers(claims.driver, by_name, shared, like=harness.runtime.like)])
