import pytest

from kubeplug import Api, KubeplugError
from tests.plugin.dra.rig import Hooked
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy


async def test_a_new_instance_keeps_the_socket_the_stream_and_the_claims(rig):
    old, new = Hooked(card("a")), Hooked(card("a"), card("b"))
    async with rig.run(old) as peer, peer.health() as reports:
        claim = await rig.claim("held", "a")
        assert not (await peer.prepare(claim)).error
        await peer.serving.update([(new, Api.DRA)])
        await rig.until_published("a", "b")
        await eventually(lambda: "b" in reports[-1])
        assert not await peer.unprepare(claim)
        assert rig.sockets() == {peer.path}
    assert all("a" in report for report in reports)
    assert (old.calls, new.calls) == (["prepare a"], ["release a"])


async def test_a_driver_moves_from_one_api_to_the_other_and_back(rig):
    async with Kubelet(rig.root) as kubelet, rig.run(Scripted(card("a"))) as peer:
        await kubelet.start()
        await peer.serving.update([(Scripted(card("a")), Api.DEVICE_PLUGIN)])
        await kubelet.plugin(RESOURCE, health={"a": "Healthy"})
        assert not rig.sockets()
        await peer.serving.update([(Scripted(card("a")), Api.DRA)])
        await kubelet.plugin(RESOURCE, health={})
        await eventually(rig.sockets)


class Broken(Hooked):
    async def __aenter__(self):
        if not self.findings:
            raise OSError("no library")


@pytest.mark.parametrize("change", ["options", "name", "api"])
async def test_an_instance_whose_set_up_fails_does_not_replace_one_that_works(rig, change):
    old, new = Broken(card("a")), Broken()
    new.apis, new.name = list(Api), "renamed.example.com" if change == "name" else new.name
    async with rig.run(old) as peer:
        with pytest.raises(KubeplugError, match="set-up failed: OSError: no library"):
            await peer.serving.update([(new, Api.DEVICE_PLUGIN if change == "api" else Api.DRA)])
        await pass_time(HOUR / 4)
        assert not (await peer.prepare(await rig.claim("c", "a"))).error
        assert "taints" not in rig.published()["a"]
    assert (old.calls, new.calls) == (["prepare a"], [])
