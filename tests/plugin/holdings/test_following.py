"""A container that restarts gets the node that its device has now."""

from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from kubeplug import Api, DeviceNode, Edits
from kubeplug.node import PodError
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, card


def stick(serial, tty):
    return card(serial, edits=Edits(nodes=[DeviceNode(tty, "/dev/zigbee")]), hardware=[serial], hotplug=True)


def paths(pod):
    return [(node.host_path, node.container_path) for node in pod.edits.nodes]


@pytest.mark.parametrize("api", Api)
@pytest.mark.parametrize("while_stopped", [False, True])
async def test_two_sticks_swap_their_nodes(node, served, api, while_stopped):
    swapped = stick("A", "/dev/tty1"), stick("B", "/dev/tty0")
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(
            served((driver := Scripted(stick("A", "/dev/tty0"), stick("B", "/dev/tty1")), api))
        )
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        assert paths(pod) == [("/dev/tty0", "/dev/zigbee")]
        if while_stopped:
            await stack.aclose()
            await stack.enter_async_context(served((Scripted(*swapped), api)))
        else:
            driver.set(*swapped)
        await pass_time(2)
        assert paths(await node.restart_container(pod)) == [("/dev/tty1", "/dev/zigbee")]
        assert paths(await node.admit({RESOURCE: 1})) == [("/dev/tty0", "/dev/zigbee")]


@pytest.mark.parametrize("api", Api)
async def test_a_container_does_not_get_another_stick_that_has_taken_its_node(node, served, api):
    async with served((driver := Scripted(stick("A", "/dev/tty0")), api)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        driver.set(stick("B", "/dev/tty0"))
        await pass_time(2)
        with pytest.raises(PodError, match="CreateContainerError"):
            await node.restart_container(pod)
        await node.admit({RESOURCE: 1})
        driver.set(stick("A", "/dev/tty2"), stick("B", "/dev/tty0"))
        await pass_time(70)
        assert paths(node.pod(pod)) == [("/dev/tty2", "/dev/zigbee")]


@pytest.mark.parametrize("api", Api)
async def test_a_container_does_not_follow_its_stick_to_the_path_of_a_pod_that_cannot_follow(node, served, api):
    async with served((Scripted(replace(stick("A", "/dev/tty0"), hotplug=False)), Api.DEVICE_PLUGIN)):
        await pass_time(2)
        fixed = await node.admit({RESOURCE: 1})
    async with served((driver := Scripted(stick("A", "/dev/tty0"), stick("B", "/dev/tty1")), api)):
        await pass_time(2)
        following = await node.admit({RESOURCE: 1})
        driver.set(stick("A", "/dev/tty1"), stick("B", "/dev/tty0"))
        await pass_time(2)
        assert paths(await node.restart_container(fixed)) == [("/dev/tty0", "/dev/zigbee")]
        with pytest.raises(PodError, match="CreateContainerError"):
            await node.restart_container(following)
        await node.delete(fixed)
        await pass_time(70)
        assert paths(node.pod(following)) == [("/dev/tty0", "/dev/zigbee")]


@pytest.mark.parametrize("api", Api)
async def test_a_grant_that_was_recorded_without_its_hardware_keeps_it_over_a_later_swap(node, served, api):
    async with served((Scripted(replace(stick("A", "/dev/tty0"), id="an-id-as-long-as-a-uuid", hotplug=False)), api)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
    for file in node.root.glob("device-plugins/.kubeplug/holdings/*"):
        file.unlink()
    for file in node.root.glob("plugins/*/claims/*.json"):
        file.write_text(file.read_text().replace(',"hardware":["A"]', ""))
        assert '"A"' not in file.read_text()
    async with served((Scripted(stick("A", "/dev/tty0"), stick("B", "/dev/tty1")), api)):
        await pass_time(2)
    async with served((Scripted(stick("A", "/dev/tty1"), stick("B", "/dev/tty2")), api)):
        await pass_time(2)
        assert (await node.admit({RESOURCE: 1})).device_ids[0][0].upper() == "B"
        assert node.allocatable[RESOURCE] == 1


async def test_a_claim_follows_a_link_and_a_node_that_is_renumbered_in_the_container_too(node, served, tmp_path):
    def devices(number):
        nodes = [DeviceNode(tmp_path / "by-id", "/dev/serial"), DeviceNode(f"/dev/bus/usb/001/00{number}")]
        (tmp_path / f"tty{number}").touch()
        (tmp_path / "by-id").unlink(missing_ok=True)
        (tmp_path / "by-id").symlink_to(f"tty{number}")
        return card("a", edits=Edits(nodes=nodes), hardware=["stick"])

    async with served((driver := Scripted(devices(2)), Api.DRA)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        driver.set(devices(3))
        await pass_time(1)
        expected = [(f"{tmp_path}/tty3", "/dev/serial"), ("/dev/bus/usb/001/003",) * 2]
        assert paths(await node.restart_container(pod)) == expected


async def test_links_go_with_their_last_pod(node, served):
    async with served((driver := Scripted(stick("A", "/dev/tty0")), Api.DEVICE_PLUGIN)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        assert list(node.root.glob("device-plugins/.kubeplug/links/*"))
        await pass_time(2)
        driver.set()
        await node.delete(pod)
        await pass_time(15)
    assert not list(node.root.glob("device-plugins/.kubeplug/*/*"))


@pytest.mark.parametrize("api", Api)
async def test_a_container_does_not_get_a_stick_that_we_do_not_offer_at_its_old_node(node, served, api, tmp_path):
    (tty := tmp_path / "tty0").touch()
    async with served((driver := Scripted(stick("A", tty)), api)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        await pass_time(2)
        tty.unlink()
        driver.set()
        await pass_time(2)
        tty.touch()
        await pass_time(15)
        with pytest.raises(PodError, match="CreateContainerError"):
            await node.restart_container(pod)


@pytest.mark.parametrize("api", Api)
async def test_a_container_keeps_a_stick_that_only_the_config_has_dropped(node, served, api, tmp_path):
    (tty := tmp_path / "tty0").touch()
    async with served((driver := Scripted(stick("A", tty)), api)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        await pass_time(2)
        driver.set()
        await pass_time(15)
        assert paths(await node.restart_container(pod)) == [(str(tty), "/dev/zigbee")]


@pytest.mark.parametrize("returns_first", [False, True])
async def test_a_replug_under_an_earlier_pod_does_not_make_the_next_one_stale(node, served, tmp_path, returns_first):
    (tty := tmp_path / "tty0").touch()
    port, spare = card("a", edits=Edits(nodes=[DeviceNode(tty)])), card("spare", resource="example.com/spare")
    async with served((driver := Scripted(spare), Api.DEVICE_PLUGIN)) as serving:

        async def hold_and_drop():
            driver.set(port, spare)
            await pass_time(2)
            pod = await node.admit({RESOURCE: 1})
            await pass_time(2)
            driver.set(spare)
            await pass_time(2)
            return pod

        def stale():
            return [serving.account.is_stale(holding) for holding in serving.account.holdings()]

        first = await hold_and_drop()
        assert stale() == [False]
        tty.unlink()
        assert stale() == [True]
        tty.touch()
        if returns_first:  # Then nothing polls, and the pod's end goes unseen.
            driver.set(port, spare)
            await pass_time(30)
        await node.delete(first)
        await pass_time(15)
        await hold_and_drop()
        assert stale() == [False]


@pytest.mark.parametrize("api", Api)
async def test_nothing_is_kept_of_devices_that_came_and_went(node, served, api):
    async with served((driver := Scripted(), api)) as serving:
        for serial in "ABC":
            driver.set(stick(serial, "/dev/tty0"))
            await pass_time(2)
            await node.delete(await node.admit({RESOURCE: 1}))
            await pass_time(15)
        driver.set()
        await pass_time(15)
        assert not serving.account.following._inodes


@pytest.mark.parametrize("api", Api)
async def test_a_config_that_swaps_two_held_ports_moves_no_pod_onto_the_others(node, served, api):
    def ports(*numbers):
        edits = (Edits(nodes=[DeviceNode(f"/dev/port{number}")]) for number in numbers)
        return [card(id, edits=each, hotplug=True) for id, each in zip("ab", edits, strict=True)]

    async with served((driver := Scripted(*ports(0, 1)), api)):
        await pass_time(2)
        pods = [await node.admit({RESOURCE: 1}) for _ in range(2)]
        driver.set(*ports(1, 0))
        await pass_time(15)
        assert [paths(await node.restart_container(pod)) for pod in pods] == list(map(paths, pods))


@pytest.mark.parametrize("change", ["a lost journal", "another API", "more replicas"])
async def test_a_pod_goes_on_following_its_stick_after(node, served, change):
    async with served((Scripted(stick("A", "/dev/tty0")), Api.DEVICE_PLUGIN)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        await pass_time(2)
    if change == "a lost journal":
        next(node.root.glob("device-plugins/.kubeplug/holdings/*")).write_bytes(b"")

    def sticks(**ttys):
        return [replace(stick(serial, tty), replicas=1 + (change == "more replicas")) for serial, tty in ttys.items()]

    async with served(
        (driver := Scripted(*sticks(A="/dev/tty0")), Api.DRA if change == "another API" else Api.DEVICE_PLUGIN)
    ):
        await pass_time(5)
        driver.set(*sticks(A="/dev/tty1", B="/dev/tty0"))
        await pass_time(2)
        assert paths(await node.restart_container(pod)) == [("/dev/tty1", "/dev/zigbee")]


async def test_a_claim_waits_for_an_optional_node_that_it_was_granted(node, served, tmp_path):
    (tty := tmp_path / "tty0").touch()
    (modem := tmp_path / "modem").touch()
    alone = replace(stick("A", tty), id="alone")
    both = replace(alone, id="both", edits=Edits(nodes=[*alone.edits.nodes, DeviceNode(modem)]))
    async with served((driver := Scripted(both), Api.DRA)):
        await pass_time(2)
        before = paths(pod := await node.admit({RESOURCE: 1}))
        modem.unlink()
        driver.set(alone)
        await pass_time(2)
        with pytest.raises(PodError, match="CreateContainerError"):
            await node.restart_container(pod)
        modem.touch()
        driver.set(both)
        await pass_time(70)
        assert (node.pod(pod).phase, paths(node.pod(pod))) == ("Running", before)
