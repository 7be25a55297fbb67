"""A device that names no hardware is what its nodes lead to, and a link can move while no `Device` changes."""

import pytest

from kubeplug import Api, DeviceNode, Edits, linux
from kubeplug.node import PodError
from kubeplug.plugin.holdings.cordons import Cordon
from tests.plugin.holdings.test_changes import free
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, card

pytestmark = pytest.mark.parametrize("api", Api)
after_any_history = pytest.mark.parametrize("earlier", ["nothing", "cordon", "move"])


class Linked(Scripted):
    rescan_interval = 3600

    def __init__(self, host_root, ids="ab"):
        super().__init__(*(card(id, edits=Edits(nodes=[DeviceNode(f"/dev/by-id/{id}")])) for id in ids))
        self.host_root = host_root
        (host_root / "dev/by-id").mkdir(parents=True)
        for id in ids:
            self.point(id, f"port-{id}")

    def point(self, id, node):
        (self.host_root / "dev" / node).touch()
        (link := self.host_root / "dev/by-id" / id).unlink(missing_ok=True)
        link.symlink_to(f"../{node}")

    async def rediscover(self):
        self.set(*self.findings)
        await pass_time(2)


@pytest.fixture
def driver(tmp_path):
    return Linked(tmp_path / "host")


async def admit_and_swap(node, serving, driver, earlier):
    """Leaves the free ID leading to the pod's node. An `earlier` event has had the account look at the links."""
    await pass_time(2)
    if earlier == "cordon":
        await serving.account.cordons.change(add=[Cordon(RESOURCE, "absent")])
        serving.account.review()
    pod = await node.admit({RESOURCE: 1}, "first")
    await pass_time(2)
    [held] = pod.device_ids
    [other] = set("ab") - {held}
    if earlier == "move":
        driver.point(held, "spare")
        await driver.rediscover()
    driver.point(held, f"port-{other}")
    driver.point(other, f"port-{held}")
    return pod


@after_any_history
async def test_a_link_that_leads_to_held_hardware_is_withheld(node, served, driver, api, earlier):
    async with served((driver, api)) as serving:
        first = await admit_and_swap(node, serving, driver, earlier)
        await driver.rediscover()
        assert free(node) == 0
        await node.delete(first)
        await pass_time(3)
        assert free(node) == 2


@after_any_history
async def test_it_is_refused_even_before_a_discovery(node, served, driver, api, earlier):
    async with served((driver, api)) as serving:
        await admit_and_swap(node, serving, driver, earlier)
        discoveries = driver.discoveries
        with pytest.raises(PodError, match="is withheld"):
            await node.admit({RESOURCE: 1}, "second")
        assert driver.discoveries == discoveries


async def test_what_a_link_led_to_before_the_hook_is_held(node, served, tmp_path, api):
    class Resolving(Linked):
        def prepare(self, grant):
            path = linux.resolve(grant.edits.nodes[0].host_path, self.host_root)
            self.point("a", "port-b")
            self.point("b", "port-a")
            return Edits(nodes=[DeviceNode(path)])

    async with served((driver := Resolving(tmp_path), api)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
        await driver.rediscover()
        assert free(node) == 0


async def test_beside_a_cordon_a_grant_resolves_only_its_own_links(node, served, tmp_path, api, monkeypatch):
    async with served((Linked(tmp_path, "abcdef"), api)) as serving:
        await pass_time(2)
        await serving.account.cordons.change(add=[Cordon(RESOURCE, "absent")])
        serving.account.review()
        resolve, resolved = linux.resolve, set()
        monkeypatch.setattr(linux, "resolve", lambda path, root: resolved.add(path) or resolve(path, root))
        [id] = (await node.admit({RESOURCE: 1})).device_ids
        assert resolved == {f"/dev/by-id/{id}"}
