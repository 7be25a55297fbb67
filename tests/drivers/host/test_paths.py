import hashlib
import os

import pytest

from kubeplug import DeviceNode, Grant, Mount
from kubeplug.drivers.host.options import MAX_COUNT
from kubeplug.plugin.deviceplugin.listing import listed_bytes
from kubeplug.wire.rpc import MAX_MESSAGE_BYTES
from tests.drivers.host.machine import Scan, placed, resource


def sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


def test_ids_and_defaults_are_those_of_generic_device_plugin(machine):
    machine.touch("/dev/fuse")
    device = machine.scan("{count: 3, paths: [{path: /dev/fuse}]}").only
    assert device.replica_ids == ("a68db766f638034740111848aafee2d2dcd6b642", sha1("1/dev/fuse"), sha1("2/dev/fuse"))
    assert device.edits.nodes == (DeviceNode("/dev/fuse", "/dev/fuse", "mrw"),)
    assert device.resource == "test.io/x"


@pytest.mark.parametrize("typed", ["/dev/snd/", "//dev//snd", "/dev/./snd", "/dev/none/../snd", "' /dev/snd '"])
def test_a_path_is_cleaned_before_it_is_hashed(machine, typed):
    machine.touch("/dev/snd/timer")
    assert machine.scan(f"{{paths: [{typed}]}}").host_paths == {sha1("0/dev/snd"): ["/dev/snd"]}


def test_zero_and_empty_values_mean_the_default(machine):
    machine.touch("/dev/a")
    blank = machine.scan("{count: 0, paths: [{path: /dev/a, limit: 0, type: '', permissions: '', mountPath: ''}]}")
    assert blank.only == machine.scan("{paths: /dev/a}").only


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/dev/t*", ["t*", "t1", "t10", "t2", "tA"]),
        ("/dev/t?", ["t*", "t1", "t2", "tA"]),
        ("/dev/t[1-2]", ["t1", "t2"]),
        ("/dev/t[^1*]", ["t2", "tA"]),
        ("/dev/t[1!]", ["t1"]),
        ("/dev/t\\*", ["t*"]),
        ("/dev/*t", [".t"]),
        ("/d*/t2", ["t2"]),
        ("/dev/" + "*t" * 40, []),
    ],
)
def test_globs_match_and_sort_as_in_go(machine, pattern, expected):
    machine.touch(*(f"/dev/{name}" for name in ("t2", "t10", "t1", "tA", "t*", ".t")))
    found = machine.scan(f"{{paths: ['{pattern}']}}").host_paths
    assert list(found.values()) == [[f"/dev/{name}"] for name in expected]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(1, ["a0 c"]), (2, ["a0 c", "a1 c"]), (10**15, ["a0 c", "a1 c", "a2 c"])],
)
def test_limit_lets_a_path_pair_with_several_matches(machine, limit, expected):
    machine.touch("/a0", "/a1", "/a2", "/c")
    scan = machine.scan(f"{{paths: [/a*, {{path: /c, limit: {limit}}}]}}")
    pairs = [[f"/{name}" for name in pair.split()] for pair in expected]
    assert scan.host_paths == {sha1("0" + "".join(pair)): pair for pair in pairs}
    assert ("raise its limit" in scan.notes) == (limit < 3)


def test_a_missing_path_empties_its_own_group_unless_it_is_optional(machine):
    machine.touch("/dev/a", "/dev/b", "/dev/c")
    scan = machine.scan(
        "{paths: [/dev/a, /dev/gone]}",
        "{paths: [/dev/b, {path: /dev/spare, optional: true}]}",
        "{paths: [{path: /dev/lone, optional: true}]}",
        "{count: 2}",
    )
    assert scan.host_paths == {sha1("0/dev/b"): ["/dev/b"]}
    assert "nothing matches /dev/gone" in scan.notes
    assert "nothing matches /dev/lone" in scan.notes
    assert "a group selects nothing" in scan.notes
    assert "spare" not in scan.notes


def test_mount_paths_and_mounts(machine):
    machine.touch("/dev/a", "/dev/b", "/data/file")
    edits = machine.scan(
        "{paths: [{path: /dev/a, mountPath: /dev/in/, permissions: r}, {path: /dev/b, mountPath: /dev/c},"
        " {path: /data, type: Mount, readOnly: true}]}"
    ).only.edits
    assert edits.nodes == (DeviceNode("/dev/a", "/dev/in/a", "r"), DeviceNode("/dev/b", "/dev/c", "mrw"))
    assert edits.mounts == (Mount("/data", "/data", read_only=True),)


def test_links_are_followed_inside_the_host_root_and_dangling_ones_are_skipped(machine):
    machine.touch("/dev/dri/card0", "/dev/dri/card1")
    machine.link("/dev/dri/by-path/pci-0000:00:02.0-card", "../card1")
    machine.link("/dev/dri/by-path/absolute", "/dev/dri/card0")
    machine.link("/dev/dri/by-path/only-outside", "/dev/null")
    machine.link("/dev/dri/by-path/loop", "loop")
    found = machine.scan("{paths: [/dev/dri/by-path/*]}").host_paths
    assert list(found.values()) == [["/dev/dri/by-path/absolute"], ["/dev/dri/by-path/pci-0000:00:02.0-card"]]


@pytest.mark.parametrize(
    ("pattern", "note"),
    [
        ("/dev/ttyUSB*", "nothing matches /dev/ttyUSB*: there is /dev/ttyACM0"),
        ("/dev/ttyacm0", "nothing matches /dev/ttyacm0: there is /dev/ttyACM0"),
        ("/dev/dri/card0", "nothing matches /dev/dri/card0: there is /dev/dri/card1"),
        ("/dev/dir/card1", "nothing matches /dev/dir/card1: there is no /dev/dir"),
        ("/dev/zigbee", "nothing matches /dev/zigbee: /dev/zigbee is a link to nothing"),
        ("/dev/kvm", "nothing matches /dev/kvm"),
    ],
)
def test_a_miss_names_what_is_near(machine, pattern, note):
    machine.touch("/dev/ttyACM0", "/dev/tty0", "/dev/ttyS0", "/dev/dri/card1")
    machine.link("/dev/zigbee", "ttyUSB7")
    assert machine.scan(f"{{paths: [{pattern}]}}").notes == f"test.io/x: {note}"


def test_repeated_resource_names_are_merged(machine):
    machine.touch("/dev/a", "/dev/b")
    scan = Scan(machine.driver(f"[{resource('{paths: /dev/a}')}, {resource('{paths: /dev/b}')}]"))
    assert list(scan.host_paths.values()) == [["/dev/a"], ["/dev/b"]]


def test_groups_with_the_same_paths_share_their_ids_and_the_last_wins(machine):
    machine.touch("/dev/a")
    assert machine.scan("{count: 3, paths: /dev/a}", "{count: 2, paths: /dev/a*}").only.replica_count == 3
    scan = machine.scan("{count: 3, paths: /dev/a}", "{count: 2, paths: {path: /dev/a, mountPath: /dev/z}}")
    inside = {id: device.edits.nodes[0].container_path for device in scan.devices for id in device.replica_ids}
    assert inside == {sha1("0/dev/a"): "/dev/z", sha1("1/dev/a"): "/dev/z", sha1("2/dev/a"): "/dev/a"}


def test_of_two_paths_at_one_mount_path_the_first_is_seen(machine):
    machine.touch("/dev/a", "/dev/b")
    scan = machine.scan("{paths: [{path: /dev/a, mountPath: /dev/z}, {path: /dev/b, mountPath: /dev/z}]}")
    assert scan.host_paths == {sha1("0/dev/a/dev/b"): ["/dev/a"]}
    assert "/dev/a hides /dev/b at /dev/z" in scan.notes


async def test_two_devices_at_one_mount_path_do_not_fail_the_pod(machine, caplog):
    machine.touch("/dev/a0", "/dev/a1", "/dev/shared")
    scan = machine.scan("{paths: [{path: /dev/a*, mountPath: /dev/z}, {path: /dev/shared, limit: 2}]}")
    edits = await scan.driver.prepare(Grant(devices=scan.devices[::-1]))
    assert placed(edits) == {"/dev/z": "/dev/a1", "/dev/shared": "/dev/shared"}
    assert len(edits.nodes) == 2
    assert "does not see /dev/a0" in caplog.text


def test_the_largest_count_just_fits_and_what_passes_it_is_left_out(machine):
    machine.touch("/dev/a0", "/dev/a1")
    scan = machine.scan(f"{{count: {MAX_COUNT}, paths: /dev/a*}}")
    each = listed_bytes(scan.only, 1)
    assert each * MAX_COUNT <= MAX_MESSAGE_BYTES < each * (MAX_COUNT + 1)
    assert "1 of 2 devices are left out" in scan.notes
    assert "at most 38,130" in scan.notes


def test_ownership_is_set_on_every_node(machine):
    machine.touch("/dev/a")
    edits = machine.scan("{paths: /dev/a, uid: 1000, gid: 020, mode: 0660, supplementalGroups: 20}").only.edits
    assert edits.nodes == (DeviceNode("/dev/a", permissions="mrw", uid=1000, gid=20, file_mode=0o660),)
    assert edits.groups == (20,)


def test_a_path_has_the_attributes_of_the_hardware_behind_it(machine, monkeypatch):
    machine.load("before")
    machine.link("/dev/by-name", "ttyUSB1")
    machine.link("/sys/dev/char/1:3", os.readlink(machine.path("/sys/dev/char/188:1")))
    real_stat = os.stat  # Making a real node needs root, so /dev/null answers for this one.
    monkeypatch.setattr(os, "stat", lambda path, **kw: real_stat("/dev/null" if "ttyUSB1" in str(path) else path, **kw))
    attributes = machine.scan("{paths: /dev/by-name}").only.attributes
    assert (attributes["path"], attributes["serial"], attributes["port"]) == ("/dev/by-name", "LAB-B", "1-2.1")


def test_one_resources_matches_leave_the_others_room_within_the_total_of_ids(machine, monkeypatch):
    monkeypatch.setattr("kubeplug.drivers.host.scanner.MOST_IDS", 100)
    machine.touch("/dev/fuse", *(f"/dev/tty{number}" for number in range(30)))
    ports, fuse = resource("{count: 10, paths: /dev/tty*}"), resource("{count: 25, paths: /dev/fuse}", name="fuse")
    scan = Scan(machine.driver(f"[{ports}, {fuse}]"))
    assert [device.replica_count for device in scan.devices] == [10] * 7 + [25]
    assert "test.io/x: 23 of 30 devices are left out, as all resources together may have" in scan.notes
