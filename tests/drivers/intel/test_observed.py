"""Replays what Intel's plugins were asked, and compares the answers."""

import json
from collections import Counter

import pytest

from kubeplug import Api, ConfigError
from kubeplug.drivers.intel import Intel, IntelNpu
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.wire.rpc import RpcError
from tests.drivers.intel.machine import HERE, load
from tests.support.kubelet import Kubelet

CASES = [
    (driver, case)
    for driver, name in ((Intel, "gpu"), (IntelNpu, "npu"))
    for case in json.loads((HERE / f"observed-{name}.json").read_text())["cases"]
]
# Intel's plugin takes the first for `single`, and refuses the second. test_options.py has what we do.
ON_PURPOSE = ["-bypath=bogus"], ["-allow-ids=0x46A6"]


def cases(condition):
    return pytest.mark.parametrize(
        ("driver", "case"),
        [
            pytest.param(driver, case, id=" ".join([driver.name, case["machine"], *case["flags"]]))
            for driver, case in CASES
            if condition(case) and case["flags"] not in ON_PURPOSE
        ],
    )


def as_options(flags):
    return "".join(f"{name[1:]}: {value or 'true'}\n" for name, _, value in (flag.partition("=") for flag in flags))


async def check_allocate(plugin, call):
    requests = [request["devices_ids"] for request in call["request"]["container_requests"]]
    if "error" in call:
        with pytest.raises(RpcError, match="unknown device"):
            await plugin.allocate(*requests[0])
        return
    for ids, theirs in zip(requests, call["reply"]["container_responses"], strict=True):
        ours = await plugin.allocate(*ids)
        for kind, access in ("devices", "permissions"), ("mounts", "read_only"):
            keys = "container_path", "host_path", access
            once_each = dict.fromkeys(tuple(entry[key] for key in keys) for entry in theirs[kind])
            assert [tuple(getattr(entry, key) for key in keys) for entry in getattr(ours, kind)] == list(once_each)
        assert (dict(ours.envs), dict(ours.annotations)) == (theirs["envs"], theirs["annotations"])
        assert not ours.cdi_devices  # Intel's only repeats the above, and needs a runtime with CDI.


def cards(ids):
    return Counter(id.partition("-")[0] for id in ids)


async def check_preference(plugin, call, is_exact):
    if "error" in call:  # An impossible question, which we answer as nearly as we can.
        return
    for request, reply in zip(call["request"]["container_requests"], call["reply"]["container_responses"], strict=True):
        available, required = request["available_deviceIDs"], request["must_include_deviceIDs"]
        ours, theirs = await plugin.prefer(available, request["allocation_size"], required), reply["deviceIDs"]
        assert set(required) <= set(ours) <= set(available)
        assert len(set(ours)) == len(theirs)
        if not is_exact:
            assert len(cards(ours)) >= len(cards(theirs)), call["label"]
        elif set(required) <= set(theirs):  # Intel's plugin ignores what is required.
            assert sorted(ours) == sorted(theirs), call["label"]


@cases(lambda case: case["resources"])
async def test_answers_as_intels_plugin(driver, case, machine, configure, root):
    load(machine, case["machine"])
    drivers = [(configure(as_options(case["flags"]), driver), Api.DEVICE_PLUGIN)]
    is_exact = any(flag.endswith(("=balanced", "=packed")) for flag in case["flags"])
    async with Kubelet(root) as kubelet:
        await kubelet.start()
        async with serve_drivers(drivers, KubeletPaths.under(root)) as serving:
            await serving.discovered()
            offered = {device.resource for device in serving.inventories[0].snapshot.value.devices}
            assert offered == {resource["name"] for resource in case["resources"]}
            for resource in case["resources"]:
                plugin = await kubelet.plugin(resource["name"])
                assert not plugin.options.pre_start_required
                ours = {each.id: (each.health, [n.id for n in each.topology.nodes]) for each in plugin.lists[0].devices}
                assert ours == {each["ID"]: (each["health"], each["numa"] or []) for each in resource["devices"]}
                for call in resource["calls"]:
                    if call["method"] == "Allocate":
                        await check_allocate(plugin, call)
                    else:
                        await check_preference(plugin, call, is_exact)


@cases(lambda case: case["exit_code"] == 255)
def test_refuses_the_flags_that_it_refuses(driver, case, configure):
    with pytest.raises(ConfigError, match=r"intel\.yaml.*(shared-dev-num|denyIDs|allocation-policy)"):
        configure(as_options(case["flags"]), driver)


@cases(lambda case: case["exit_code"] == 1)
def test_is_idle_where_it_exits_for_lack_of_hardware(driver, case, machine, look):
    load(machine, case["machine"])
    found = look(driver=driver)
    assert (found.devices, found.labels, found.notes) == ({}, {}, "this node has no Intel NPU")
