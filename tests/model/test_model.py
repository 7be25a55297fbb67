import copy
import dataclasses
import json
from pathlib import Path

import pytest

from kubeplug import Device, DeviceNode, Edits, Grant, Health, KubeplugError, Mount, resource_name_problem
from kubeplug.model.text import printable
from kubeplug.model.validation import device_problem
from tests.support.drivers import card


@pytest.mark.parametrize(
    "name", ["example.com/gpu", "firecracker/kvm", "nvidia.com/mig-1g.10gb", "a.b/A_b", f"{'a' * 244}/{'b' * 63}"]
)
def test_legal_resource_names(name):
    assert resource_name_problem(name) is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gpu", "no domain"),
        ("Example.com/gpu", "not a DNS name"),
        ("example.com/", "after the slash"),
        ("example.com/a/b", "after the slash"),
        ("example.com/gpu\n", "after the slash"),
        (f"example.com/{'b' * 64}", "1 to 63"),
        (f"{'a' * 245}/gpu", "at most 244"),
        ("kubernetes.io/gpu", "reserves"),
        ("notkubernetes.io/gpu", "reserves"),
        ("requests.example.com/gpu", "reserves"),
    ],
)
def test_illegal_resource_names(name, cause):
    assert cause in resource_name_problem(name)


def test_a_device_is_a_value_that_its_maker_cannot_change():
    env, nodes = {"A": "1"}, [DeviceNode(Path("/dev/a"))]
    device = card("a", edits=Edits(nodes=nodes, env=env), health="Unhealthy", counters={"set": {"x": 1}})
    twin = copy.deepcopy(device)
    env.clear()
    nodes.clear()
    assert {device, twin} == {twin}
    assert (device.edits.env, device.health) == ({"A": "1"}, Health.UNHEALTHY)
    assert device.edits.nodes == (DeviceNode("/dev/a", "/dev/a", "rw"),)
    with pytest.raises(dataclasses.FrozenInstanceError):
        device.id = "b"
    with pytest.raises(TypeError, match="read-only"):
        device.counters["set"]["x"] = 2
    with pytest.raises(TypeError, match="positional"):
        Device("a", "example.com/card")


def test_a_lone_value_is_a_list_of_one():
    device = card("a", numa_nodes=1, edits=Edits(nodes=DeviceNode("/dev/a"), cdi_devices="a.com/b=c"))
    assert (device.numa_nodes, device.edits.cdi_devices, device_problem(device)) == ((1,), ("a.com/b=c",), None)


@pytest.mark.parametrize(("replicas", "ids"), [(1, ("a",)), (2, ("a::0", "a::1")), (["x"], ("x",))])
def test_replica_ids(replicas, ids):
    assert card("a", replicas=replicas).replica_ids == ids


def test_merging_adds_up_the_permissions_of_a_shared_node():
    narrow = Edits(nodes=[DeviceNode("/dev/a", permissions="r", gid=5)], mounts=[Mount("/x")], groups=[1])
    wide = Edits(nodes=[DeviceNode("/dev/a", permissions="wm")], mounts=[Mount("/x")], groups=[2, 1])
    assert Edits.merge([narrow, wide]) == Edits(
        nodes=[DeviceNode("/dev/a", permissions="rwm", gid=5)], mounts=[Mount("/x")], groups=[1, 2]
    )


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (Edits(mounts=[Mount("/x", read_only=True)]), Edits(mounts=[Mount("/x")]), "both read-only and writable"),
        (Edits(nodes=[DeviceNode("/dev/a", uid=0)]), Edits(nodes=[DeviceNode("/dev/a", uid=1)]), "the uid of /dev/a"),
        (
            Edits(nodes=[DeviceNode("/a", file_mode=0o600)]),
            Edits(nodes=[DeviceNode("/a", file_mode=0o666)]),
            "file_mode",
        ),
    ],
)
def test_merging_lets_no_device_undo_anothers_restriction(first, second, text):
    for parts in (first, second), (second, first):
        with pytest.raises(KubeplugError, match=text):
            Edits.merge(parts)


def test_merging_joins_lists_without_repeating_an_item():
    both, one = Edits(env={"CARDS": "a,b"}), Edits(env={"CARDS": "b"})
    assert Edits.merge([both, one, Edits(env={"CARDS": "c"})]).env == {"CARDS": "a,b,c"}
    assert Edits.merge([Edits(env={"SIZES": "1,1"})] * 2).env == {"SIZES": "1,1"}


def test_merging_refuses_to_hide_one_path_behind_another():
    with pytest.raises(KubeplugError, match="/dev/a and /dev/b would both be /dev/x"):
        Edits.merge(Edits(nodes=[DeviceNode(path, "/dev/x")]) for path in ("/dev/a", "/dev/b"))


@pytest.mark.parametrize(("name", "values"), [("LD_LIBRARY_PATH", ["/a", "/b"]), ("INFO", ['{"id":1}', '{"id":2}'])])
def test_merging_refuses_to_join_what_is_no_list(name, values):
    with pytest.raises(KubeplugError, match=f"disagree on {name}"):
        Edits.merge(Edits(env={name: value}) for value in values)


def test_the_right_side_of_a_bar_wins():
    base = Edits(mounts=[Mount("/x"), Mount("/y")], env={"MODE": "slow", "A": "1"}, groups=[1])
    more = Edits(mounts=[Mount("/x", read_only=True)], env={"MODE": "fast"}, groups=[1, 2])
    assert base | more == Edits(mounts=[more.mounts[0], Mount("/y")], env={"MODE": "fast", "A": "1"}, groups=[1, 2])


def test_sysfs_word_for_no_numa_node_means_none():
    assert card("a", numa_nodes=[-1]).numa_nodes == ()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": ""}, "id must be"),
        ({"id": "a\nb"}, "id must be"),
        ({"resource": None}, "resource must be"),
        ({"health": True}, "health must be"),
        ({"message": OSError()}, "message must be"),
        ({"numa_nodes": ["0"]}, "leave it out if unknown"),
        ({"replicas": 0}, "at least 1"),
        ({"replicas": "4"}, "must be a count"),
        ({"replicas": 2.0}, "must be a count"),
        ({"replicas": ["x", "x"]}, "repeated"),
        ({"attributes": {"clock": 1.5}}, "attributes must"),
        ({"capacity": ["80Gi"]}, "capacity must"),
        ({"counters": {"set": 1}}, "counters must"),
        ({"taints": ["hot"]}, "Taint objects"),
        ({"health_timeout": 0}, "health_timeout"),
        ({"edits": None}, "expected Edits"),
        ({"edits": Edits(nodes=["/dev/a"])}, "DeviceNode(path)"),
        ({"edits": Edits(nodes=[DeviceNode("dev/a")])}, "absolute path"),
        ({"edits": Edits(nodes=[DeviceNode("/dev/\udcff")])}, "UTF-8"),
        ({"edits": Edits(nodes=[DeviceNode("/dev/a", permissions="x")])}, "letters of 'rwm'"),
        ({"edits": Edits(nodes=[DeviceNode("/a", "/x"), DeviceNode("/b", "/x")])}, "would both be"),
        ({"edits": Edits(env={"A=B": ""})}, "cannot contain '='"),
        ({"edits": Edits(env={"A": "\0"})}, "env must"),
        ({"edits": Edits(cdi_devices=["gpu0"])}, "vendor.com/class=name"),
        ({"edits": Edits(groups=["video"])}, "numeric"),
    ],
)
def test_a_bad_device_can_be_made_and_is_then_named(fields, cause):
    assert cause in device_problem(Device(**{"id": "a", "resource": "example.com/card"} | fields))


def test_control_characters_are_spelled_out():
    assert printable("é\x1b[2J\nok\u202e") == "é\\x1b[2J\\nok\\u202e"


def test_a_grants_directory_is_made_only_when_it_is_asked_for(tmp_path):
    made = []
    grant = Grant(devices=[], directory=lambda: made.append(1) or tmp_path)
    assert grant == Grant(devices=[])
    assert "directory" not in repr(grant) + json.dumps(dataclasses.asdict(grant))
    assert not made
    assert dataclasses.replace(grant, request="a").directory == grant.directory == tmp_path
    assert dataclasses.replace(Grant(devices=[]), request="a").directory is None


def test_json_objects_become_one_unless_they_disagree():
    def merged(*values):
        return Edits.merge(Edits(env={"INFO": value}) for value in values).env["INFO"]

    assert merged('{"b": {"y": 1, "x": "2,3"}}', '{"a":[1],"b":{"x":"2,3","y":1}}') == '{"a":[1],"b":{"x":"2,3","y":1}}'
    for other in '{"a":2}', '{"a":true}', "[1]", "a", '{"b":', '{"b":1e999}', '{"b":' * 100_000:
        with pytest.raises(KubeplugError, match="disagree on INFO"):
            merged('{"a":1}', other)
