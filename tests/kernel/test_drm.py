"""The intel and amd drivers on a real kernel's DRM devices. `scenarios/drm.py` says what of them is made up."""

import pytest

FIRST, SECOND = "0000:00:08.0", "0000:00:09.0"
INTEL, AMD = "gpu.intel.com/i915", "amd.com/gpu"
either_driver = pytest.mark.parametrize(
    ("resource", "first", "second"), [(INTEL, "card1-0", "card0-0"), (AMD, FIRST, SECOND)], ids=["intel", "amd"]
)
"""With the cards' IDs once they are renumbered."""


def nodes(number, address):
    return {f"/dev/dri/card{number}": address, f"/dev/dri/renderD{128 + number}": address}


@pytest.mark.parametrize(("resource", "held", "other"), [(INTEL, "card0-0", "card1-0"), (AMD, FIRST, SECOND)])
def test_a_held_card_is_unhealthy_while_away_and_not_given_twice_under_a_new_number(seen, resource, held, other):
    """Intel's other ID now names the held card. AMD's names the card to which the pod's nodes now lead."""
    assert seen["both unbound"][resource]["list"] == {held: "Unhealthy"}
    assert seen["renumbered"][resource]["list"] == {held: "Healthy", other: "Unhealthy"}


@either_driver
def test_a_card_goes_and_returns_with_its_driver_and_with_its_function(seen, resource, first, second):
    for step in "pod ended", "bound", "rescanned":
        assert seen[step][resource]["grants"] == {first: nodes(1, FIRST), second: nodes(0, SECOND)}
    assert seen["unbound"][resource]["grants"] == {first: nodes(1, FIRST)}
    assert any(SECOND in note and "left out" in note for note in seen["unbound"][resource]["notes"])
    assert seen["removed"][resource]["grants"] == {second: nodes(0, SECOND)}


@either_driver
def test_a_wedged_card_is_unhealthy_until_it_is_bound_again(seen, resource, first, second):
    wedged = seen["wedged"][resource]
    assert wedged["list"] == {first: "Healthy", second: "Unhealthy"}
    assert wedged["messages"] == ["the kernel reports that it is wedged; it suggests rebind or bus-reset"]
    assert seen["bound"][resource]["messages"] == []


def test_the_scenario_ran_to_its_end(seen):
    assert seen.get("failure") is None
