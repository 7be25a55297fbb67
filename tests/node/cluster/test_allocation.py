from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeplug.model.quantity import canonical_quantity, format_quantity, parse_quantity
from kubeplug.scheduling.allocator import allocate
from kubeplug.scheduling.claims import Request, Unschedulable
from kubeplug.scheduling.devices import published_devices
from tests.cluster_api.contract import a_slice


def pool(*devices, **spec):
    return published_devices([a_slice("n", *devices, **spec)])


def picked(devices, *requests, taken=()):
    return [result["device"] for result in allocate(requests, devices, taken)]


def test_an_early_request_leaves_what_a_later_one_needs():
    devices = pool({"name": "a", "attributes": {"fast": {"bool": True}}}, {"name": "b"})
    assert picked(devices, Request(name="any"), Request(name="fast", attributes={"fast": True})) == ["b", "a"]


def test_taints_keep_out_requests_that_do_not_tolerate_them():
    devices = pool(*({"name": e.lower(), "taints": [{"key": "k", "effect": e}]} for e in ("NoSchedule", "None")))
    assert (picked(devices, Request()), picked(devices, Request(tolerations=["k"]))) == (["none"], ["noschedule"])


def test_counters_keep_overlapping_devices_apart():
    def part(name, units):
        return {"name": name, "consumesCounters": [{"counterSet": "s", "counters": {"u": {"value": units}}}]}

    devices = pool(
        part("full", "2"),
        part("l", "1"),
        part("r", "1"),
        sharedCounters=[{"name": "s", "counters": {"u": {"value": "2"}}}],
    )
    assert picked(devices, Request(count=2)) == ["l", "r"]
    taken = allocate([Request(device="l")], devices, [])
    with pytest.raises(Unschedulable, match="overlapping"):
        picked(devices, Request(device="full"), taken=taken)
    assert picked(devices, Request(device="l", admin_access=True), taken=taken) == ["l"]
    with pytest.raises(Unschedulable, match="overlapping"):
        picked(devices, Request(device="full", admin_access=True), taken=taken)


@pytest.mark.parametrize(
    ("policy", "asked", "consumed"),
    [
        ({}, {}, "8Gi"),
        ({"default": "1Gi"}, {}, "1Gi"),
        ({"validValues": ["1Gi", "4Gi"]}, {"memory": "2Gi"}, "4Gi"),
        ({"validValues": ["1Gi", "4Gi"]}, {"memory": "5Gi"}, None),
        ({"validRange": {"min": "1Gi", "step": "2Gi"}}, {"memory": "2Gi"}, "3Gi"),
        ({"validRange": {"min": "1Gi", "max": "2Gi"}}, {"memory": "3Gi"}, None),
        ({}, {"other": 1}, None),
    ],
)
def test_shares_round_up_and_end_with_the_capacity(policy, asked, consumed):
    capacity = {"memory": {"value": "8Gi", "requestPolicy": policy}}
    devices, taken = pool({"name": "a", "allowMultipleAllocations": True, "capacity": capacity}), []
    for _ in range(8 // int(consumed[0]) if consumed else 0):
        taken += allocate([Request(capacity=asked)], devices, taken)
        assert taken[-1]["consumedCapacity"] == {"memory": consumed}
    with pytest.raises(Unschedulable):
        allocate([Request(capacity=asked)], devices, taken)


def shareable(name, value, **policy):
    capacity = {"share": {"value": value, "requestPolicy": policy}}
    return {"name": name, "allowMultipleAllocations": True, "capacity": capacity}


@pytest.mark.parametrize(
    ("valid_range", "asked", "consumed"),
    [
        ({"min": "100m", "step": "100m"}, "200m", "1"),
        ({"min": "100m", "step": "100m"}, "50m", "100m"),
        ({"min": "500m", "step": "2"}, "1500m", "3"),
        ({"min": "1", "step": "1"}, "1001m", "2"),
        ({"min": "100m"}, "250m", "250m"),
    ],
)
def test_steps_are_counted_in_whole_numbers_as_by_kubernetes(valid_range, asked, consumed):
    (result,) = allocate([Request(capacity={"share": asked})], pool(shareable("a", "4", validRange=valid_range)), [])
    assert result["consumedCapacity"] == {"share": consumed}


@pytest.mark.parametrize("amount", ["-1", "1e100", "100E"])
def test_an_amount_that_only_a_real_server_takes_costs_only_its_device(amount):
    devices = pool(shareable("odd", amount), shareable("sound", "1"))
    assert picked(devices, Request()) == ["sound"]
    with pytest.raises(Unschedulable, match="1 with an amount that this node cannot count"):
        picked(devices, Request(count=2))


def test_an_incomplete_generation_hides_the_pool():
    newer = a_slice("n", {"name": "b"}, name="b", pool={"name": "n", "generation": 2, "resourceSliceCount": 2})
    assert published_devices([a_slice("n", {"name": "a"}), newer]) == []


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("1024Mi", "1Gi"), ("1.5Gi", "1536Mi"), (1000, "1k"), ("0.5", "500m"), ("1E", "1E"), ("1E3", "1k"), ("0Ki", "0")],
)
def test_quantities(text, canonical):
    assert canonical_quantity(text) == canonical


@given(st.integers(0, 10**27), st.booleans())
def test_a_formatted_quantity_reads_back(billionths, binary):
    value = Fraction(billionths, 10**9)
    assert parse_quantity(format_quantity(value, binary=binary)) == value
