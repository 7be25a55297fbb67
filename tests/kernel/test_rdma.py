"""The rdma driver on soft-RoCE. Each step has two lists: of a kubeplug on the host, and of one as in a pod."""

HEALTHY, UNHEALTHY = ({"0": health, "1": health} for health in ("Healthy", "Unhealthy"))


def test_a_ping_needs_the_granted_nodes_and_no_others(seen):
    ping = seen["ping"]
    assert ping["nodes"] == {f"/dev/infiniband/{name}": "rwm" for name in ("uverbs0", "umad0", "rdma_cm")}
    assert "ping data: rdma-ping-0" in ping["granted"]
    assert "ping data" not in ping["without uverbs"] + ping["without rdma_cm"]


def test_a_device_comes_and_goes_with_no_scan_due(seen):
    assert seen["added"]["lists"] == [HEALTHY, HEALTHY]
    assert seen["own nodes"]["nodes"] == [f"/dev/infiniband/{name}" for name in ("uverbs1", "umad1", "rdma_cm")]
    assert seen["deleted"]["lists"] == [{}, {}]


def test_health_follows_the_cable_of_that_device_alone(seen):
    assert seen["pulled"] == {
        "lists": [UNHEALTHY, UNHEALTHY],
        "messages": {"second": "port 1 of rxe1 is DOWN: pf1 has no carrier"},
    }
    assert seen["beside it"]["lists"] == [HEALTHY, HEALTHY]
    assert seen["plugged"] == {"lists": [HEALTHY, HEALTHY], "messages": {"second": ""}}


def test_an_interface_that_is_set_down_is_told_from_a_pulled_cable(seen):
    assert "pf1 is set down" in seen["set down"]["messages"]["second"]


def test_a_renamed_interface_changes_its_resource(seen):
    assert seen["renamed"]["lists"] == [HEALTHY, HEALTHY]


def test_the_exclusive_namespace_mode_is_explained_until_it_ends(seen):
    assert seen["exclusive"]["health"] == UNHEALTHY
    assert "rdma system set netns shared" in seen["exclusive"]["messages"]["first"]
    assert seen["shared"] == {"health": HEALTHY, "messages": {"first": ""}}


def test_the_scenario_ran_to_its_end(seen):
    assert seen.get("failure") is None
