"""A plugin of one device that registers once and knows nothing of other instances, as most do."""

import asyncio
import sys
from pathlib import Path

from kubeplug.daemon.signals import run_until_signalled
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.server import serve, streaming, unary

DIRECTORY = Path("/var/lib/kubelet/device-plugins")  # The lab's, since this runs on its node.


async def options(_):
    return pb.Options()


async def list_and_watch(_, send):
    await send(pb.DeviceList(devices=[pb.Device(id="theirs", health="Healthy")]))
    await asyncio.Event().wait()


async def main(resource):
    routes = [unary(methods.GET_OPTIONS, options), streaming(methods.LIST_AND_WATCH, list_and_watch)]
    async with serve(DIRECTORY / "stranger.sock", routes), dial(DIRECTORY / "kubelet.sock") as kubelet:
        request = pb.RegisterRequest(version="v1beta1", endpoint="stranger.sock", resource_name=resource)
        await kubelet.call(methods.REGISTER, request)
        await asyncio.Event().wait()


if __name__ == "__main__":
    run_until_signalled(main(sys.argv[1]))
