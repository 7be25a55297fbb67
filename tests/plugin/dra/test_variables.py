"""Edits that meet in one container, from several requests or claims."""

import json
import shutil
from itertools import combinations, permutations

import pytest

from kubeplug import DeviceNode, Edits, Mount
from kubeplug.cluster.api import PODS
from tests.plugin.dra.cards import cards
from tests.plugin.dra.rig import Hooked
from tests.support.drivers import card
from tests.support.waiting import eventually


async def create_pod(rig, *containers, name="p"):
    """A container is a list of `claim` or `claim/request`."""
    claims = {use.partition("/")[0] for uses in containers for use in uses}
    spec = {
        "resourceClaims": [{"name": claim, "resourceClaimName": claim} for claim in claims],
        "containers": [
            {
                "name": f"c{number}",
                "resources": {"claims": [dict(zip(("name", "request"), use.split("/"), strict=False)) for use in uses]},
            }
            for number, uses in enumerate(containers)
        ],
    }
    await rig.cluster.create(PODS, {"metadata": {"name": name, "namespace": "default"}, "spec": spec})


def request(name):
    return {"device": name, "request": name}


def outcomes(rig, replies, *uses, variable="CARDS"):
    """What a container may see in the variable, in any order of its claims, as the kubelet and a runtime make it."""
    known = {f"{s['kind']}={d['name']}": (s, d["containerEdits"]) for s in rig.specs() for d in s["devices"]}
    seen = set()
    for order in permutations(use.partition("/")[::2] for use in uses):
        ids = [
            id
            for claim, wanted in order
            for device in replies[claim].devices
            if wanted in ("", *device.request_names)
            for id in device.cdi_device_ids
        ]
        for applied in ids, dict.fromkeys(ids):  # Some runtimes drop a repeated ID, and some do not.
            specs, env = [], {}
            for spec, edits in map(known.__getitem__, applied):
                first_use = {} if spec in specs else spec.get("containerEdits", {})
                specs.append(spec)
                env |= dict(setting.split("=") for setting in (*first_use.get("env", ()), *edits.get("env", ())))
            seen.add("".join(sorted(env.get(variable, "").split(","))))
    return seen


async def prepare(peer, *claims):
    replies = dict(zip((claim.name for claim in claims), await peer.prepare_all(*claims), strict=True))
    assert [reply.error for reply in replies.values()] == [""] * len(claims)
    return replies


@pytest.mark.parametrize("may_read_pods", [True, False])
async def test_a_container_sees_the_devices_of_all_its_requests(rig, may_read_pods, caplog):
    await create_pod(rig, ["x/a", "y"])
    rig.cluster.forbidden = set() if may_read_pods else {("get", PODS)}
    async with rig.run(Hooked(*cards("a", "b", "c"))) as peer:
        claims = await rig.claim("x", request("a"), request("b"), pod="p"), await rig.claim("y", "c", pod="p")
        replies = await prepare(peer, *claims)
    assert (outcomes(rig, replies, "x"), outcomes(rig, replies, "x/b")) == ({"ab"}, {"b"})
    assert outcomes(rig, replies, "x/a", "y") == ({"ac"} if may_read_pods else {"a", "c"})
    assert ("cannot get pods" in caplog.text) != may_read_pods


async def test_a_pod_that_uses_only_whole_claims_gets_no_extra_entry(rig):
    await create_pod(rig, ["x", "y"])
    async with rig.run(Hooked(*cards("a", "b", "c"))) as peer:
        claims = await rig.claim("x", "a", request("b"), pod="p"), await rig.claim("y", "c", pod="p")
        replies = await prepare(peer, *claims)
    assert [rig.edits(device)["env"] for device in replies["x"].devices] == [["CARDS=a,b"]] * 2
    assert outcomes(rig, replies, "x", "y") == {"abc"}


@pytest.mark.parametrize("owned", [(False, False, False), (True, False, True)], ids=str)
async def test_a_later_pod_never_sees_a_device_of_a_claim_that_it_lacks(rig, owned):
    await create_pod(rig, ["a", "b", "c"])
    async with rig.run(Hooked(*cards("a", "b", "c"))) as peer:
        claims = [await rig.claim(id, id, pod="p", owned=own) for id, own in zip("abc", owned, strict=True)]
        replies = await prepare(peer, *claims)
    assert outcomes(rig, replies, *"abc") == {"abc"}
    for uses in (uses for size in (1, 2) for uses in combinations("abc", size)):
        assert outcomes(rig, replies, *uses) <= set(uses)


async def test_a_variable_that_only_a_partner_sets_stays_with_that_partner(rig):
    await create_pod(rig, ["x/a", "x/b", "y"])
    devices = (
        *cards("a"),
        card("b", edits=Edits(env={"MORE": "b"})),
        card("c", edits=Edits(env={"CARDS": "c", "MORE": "c"})),
    )
    async with rig.run(Hooked(*devices)) as peer:
        claims = await rig.claim("x", request("a"), request("b"), pod="p"), await rig.claim("y", "c", pod="p")
        replies = await prepare(peer, *claims)
    assert outcomes(rig, replies, "x/a", "x/b", "y", variable="MORE") == {"bc"}
    assert [outcomes(rig, replies, use, variable="MORE") for use in ("x/a", "x/b", "x", "y")] == [
        {""},
        {"b"},
        {"b"},
        {"c"},
    ]


@pytest.mark.parametrize(("owned", "sidecar"), [(True, []), (True, ["own"]), (False, [])])
async def test_a_claim_lists_one_that_is_already_in_use_only_if_it_never_comes_alone(rig, owned, sidecar, caplog):
    await create_pod(rig, ["shared", "own"], sidecar)
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        replies = await prepare(peer, await rig.claim("shared", "a", pod="earlier"))
        replies |= await prepare(peer, await rig.claim("own", "b", pod="p", owned=owned))
    assert outcomes(rig, replies, "shared") == {"a"}
    assert outcomes(rig, replies, "own") == {"ab" if owned and not sidecar else "b"}
    assert ("cannot be joined with those of the shared claim" in caplog.text) != (owned and not sidecar)


async def test_values_from_before_a_reboot_are_gone_even_if_their_specs_are_not(rig):
    await create_pod(rig, ["shared", "own"])
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        shared, own = await rig.claim("shared", "a", pod="p"), await rig.claim("own", "b", pod="p")
        replies = await prepare(peer, shared, own)
        await peer.unprepare(own)
    rig.paths.boot_id_file.write_text("another boot")
    async with rig.run(Hooked(card("a", edits=Edits(env={"CARDS": "renumbered"})))) as peer:
        await prepare(peer, shared)
    assert outcomes(rig, replies, "shared") == {"renumbered"}


@pytest.mark.parametrize("event", ["nothing", "the specs are deleted", "a reboot"])
async def test_a_shared_claim_outlives_the_claim_that_it_was_joined_with(rig, event):
    await create_pod(rig, ["shared", "own"])
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        shared, own = await rig.claim("shared", "a", pod="p"), await rig.claim("own", "b", pod="p")
        replies = await prepare(peer, shared, own)
        assert await peer.unprepare(own) == ""
    await rig.cluster.delete(PODS, "p", namespace="default")
    if event != "nothing":
        shutil.rmtree(rig.paths.cdi_directory)
    if event == "a reboot":
        rig.paths.boot_id_file.write_text("another boot")
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        if event == "a reboot":
            await prepare(peer, shared)
        assert outcomes(rig, replies, "shared") == {"a"}  # The kubelet still has the first reply's IDs.
        assert await peer.unprepare(shared) == ""
    assert rig.specs() == []


async def test_a_deleted_entry_of_a_join_comes_back(rig):
    await create_pod(rig, ["a", "b"])
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        replies = await prepare(peer, *[await rig.claim(id, id, pod="p") for id in "ab"])
        next(rig.paths.cdi_directory.glob("*.reset-*")).unlink()
        count = len(rig.specs())
        await peer.notify()
        await eventually(lambda: len(rig.specs()) > count)
    assert outcomes(rig, replies, "a", "b") == {"ab"}


async def test_a_released_device_leaves_the_variables_that_the_first_release_joined(rig):
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        shared, own = await rig.claim("shared", "a"), await rig.claim("own", "b")
        replies = await prepare(peer, shared, own)
    path = rig.checkpoints / f"{shared.uid}.outcome"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"joined": {"main": {"CARDS": "b,a"}}}))
    shutil.rmtree(rig.paths.cdi_directory)
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        assert outcomes(rig, replies, "shared") == {"ab"}
        await peer.unprepare(own)
    assert outcomes(rig, replies, "shared") == {"a"}


CONFLICTS = {
    "disagree on LD_LIBRARY_PATH": lambda id: Edits(env={"LD_LIBRARY_PATH": f"/opt/{id}"}),
    "disagree on INFO": lambda id: Edits(env={"INFO": json.dumps({"id": id})}),
    "/dev/a and /dev/b would both be /dev/x": lambda id: Edits(nodes=[DeviceNode(f"/dev/{id}", "/dev/x")]),
    "/a and /b would both be /x": lambda id: Edits(mounts=[Mount(f"/{id}", "/x")]),
    "both read-only and writable": lambda id: Edits(mounts=[Mount("/x", read_only=id == "a")]),
}


@pytest.mark.parametrize("text", CONFLICTS)
@pytest.mark.parametrize("shape", ["one request", "a whole claim", "two requests", "two claims"])
async def test_edits_that_conflict_in_a_container_are_the_same_error_however_they_meet(rig, shape, text):
    uses, results = {
        "one request": (["x"], {"x": ["a", "b"]}),
        "a whole claim": (["x"], {"x": [request("a"), request("b")]}),
        "two requests": (["x/a", "x/b"], {"x": [request("a"), request("b")]}),
        "two claims": (["x", "y"], {"x": ["a"], "y": ["b"]}),
    }[shape]
    await create_pod(rig, uses)
    async with rig.run(Hooked(*(card(id, edits=CONFLICTS[text](id)) for id in "ab"))) as peer:
        replies = await peer.prepare_all(*[await rig.claim(name, *each, pod="p") for name, each in results.items()])
    assert all(text in reply.error for reply in replies)


@pytest.mark.parametrize("text", CONFLICTS)
async def test_they_are_fine_in_two_containers_and_a_later_pod_cannot_have_both_in_one(rig, text):
    await create_pod(rig, ["x/a"], ["x/b"])
    async with rig.run(Hooked(*(card(id, edits=CONFLICTS[text](id)) for id in "ab"))) as peer:
        replies = await prepare(peer, await rig.claim("x", request("a"), request("b"), pod="p"))
    assert outcomes(rig, replies, "x/a") == outcomes(rig, replies, "x/b") == {""}
    with pytest.raises(KeyError, match="its-requests-conflict-in-one-container"):
        outcomes(rig, replies, "x")


async def test_a_conflict_fails_the_pods_that_have_it_and_no_other_pod_of_their_claims(rig):
    for name in "pq":
        await create_pod(rig, ["x", "y"], name=name)
    await create_pod(rig, ["x"], name="sound")
    async with rig.run(Hooked(*(card(id, edits=CONFLICTS["disagree on INFO"](id)) for id in "ab"))) as peer:
        x, y = await rig.claim("x", "a", pods=["p", "q", "sound"]), await rig.claim("y", "b", pods=["p", "q"])
        assert all("disagree" in reply.error for reply in await peer.prepare_all(x, y))
        await prepare(peer, x)


async def test_a_pod_that_uses_conflicting_requests_together_does_not_fail_one_that_keeps_them_apart(rig, caplog):
    await create_pod(rig, ["x"], name="p")
    await create_pod(rig, ["x/a"], name="sound")
    async with rig.run(Hooked(*(card(id, edits=CONFLICTS["disagree on INFO"](id)) for id in "ab"))) as peer:
        await prepare(peer, await rig.claim("x", request("a"), request("b"), pods=["p", "sound"]))
    assert "in the pod p, devices of one container disagree" in caplog.text


async def test_joined_json_stays_whole_when_another_claim_ends(rig):
    infos = {id: json.dumps({id: {"x": "1", "y": "2"}}) for id in "abc"}
    async with rig.run(Hooked(*(card(id, edits=Edits(env={"INFO": info})) for id, info in infos.items()))) as peer:
        pair, other = await rig.claim("pair", request("a"), request("b")), await rig.claim("other", request("c"))
        await prepare(peer, pair)
        await prepare(peer, other)
        await peer.unprepare(other)
    edits = [entry["containerEdits"] for spec in rig.specs() for entry in spec["devices"]]
    values = {setting.removeprefix("INFO=") for each in edits for setting in each["env"]}
    assert values - {*infos.values()} == {'{"a":{"x":"1","y":"2"},"b":{"x":"1","y":"2"}}'}
