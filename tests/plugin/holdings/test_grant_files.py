"""A device plugin's CDI specs and directories last as long as their pods, and no longer."""

import asyncio
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from kubeplug import Api, DeviceNode, Edits, Hook, Mount
from kubeplug.cli.node.report import status_report
from kubeplug.node import PodError, Request
from kubeplug.node.cdi import resolve_cdi
from kubeplug.plugin.deviceplugin.specs import check_directory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.edits_json import edits_from_json
from kubeplug.terminal.tables import describe_edits
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.waiting import eventually

PLUGIN = Api.DEVICE_PLUGIN
HOOK = Hook("createContainer", "/bin/hook", ["hook", "é\u2028"], env={"A": "b=c"}, timeout=5)
EDITS = Edits(
    nodes=[DeviceNode("/dev/card-a", "/dev/card", gid=20, file_mode=0o660), DeviceNode("/dev/plain")],
    mounts=[Mount("/lib/card", read_only=True, options=["nosuid", "rslave"]), Mount("/lib/plain")],
    groups=[20],
    hooks=[HOOK],
)
WITH_INIT = {
    "spec": {
        "initContainers": [{"name": "init", "resources": {"limits": {RESOURCE: 1}}}],
        "containers": [{"name": "app", "resources": {"limits": {RESOURCE: 1}}}],
    }
}


def specs(node):
    return sorted(node.layout.cdi.glob("*.json"))


def records(node):
    return KubeletPaths.under(node.root).own_directory / "grants"


def given(edits):
    return set(edits.nodes), set(edits.mounts), edits.groups, edits.hooks


class Filing(Scripted):
    """Mounts a directory with a file of its own for each grant, and gives it a spec of its own."""

    def __init__(self, *findings):
        super().__init__(*findings)
        self.prepared = []

    def prepare(self, grant):
        directory = pickle.loads(pickle.dumps(grant)).directory
        self.prepared.append(grant.directory)
        (directory / str(len(self.prepared))).touch()
        hook = Hook("prestart", "/bin/hook", ["hook", str(len(self.prepared))])
        return Edits(mounts=[Mount(directory, "/etc/card")], hooks=[hook])


class Starting(Filing):
    def before_start(self, grant):
        self.started = grant.directory


@pytest.mark.parametrize("api", Api)
async def test_a_container_gets_the_same_under_both_apis_and_a_shared_hook_once(node, served, api):
    async with served((Scripted(card("a", edits=EDITS), card("b", edits=Edits(hooks=[HOOK]))), api)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 2})
        assert given(pod.edits) == given(EDITS)
        await node.delete(pod)
        await pass_time(12)
        assert specs(node) == list(records(node).glob("*")) == []


async def test_the_nodes_status_shows_all_of_it(node, served):
    async with served((Scripted(card("a", edits=EDITS)), PLUGIN)):
        await pass_time(2)
        await node.admit(RESOURCE)
        (container,) = json.loads(json.dumps(status_report(node)))["pods"][0]["containers"]
    assert given(edits_from_json(container)) == given(EDITS)
    assert {"device /dev/card-a as /dev/card (rw, gid 20, mode 0660)", "mount /lib/card (ro, nosuid, rslave)"} <= set(
        describe_edits(edits_from_json(container))
    )


async def test_requests_run_the_hooks_that_they_all_begin_with_once_and_keep_their_order(node, served):
    last = Hook("createContainer", "/bin/last")

    class ByRequest(Scripted):
        def prepare(self, grant):
            return Edits(hooks=[HOOK, Hook("createContainer", f"/bin/{grant.request}"), last])

    async with served((ByRequest(*map(card, "abc")), Api.DRA)):
        await pass_time(2)
        pod = await node.admit([Request(name="x", resource=RESOURCE, count=2), Request(name="y", resource=RESOURCE)])
        assert [hook.path for hook in pod.edits.hooks] == ["/bin/hook", "/bin/x", "/bin/last", "/bin/y", "/bin/last"]


@pytest.mark.parametrize(("edits", "version"), [(Edits(hooks=[HOOK], mounts=EDITS.mounts), "0.3.0"), (EDITS, "0.7.0")])
async def test_a_spec_has_the_lowest_version_and_only_what_the_reply_lacks(node, served, edits, version):
    async with served((Scripted(card("a", edits=edits)), PLUGIN)):
        await pass_time(2)
        await node.admit(RESOURCE)
        (text,) = map(Path.read_text, specs(node))
        assert json.loads(text)["cdiVersion"] == version
        assert "plain" not in text


async def test_a_spec_comes_back_after_a_wipe_and_a_reboot_as_it_was_granted(node, served):
    async with served((Scripted(card("a", edits=EDITS)), PLUGIN)):
        await pass_time(2)
        pod = await node.admit(RESOURCE)
        await pass_time(2)
        shutil.rmtree(node.layout.cdi)
        await eventually(lambda: specs(node), timeout=5)
        await node.restart()
        await pass_time(35)
        assert given((await node.restart_container(pod)).edits) == given(EDITS)
    shutil.rmtree(node.layout.cdi)
    async with served((Scripted(card("a", edits=Edits(nodes=[DeviceNode("/dev/card-a", "/dev/card")]))), PLUGIN)):
        await eventually(lambda: specs(node), timeout=5)
        await node.reboot()
        await pass_time(35)
        assert (node.pod(pod).phase, given(node.pod(pod).edits)) == ("Running", given(EDITS))


async def test_a_spec_follows_a_replug_and_never_names_another_stick(node, served):
    def stick(serial, tty):
        return card(serial, edits=Edits(nodes=[DeviceNode(tty, "/dev/stick", gid=20)]), hardware=[serial], hotplug=True)

    async with served((driver := Scripted(stick("A", "/dev/tty0")), PLUGIN)):
        await pass_time(2)
        pod = await node.admit(RESOURCE)
        driver.set(stick("B", "/dev/tty0"))
        await pass_time(1)
        assert "/dev/tty0" not in specs(node)[0].read_text()
        driver.set(stick("A", "/dev/tty2"), stick("B", "/dev/tty0"))
        await pass_time(1)
        assert (await node.restart_container(pod)).edits.nodes == (DeviceNode("/dev/tty2", "/dev/stick", gid=20),)


async def test_the_kubelets_checkpoint_alone_tells_the_nodes_of_such_a_grant(node, served):
    edits = Edits(nodes=EDITS.nodes[:1])
    async with served((Scripted(card("a", edits=edits)), PLUGIN)):
        await pass_time(2)
        await node.admit(RESOURCE)
    shutil.rmtree(records(node).with_name("holdings"))
    async with served((Scripted(card("renamed", edits=edits)), PLUGIN)):
        await pass_time(15)
        assert (node.allocatable[RESOURCE], len(specs(node))) == (0, 1)


async def test_without_a_cdi_directory_devices_wait_and_a_prepare_fails_clearly(node, served, caplog):
    shutil.rmtree(node.layout.cdi, ignore_errors=True)
    node.layout.cdi.touch()
    async with served((Filing(card("a", edits=EDITS), card("b")), PLUGIN)):
        await pass_time(2)
        assert node.allocatable[RESOURCE] == 1
        assert "device 'a' is left out: hooks, mount options" in caplog.text
        with pytest.raises(PodError, match=r"cannot write CDI specs to .*; mount it writable"):
            await node.admit(RESOURCE)
        node.layout.cdi.unlink()
        await pass_time(65)
        assert node.allocatable[RESOURCE] == 2


def test_a_directory_of_the_containers_own_is_refused(root, monkeypatch):
    def stat_in_a_container(path, **options):
        status = list(real_stat(path, **options))
        status[stat.ST_DEV] = 2 if Path(path).name in mounted else 1
        return os.stat_result(status)

    paths, real_stat, mounted = KubeletPaths.under(root), os.stat, {"device-plugins"}
    paths.plugin_directory.mkdir(exist_ok=True)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused.test")
    monkeypatch.setattr(os, "stat", stat_in_a_container)
    with pytest.raises(Exception, match="is this container's own directory; mount the host's there"):
        check_directory(paths)
    paths.cdi_directory.mkdir()
    mounted.add("cdi")
    check_directory(paths)


async def test_a_directory_is_private_and_stays_until_its_pod_has_ended(node, served):
    async with served((driver := Starting(card("a")), PLUGIN)):
        await pass_time(2)
        pod = await node.admit(RESOURCE)
        (directory,) = driver.prepared
        assert driver.started == directory
        assert stat.S_IMODE(directory.parent.stat().st_mode) == 0o700
    async with served((driver := Starting(card("a")), PLUGIN)):
        await pass_time(2)
        await node.reboot()
        await pass_time(45)
        assert (driver.started, os.listdir(directory)) == (directory, ["1"])
    await node.delete(pod)
    async with served((Scripted(card("a")), PLUGIN)):
        await pass_time(35)
        assert specs(node) == os.listdir(records(node)) == []


@pytest.mark.parametrize("kind", [Filing, Starting])
async def test_the_next_pod_finds_no_file_of_the_last_and_those_go_while_the_id_is_held(node, served, kind):
    async with served((driver := kind(card("a")), PLUGIN)):
        await pass_time(2)
        pod = await node.admit(RESOURCE)
        await pass_time(1)
        await node.delete(pod)
        await node.admit(RESOURCE)
        assert os.listdir(driver.prepared[1]) == ["2"]
        await pass_time(12)
        assert [directory.exists() for directory in driver.prepared] == [False, True]
        assert len(specs(node)) == 1


@pytest.mark.parametrize(("kind", "directories"), [(Filing, 2), (Starting, 1)])
async def test_an_init_container_keeps_its_files_though_its_id_is_granted_again(node, served, kind, directories):
    class Slow(Scripted):
        name = "slow.example.com"

        async def prepare(self, grant):
            await asyncio.sleep(2)  # The node writes its checkpoint meanwhile, as a kubelet does at once.
            return grant.edits

    between = {"name": "between", "resources": {"limits": {"example.com/slow": 1}}}
    spec = WITH_INIT["spec"] | {"initContainers": [*WITH_INIT["spec"]["initContainers"], between]}
    async with served((driver := kind(card("a")), PLUGIN), (Slow(card("s", "example.com/slow")), PLUGIN)):
        await pass_time(2)
        pod = node.submit({"spec": spec})
        await pass_time(45)
        await node.reboot()
        await pass_time(35)
        assert [hook.args[1] for each in node.pod(pod).containers for hook in each.edits.hooks] == ["1", "2"]
        assert (node.pod(pod).phase, len(specs(node))) == ("Running", 2)
        assert len({directory for directory in driver.prepared if directory.exists()}) == directories


async def test_no_instance_removes_the_directory_of_a_hook_that_still_runs(node, served):
    class Slow(Filing):
        hook_timeout = 100

        async def prepare(self, grant):
            edits = super().prepare(grant)
            await asyncio.sleep(25 if len(self.prepared) > 1 else 0)
            return edits

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(served((driver := Slow(card("a"), card("b")), PLUGIN)))
        await pass_time(2)
        await node.admit(RESOURCE)
        await stack.enter_async_context(served((Slow(card("a"), card("b")), PLUGIN)))
        pod = node.submit(RESOURCE)
        await pass_time(40)
        assert (node.pod(pod).phase, os.listdir(driver.prepared[1])) == ("Running", ["2"])


async def test_the_directory_of_a_failed_prepare_goes(node, served):
    class Failing(Filing):
        def prepare(self, grant):
            super().prepare(grant)
            raise OSError("no bitstream")

    async with served((Failing(card("a")), PLUGIN)):
        await pass_time(2)
        with pytest.raises(PodError, match="no bitstream"):
            await node.admit(RESOURCE)
        await pass_time(12)
        assert os.listdir(records(node)) == []


async def test_the_files_of_a_pod_that_pod_resources_never_showed_go_too(node, served):
    async with served((Filing(card("a")), PLUGIN)):
        await pass_time(2)
        pod = await node.admit({"spec": WITH_INIT["spec"] | {"containers": [{"name": "app"}]}})
        await pass_time(15)
        assert len(specs(node)) == 1
        await node.delete(pod)
        await pass_time(80)
        assert specs(node) == os.listdir(records(node)) == []


async def test_stored_records_open_and_others_are_left_alone(node, served, caplog):
    async with served((Scripted(card("a")), PLUGIN)):
        await pass_time(2)
        pod = await node.admit(RESOURCE)
    shutil.copytree(Path(__file__).with_name("grants-format-1"), records(node))
    (records(node) / "0123456789abcdef").mkdir()
    (records(node) / "damaged.json").write_text("{")
    (records(node) / "newer.json").write_text('{"version": 2, "resource": "example.com/card", "ids": {}}')
    async with served((Scripted(card("a")), PLUGIN)):
        await pass_time(2)
        edits = resolve_cdi(["k8s.kubeplug/grant=example-com-card-0123456789abcdef"], node.layout.cdi)
        assert (edits.nodes, edits.groups) == (EDITS.nodes[:1], (20,))
        await node.delete(pod)
        await pass_time(12)
        assert sorted(os.listdir(records(node))) == ["damaged.json", "newer.json"]
        assert caplog.text.count("damaged.json is damaged") == caplog.text.count("a newer kubeplug wrote") == 1


async def test_a_driver_that_uses_none_of_it_gets_no_file_and_no_import(node, served):
    class Plain(Scripted):
        def prepare(self, grant):
            return grant.edits

        def before_start(self, grant): ...

    async with served((Plain(card("a", edits=Edits(nodes=EDITS.nodes[1:]))), PLUGIN)):
        await pass_time(2)
        assert (await node.admit(RESOURCE)).edits.cdi_devices == ()
        assert not specs(node)
        assert not records(node).exists()
    command = sys.executable, "-c", "import sys, kubeplug.plugin.serve; print(*sys.modules)"
    modules = subprocess.check_output(command, text=True).split()
    assert not [name for name in modules if name.endswith((".cdi", ".specs", ".grant_keeper", ".grant_records"))]
