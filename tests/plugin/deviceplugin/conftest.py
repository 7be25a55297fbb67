import pytest

from kubeplug import Api
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.plugin.timers import Timers
from tests.support.kubelet import Kubelet


@pytest.fixture
async def idle_kubelet(root):
    async with Kubelet(root) as kubelet:
        yield kubelet


@pytest.fixture
async def kubelet(idle_kubelet):
    return await idle_kubelet.start()


@pytest.fixture
def served(root):
    def serve(*drivers, **timers):
        pairs = [(driver, Api.DEVICE_PLUGIN) for driver in drivers]
        return serve_drivers(pairs, KubeletPaths.under(root), timers=Timers(**timers))

    return serve
