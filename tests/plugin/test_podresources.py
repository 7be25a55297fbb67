"""When the kubelet's PodResources API is asked, and when it is believed, on a virtual clock."""

from contextlib import asynccontextmanager

import pytest

from kubeplug.plugin.holdings.podresources import Follower, PodResources
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.timers import Timers
from kubeplug.system.tasks import background
from kubeplug.wire.methods import LIST_POD_RESOURCES
from kubeplug.wire.proto import podresources_pb2
from kubeplug.wire.server import serve, unary
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import RESOURCE


@pytest.fixture
def pod_resources(root):
    pod_resources = PodResources(KubeletPaths.under(root), Timers())
    pod_resources.socket.parent.mkdir()
    return pod_resources


@asynccontextmanager
async def followed(pod_resources, interval):
    async with background(pod_resources.run()):
        with pod_resources.followed_by(Follower(lambda: None, lambda: interval)):
            yield


def kubelet_with(pod_resources, *held):
    async def list_pods(_):
        reply = podresources_pb2.ListResponse()
        reply.pods.add().containers.add().devices.add(resource_name=RESOURCE, device_ids=held)
        return reply

    return serve(pod_resources.socket, [unary(LIST_POD_RESOURCES, list_pods)])


async def test_a_socket_that_opens_late_is_tried_until_it_answers_and_then_left_alone(pod_resources):
    async with followed(pod_resources, interval=None):
        await pass_time(5)
        async with kubelet_with(pod_resources, "a"):
            await pass_time(15)
            assert [id for _, _, id in pod_resources.pods] == ["a"]
            questions = pod_resources.asked.value
            await pass_time(HOUR)
            assert pod_resources.asked.value == questions < 10


async def test_a_restarted_kubelet_is_believed_only_after_its_warm_up(pod_resources):
    async with followed(pod_resources, interval=1):
        async with kubelet_with(pod_resources, "a"):
            await pass_time(5)
        async with kubelet_with(pod_resources, "b"):
            await pass_time(28)
            assert (pod_resources.is_complete, pod_resources.restarts) == (False, 1)
            await pass_time(5)
            assert pod_resources.is_complete
