import asyncio
import socket
from contextlib import AsyncExitStack

import grpc
import pytest

from kubeplug import Api, ConfigError, Health
from kubeplug.cluster.api import NODES
from kubeplug.plugin.serve import serve_drivers
from kubeplug.plugin.state import Phase
from kubeplug.system.tasks import background, stop
from kubeplug.system.threads import in_daemon_thread
from kubeplug.wire.client import dial
from tests.plugin.dra.rig import DRIVER, NODE, Hooked, Peer, Rig
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually


async def test_it_tells_the_kubelet_what_it_serves_and_leaves_no_socket(rig):
    async with rig.run(Scripted(card("a"))) as peer:
        info = await peer.info()
        assert (info.type, info.name, info.endpoint) == ("DRAPlugin", DRIVER, str(peer.path))
        assert info.supported_versions == [
            "v1.DRAPlugin",
            "v1beta1.DRAPlugin",
            "v1.DRAResourceHealth",
            "v1alpha1.DRAResourceHealth",
        ]
        await eventually(lambda: peer.state.phase is Phase.REGISTERED)
    assert rig.sockets() == set()
    assert rig.slices()


@pytest.mark.parametrize(("version", "health_version"), [("v1", "v1"), ("v1beta1", "v1alpha1")])
async def test_grpcio_gets_the_right_bytes_from_each_version(rig, version, health_version):
    """The messages are spelt out, so that a wrong field number in our files cannot cancel itself out."""

    def field(number, *parts):
        payload = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
        length = bytes([len(payload)]) if len(payload) < 128 else bytes([len(payload) % 128 + 128, len(payload) // 128])
        return bytes([number << 3 | 2]) + length + payload

    def talk(path, request):
        service = f"/k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin"
        with grpc.insecure_channel(f"unix:{path}") as channel:
            stream = channel.unary_stream(f"/{health_version}.DRAResourceHealth/NodeWatchResources")(b"", timeout=20)
            calls = (channel.unary_unary(f"{service}/Node{verb}Resources") for verb in ("Prepare", "Unprepare"))
            return next(stream), *(call(request, timeout=20) for call in calls)

    async with rig.run(Hooked(card("a", health=Health.UNHEALTHY, message="hot", health_timeout=7))) as peer:
        claim = await rig.claim("c", {"device": "a", "shareID": "s"})
        request = field(1, field(1, "default"), field(2, claim.uid), field(3, "c"))
        report, prepared, unprepared = await in_daemon_thread(lambda: talk(peer.path, request), "grpcio")

    assert report[2:].startswith(field(1, field(1, NODE), field(2, "a")) + b"\x10\x02\x18")
    assert report.endswith(b"\x20\x07" + field(5, "hot"))
    cdi = f"k8s.{DRIVER}/claim={claim.uid}-a"
    device = field(1, field(1, "main"), field(2, NODE), field(3, "a"), field(4, cdi), field(5, "s"))
    assert prepared == field(1, field(1, claim.uid), field(2, device))
    assert unprepared == field(1, field(1, claim.uid), field(2))


async def test_until_the_kubelet_calls_it_names_the_directory(rig):
    async with rig.serving(Scripted(card("a"))) as serving:
        await serving.discovered()
        await eventually(lambda: str(rig.paths.registry) in serving.states()[DRIVER].detail)
        assert not serving.states()[DRIVER].ready


async def test_a_deleted_or_refused_socket_is_replaced(rig, caplog):
    async with rig.run(Scripted(card("a"))) as peer:
        await peer.notify("no such version")
        (second,) = await eventually(lambda: rig.sockets() - {peer.path})
        assert "the kubelet did not register it: no such version" in caplog.text
        second.unlink()
        await eventually(rig.sockets)
        assert not peer.state.ready


async def test_only_our_own_dead_sockets_are_removed(rig):
    rig.paths.registry.mkdir()
    for name in f"{DRIVER}-0123abcd-reg.sock", f"{DRIVER}-x-0123abcd-reg.sock":
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(rig.paths.registry / name))
    async with rig.run(Scripted()) as peer:
        assert {path.name for path in rig.sockets()} == {peer.path.name, f"{DRIVER}-x-0123abcd-reg.sock"}


async def test_the_socket_of_an_instance_that_does_not_listen_yet_is_kept(rig):
    rig.paths.registry.mkdir()
    with socket.socket(socket.AF_UNIX) as starting:
        starting.bind(str(path := rig.paths.registry / f"{DRIVER}-0123abcd-reg.sock"))
        async with rig.serving(Scripted()):
            await eventually(lambda: rig.sockets() - {path})
            assert path.exists()


async def test_the_longest_name_fits_under_a_long_root_and_a_longer_root_is_explained(rig):
    driver = Scripted(card("a"))
    driver.name = "x" * 51 + ".example.com"
    deep = Rig(rig.root / ("d" * (60 - len(str(rig.root)))), rig.cluster)
    async with deep.run(driver) as peer:
        assert (await peer.info()).name == driver.name
    with pytest.raises(ConfigError, match="bytes shorter"):
        async with Rig(deep.root / ("d" * 20)).serving(driver):
            pass


@pytest.mark.racy
async def test_the_newer_instance_answers_at_once_and_publishes_when_the_older_ends(rig):
    async def run_older():
        async with rig.run(Hooked(card("a"))):
            await asyncio.Event().wait()

    async with background() as spawn:
        older = spawn(run_older())
        await rig.until_published("a")
        async with rig.run(Hooked(card("a"), card("b"))) as new, new.health() as reports:
            assert (new.state.phase, new.state.ready) == (Phase.STANDBY, True)
            assert len(rig.sockets()) == 2
            await rig.idle()
            assert list(rig.published()) == ["a"]
            await stop(older)
            await rig.until_published("a", "b")
            await eventually(lambda: len(reports) >= 3, timeout=9)  # The kubelet has just forgotten them.
            assert new.state.phase is Phase.REGISTERED


async def test_beside_an_old_kubelet_the_newer_instance_waits(rig):
    await rig.cluster.delete(NODES, NODE)
    await rig.scheduler.register_node("v1.32.3+k3s1")
    async with rig.run(Scripted(card("a"))) as old:
        await rig.idle()
        asked = rig.cluster.requests["get", NODES]
        async with rig.serving(Scripted(card("a"))) as new:
            await eventually(lambda: rig.cluster.requests["get", NODES] > asked)
            await rig.idle()
            assert (new.states()[DRIVER].phase, rig.sockets()) == (Phase.STANDBY, {old.path})


@pytest.mark.racy
async def test_stopping_lets_a_running_prepare_answer(rig):
    driver = Hooked(card("a"))
    driver.gates["a"] = asyncio.Event()
    async with AsyncExitStack() as outer:
        async with rig.serving(driver):
            (path,) = await eventually(rig.sockets)
            peer = Peer(await outer.enter_async_context(dial(path)), path, None)
            call = asyncio.create_task(peer.prepare(await rig.claim("c", "a")))
            await eventually(lambda: driver.calls)
            asyncio.get_running_loop().call_later(0.05, driver.gates["a"].set)
        assert (await call).devices


@pytest.mark.parametrize(("blocked", "text"), [("cdi", "set --cdi-dir"), ("plugins", "correct --kubelet-root")])
async def test_a_directory_that_cannot_be_written_is_reported_at_start(rig, blocked, text):
    (rig.root / blocked).touch()
    with pytest.raises(ConfigError, match=text):
        async with rig.serving(Scripted()):
            pass


@pytest.mark.parametrize(("count", "node", "text"), [(2, NODE, "two drivers are named"), (1, "a/b", "--node-name")])
async def test_bad_settings_are_refused(rig, count, node, text):
    drivers = [(Scripted(), Api.DRA) for _ in range(count)]
    with pytest.raises(ConfigError, match=text):
        async with serve_drivers(drivers, rig.paths, node_name=node, cluster=rig.cluster):
            pass
