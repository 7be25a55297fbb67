"""One run of the kubelet. All that it leaves to the next is in files, and in the pods' records."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.manager import DeviceManager
from kubeplug.node.kubelet.dramanager.claims import ClaimManager
from kubeplug.node.kubelet.dramanager.drivers import DraPluginManager
from kubeplug.node.kubelet.pluginmanager import PluginManager
from kubeplug.node.kubelet.podresources import PodResources
from kubeplug.node.kubelet.podworkers import PodWorkers
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.system.tasks import background
from kubeplug.wire.dra_methods import PLUGIN_TYPE
from kubeplug.wire.server import serve


@dataclass(frozen=True)
class Kubelet:
    devices: DeviceManager
    drivers: DraPluginManager
    claims: ClaimManager
    plugins: PluginManager
    workers: PodWorkers


@asynccontextmanager
async def run_kubelet(context: Context, pods: Mapping[str, PodRecord]) -> AsyncIterator[Kubelet]:
    layout = context.layout
    layout.check_unused()
    layout.create()
    async with AsyncExitStack() as after_tasks, background() as spawn:
        devices = DeviceManager(context, spawn)
        after_tasks.callback(devices.close)
        drivers = DraPluginManager(context, spawn)
        after_tasks.callback(drivers.close)
        claims = ClaimManager(context, drivers)
        plugins = PluginManager(context, spawn, {"DevicePlugin": devices, PLUGIN_TYPE: drivers})
        workers = PodWorkers(context, spawn, devices, claims, pods)
        drivers.on_registration = workers.retry_now
        layout.wipe(regular_files=context.release.wipes_regular_files)
        # On a busy machine a plugin could dial between bind and listen, and gRPC would then pause for a second.
        (unready := layout.root / ".kubelet.sock").unlink(missing_ok=True)
        # The sockets close before the streams do, so no plugin registers again with a kubelet that is ending.
        async with (
            serve(layout.pod_resources_socket, PodResources(context, devices.state, claims, pods).routes()),
            serve(unready, devices.routes(), keep_file=True),
        ):
            layout.kubelet_socket.hardlink_to(unready)
            unready.unlink()
            context.timeline.note("kubelet", f"started, behaving as {context.release.version}")
            spawn(plugins.run())
            spawn(drivers.wiper.wipe(None, 0))
            yield Kubelet(devices, drivers, claims, plugins, workers)
