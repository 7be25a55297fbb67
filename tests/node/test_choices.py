import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeplug.node.kubelet.devicemanager.allocator import plan_pick
from kubeplug.node.kubelet.devicemanager.topology import Hint, TopologyPolicy, choose_nodes, hints_for
from kubeplug.node.pods import Rejection

MACHINE = frozenset({0, 1})
PLACES = {"a0": [0], "b0": [0], "a1": [1], "b1": [1]}


def hint(*nodes, preferred=True):
    return Hint(frozenset(nodes), preferred)


@pytest.mark.parametrize(
    ("free", "reusable", "count", "expected"),
    [
        (PLACES, [], 2, [hint(0), hint(1), hint(0, 1, preferred=False)]),
        (PLACES, [], 3, [hint(0, 1)]),
        (["a0", "a1"], [], 2, [hint(0, 1, preferred=False)]),
        (["a0", "b0", "b1"], ["a1"], 2, [hint(1), hint(0, 1, preferred=False)]),
        (["a0"], [], 2, []),
    ],
)
def test_hints(free, reusable, count, expected):
    assert set(hints_for(MACHINE, PLACES, free, reusable, count)) == set(expected)


WIDE = hint(0, 1, preferred=False)


@pytest.mark.parametrize(
    ("hints", "best_effort", "restricted", "single"),
    [
        ([[hint(1), hint(0), WIDE]], {0}, {0}, {0}),
        ([[hint(0), hint(1), WIDE], [hint(1), WIDE]], {1}, {1}, {1}),
        ([[hint(0, 1)]], {0, 1}, {0, 1}, None),
        ([[hint(0), WIDE], [hint(1), WIDE]], {0}, None, None),
        ([[hint(0), WIDE], [WIDE]], {0, 1}, None, None),
        ([[]], {0, 1}, None, None),
    ],
)
def test_policies(hints, best_effort, restricted, single):
    for policy, expected in zip(list(TopologyPolicy)[1:], (best_effort, restricted, single), strict=True):
        if expected:
            assert choose_nodes(policy, MACHINE, hints) == expected
        else:
            with pytest.raises(Rejection):
                choose_nodes(policy, MACHINE, hints)


@pytest.mark.parametrize(
    ("size", "reusable", "picked", "candidates"),
    [
        (1, ["old"], ["old"], []),
        (1, [], ["a0"], ["a0", "b0"]),
        (3, ["old"], ["old", "a0", "b0"], []),
        (3, [], ["a0", "b0", "a1"], ["a1", "plain"]),
    ],
)
def test_the_order_is_reusable_aligned_unaligned_and_then_the_rest(size, reusable, picked, candidates):
    pick = plan_pick(size, reusable, ["plain", "a1", "a0", "b0"], PLACES, {0})
    assert (pick.complete(), list(pick.candidates)) == (picked, candidates)


@given(
    st.integers(1, 5), st.lists(st.sampled_from([*PLACES, "old", "invented"])), st.none() | st.sets(st.integers(0, 2))
)
def test_no_preference_can_spoil_a_pick(size, preferred, hinted):
    picked = plan_pick(size, ["old"], list(PLACES), PLACES, hinted).complete(preferred)
    assert len(set(picked)) == len(picked) == size
    assert {"old"} <= set(picked) <= {"old", *PLACES}
