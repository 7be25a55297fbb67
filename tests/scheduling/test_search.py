"""The search finds what trying everything would, says what stands in its way, and stops in time."""

import asyncio
from collections import Counter
from itertools import combinations

import pytest

from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling import allocator, selectors
from kubeplug.scheduling.allocator import (
    ConstraintUnmet,
    SelectorFailed,
    Undecided,
    allocate,
    allocate_claims,
    allocate_claims_in_turns,
)
from kubeplug.scheduling.claims import Constraint, DeviceClaim, Request, Unschedulable
from kubeplug.scheduling.devices import published_devices, unusable_pools
from kubeplug.scheduling.taints import untolerated
from kubeplug.scheduling.usage import consumption
from tests.cluster_api.contract import DRIVER, a_slice
from tests.scheduling.cases import generated
from tests.support.cel import needs_cel

OWN, NUMA = f"device.attributes['{DRIVER}']", f"{DRIVER}/numa"


def on_numa(*numbers):
    bodies = [
        {"name": f"d{index}", "attributes": {"index": {"int": index}} | ({} if n is None else {"numa": {"int": n}})}
        for index, n in enumerate(numbers)
    ]
    return published_devices([a_slice("n", *bodies)])


def picked(devices, *requests, constraints=()):
    return [result["device"] for result in allocate(requests, devices, [], constraints)]


def is_allowed(case, claims, picks):
    """Judges picks of (claim, request, device) as a whole, and shares no state or shortcut with the search."""
    devices = {device.key[2]: device for device in published_devices(case.slice_objects())}
    whole = [(None, None, devices[each["device"]]) for each in case.taken if "shareID" not in each]
    used = Counter()
    for each in case.taken:
        used[each["device"]] += parse_quantity(each.get("consumedCapacity", {}).get("memory", 0))
    for claim, request, device in picks:
        if untolerated(device.body.get("taints", ()), request.tolerations):
            return False
        if device.is_shareable:
            used[device.key[2]] += consumption(request, device)["memory"]
        elif any(device.key == other.key and (own == claim or not request.admin_access) for own, _, other in whole):
            return False
        else:
            whole.append((claim, request, device))
    shared = [devices[name] for name, amount in used.items() if amount]
    if any(used[each.key[2]] > parse_quantity(each.body["capacity"]["memory"]["value"]) for each in shared):
        return False
    counters = Counter()
    for device in *shared, *(device for *_, device in whole):
        for use in device.body.get("consumesCounters", ()):
            counters.update({(use["counterSet"], n): parse_quantity(c["value"]) for n, c in use["counters"].items()})
    if any(amount > {"cores": 4, "ram": 8 * 2**30}[name] for (_, name), amount in counters.items()):
        return False
    for index, claim in enumerate(claims):
        for rule in claim.constraints:
            values = [
                repr(device.typed_attribute(rule.attribute))
                for own, request, device in picks
                if own == index and (not rule.requests or {request.name, request.name[:2]} & {*rule.requests})
            ]
            if "{}" in values or len(set(values)) != (min(len(values), 1) if rule.match_attribute else len(values)):
                return False
    return True


def by_trying_everything(case):
    claims, devices = case.read_claims(), published_devices(case.slice_objects())
    groups = {}
    for index, claim in enumerate(claims):
        for request in claim.requests:
            texts = [*request.class_selectors, *request.selectors]
            able = [
                d for d in devices if selectors.first_unmet(texts, d) is None and consumption(request, d) is not None
            ]
            if request.allocation_mode == "All":
                bare = Request(capacity=request.capacity, tolerations=[{"operator": "Exists"}])
                able = [d for d in able if not d.is_shareable or has_room(case, bare, d)]
            size = max(len(able), 1) if request.allocation_mode == "All" else request.count
            choices = [[(index, request, device) for device in some] for some in combinations(able, size)]
            groups.setdefault((index, request.name[:2]), []).extend(choices)

    def extend(picks, rest):
        if not rest:
            yield [(request.name, device.key[2]) for _, request, device in picks]
        for choice in rest[0] if rest else ():
            if is_allowed(case, claims, picks + choice):
                yield from extend(picks + choice, rest[1:])

    return next(extend([], list(groups.values())), None)


def has_room(case, request, device):
    used = sum(parse_quantity(r["consumedCapacity"]["memory"]) for r in case.taken if r["device"] == device.key[2])
    return used + consumption(request, device)["memory"] <= parse_quantity(device.body["capacity"]["memory"]["value"])


@needs_cel
def test_it_finds_the_first_allocation_that_trying_everything_finds():
    fitted = Counter()
    for seed in range(300):
        case = generated(seed, everything=True)
        try:
            expected = by_trying_everything(case)
            ours = [(result["request"], result["device"]) for results in case.allocate() for result in results]
        except selectors.SelectorError:
            continue
        except Unschedulable as error:
            ours = expected if "asks for all, and the device" in str(error) else None  # There Kubernetes gives up.
        assert ours == expected, case
        fitted[bool(ours)] += 1
    assert min(fitted[True], fitted[False]) > 75


def test_a_pods_claims_leave_each_other_what_they_need():
    claims = [DeviceClaim([Request()]), DeviceClaim([Request(selectors=[f"{OWN}.numa == 0"])])]
    assert [each["device"] for (each,) in allocate_claims(claims, on_numa(0, 1), [])] == ["d1", "d0"]


def test_a_selector_fails_only_on_a_device_that_the_search_comes_to():
    on_zero = {"selectors": [f"{OWN}.numa == 0"]}
    assert picked(on_numa(0, None), Request(**on_zero)) == ["d0"]
    assert picked(on_numa(None), Request(name="a/first"), Request(name="a/second", **on_zero)) == ["d0"]
    with pytest.raises(SelectorFailed, match=r"request 'a/first': the selector .* device d0: no such key: numa"):
        picked(on_numa(None, 0), Request(name="a/first", **on_zero), Request(name="a/second"))
    requests = Request(name="a"), Request(name="b"), Request(name="c", **on_zero)
    with pytest.raises(ConstraintUnmet):
        picked(on_numa(0, 1, None), *requests, constraints=[Constraint(match_attribute=NUMA, requests=["a", "b"])])
    with pytest.raises(SelectorFailed, match="device d1"):
        picked(on_numa(0, None), Request(allocation_mode="All", **on_zero))


def test_the_constraint_that_fails_is_named_and_no_other():
    index = Constraint(distinct_attribute=f"{DRIVER}/index")
    constraints = [index, Constraint(match_attribute=NUMA, requests=["a", "b"]), index]
    with pytest.raises(ConstraintUnmet) as refusal:
        picked(on_numa(0, 0, 1, None), Request(name="a", count=2), Request(name="b"), constraints=constraints)
    assert refusal.value.constraint is constraints[1]
    assert str(refusal.value).endswith("at most 2 share a value, and 1 lack it; request 'a' needs 2, 'b' needs 1")
    with pytest.raises(Unschedulable, match=r"request 'b' needs 3, and finds 2 free$"):
        picked(on_numa(0, 1), Request(name="a"), Request(name="b", count=3), constraints=constraints)


def test_all_needs_every_pool_whole_and_at_most_32_devices():
    everything = [DeviceClaim([Request(allocation_mode="All")])]
    half = a_slice("n", {"name": "x"}, pool={"name": "p", "generation": 1, "resourceSliceCount": 2})
    with pytest.raises(Unschedulable, match=r"asks for all, but the pool .*/p has 1 of its 2 slices"):
        allocate_claims(everything, on_numa(0), [], unusable_pools([half]))
    assert len(allocate_claims(everything, on_numa(*range(32)), [])[0]) == 32
    with pytest.raises(Unschedulable, match="needs 33 devices, and a claim can have at most 32"):
        allocate_claims(everything, on_numa(*range(33)), [])


def test_a_pool_with_a_name_twice_is_left_out():
    slices = [a_slice("n", {"name": "x"}, {"name": "x"})]
    assert (published_devices(slices), unusable_pools(slices)[0].endswith("has the device x twice")) == ([], True)


def test_devices_that_are_alike_are_not_tried_in_every_combination():
    with pytest.raises(Unschedulable, match=r"request 'b' needs 16, and finds 31 free, but .* beside request 'a'"):
        picked(on_numa(*[0] * 31), Request(name="a", count=16), Request(name="b", count=16))


def test_devices_with_another_value_or_with_less_left_are_not_alike():
    pair = Request(name="a"), Request(name="b")
    assert picked(on_numa(0, 1, 1), *pair, constraints=[Constraint(match_attribute=NUMA)]) == ["d1", "d2"]
    shared = {"allowMultipleAllocations": True, "capacity": {"n": {"value": "4"}}}
    devices = published_devices([a_slice("n", {"name": "x"} | shared, {"name": "y"} | shared)])
    taken = allocate([Request(device="y", capacity={"n": 1})], devices, [])
    requests = [Request(name=f"r{index}", capacity={"n": size}) for index, size in enumerate([3, 2, 2])]
    assert [each["device"] for each in allocate(requests, devices, taken)] == ["y", "x", "x"]


def hopeless():
    """No two devices are alike, and 12 pigeons want 11 holes."""
    requests = [Request(name=f"r{number}") for number in range(12)]
    return [DeviceClaim(requests, [Constraint(distinct_attribute=NUMA)], name="c")], on_numa(*range(11), 0), []


def test_a_search_stops_at_its_limit_and_says_so(monkeypatch):
    monkeypatch.setattr(allocator, "MOST_STEPS", 5000)
    with pytest.raises(Undecided, match=r"claim c: the search stopped at its limit of 5,000 steps, .* request 'r11'"):
        allocate_claims(*hopeless())


async def test_other_tasks_run_during_a_long_search_and_can_end_it():
    search = asyncio.create_task(allocate_claims_in_turns(*hopeless()))
    for _ in range(5):
        await asyncio.sleep(0)
    assert search.cancel()
    with pytest.raises(asyncio.CancelledError):
        await search


def test_a_slice_whose_devices_are_null_as_a_real_server_writes_none_is_empty():
    pool = {"name": "node", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "a.example.com", "pool": pool, "devices": None}
    assert published_devices([{"metadata": {"name": "empty"}, "spec": spec}]) == []
