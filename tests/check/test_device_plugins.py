import asyncio
from dataclasses import replace

import pytest

from kubeplug.check.catalog import BY_ID
from kubeplug.errors import ConfigError
from tests.check import faults, own_drivers
from tests.check.running import BRIEF, DEVICE_STUB, PATIENT, all_but_passes, check

pytestmark = pytest.mark.timeout(300)


def test_every_scenario_has_a_fault_that_it_must_catch():
    assert {fault.scenario for fault in faults.DEVICE_PLUGIN + faults.DRA} == BY_ID.keys()


async def test_the_sound_stub_and_our_drivers_pass(tmp_path):
    outcomes, (simulated, host, nvidia) = await asyncio.gather(
        check(*DEVICE_STUB, "stores-ids", "own-links", "numbered-node", kubelet_version="1.34"),
        asyncio.to_thread(own_drivers.check_own_drivers, tmp_path, "device-plugin"),
    )
    assert list(outcomes) == [id for id in BY_ID if not id.startswith("dra.")]
    assert all_but_passes(outcomes) == {}
    skipped = dict.fromkeys(["dp.cdi-names", "dp.pre-start"], "skip")
    assert simulated == skipped | {"dp.host-paths": "skip", "dp.container-paths": "skip"}
    assert host == skipped
    assert nvidia == {"dp.pre-start": "skip"}


@pytest.mark.parametrize("batch", faults.batches(faults.DEVICE_PLUGIN))
async def test_faults_are_caught(batch):
    await faults.assert_all_caught(batch, DEVICE_STUB)


@pytest.mark.parametrize(
    ("script", "result"), [('"$@"; true', "warn"), ('exec "$@"', "pass")], ids=["without exec", "with exec"]
)
async def test_sigterm_reaches_only_the_first_process(script, result):
    (outcome,) = (await check("sh", "-c", script, "sh", *DEVICE_STUB, only=["dp.sigterm"])).values()
    assert (outcome.result, "`exec`" in outcome.detail) == (result, result == "warn")


async def test_a_flag_that_does_not_fit_the_plugin_is_refused():
    with pytest.raises(
        ConfigError, match=r"--shared 'fuse' matches no resource or driver; it serves example\.com/stub"
    ):
        await check(*DEVICE_STUB, shared=["fuse"])


async def test_a_crash_or_a_hang_does_not_spoil_later_scenarios():
    only = ["dp.allocate-*", "dp.host-paths", "dp.stable-ids"]
    crashed, hung = await asyncio.gather(
        check(*DEVICE_STUB, "crashes-on-unknown", only=only),
        check(*DEVICE_STUB, "allocate-hangs", only=only, timeouts=BRIEF),
    )
    assert all_but_passes(crashed) == {"dp.allocate-unknown": "fail"}
    assert "panic: nil pointer" in crashed["dp.allocate-unknown"].log
    assert "no answer in 1 s" in hung.pop("dp.allocate-one").detail
    assert hung.pop("dp.stable-ids").result == "pass"
    assert {(outcome.result, outcome.detail) for outcome in hung.values()} == {("skip", "dp.allocate-one failed")}


async def test_what_cannot_be_tried_is_skipped_with_the_reason():
    only = ["dp.allocate-one,dp.stream-dropped,dp.reboot,dra.prepare"]
    outcomes = await check(*DEVICE_STUB, "lower-case", only=only, timeouts=replace(PATIENT, slow=2))
    assert {id: (outcome.result, outcome.detail) for id, outcome in outcomes.items()} == {
        "dp.allocate-one": ("skip", "no device is healthy"),
        "dp.stream-dropped": ("pass", "registered again"),
        "dp.reboot": ("skip", "no device is healthy"),
        "dra.prepare": ("skip", "the plugin is not a DRA driver"),
    }
