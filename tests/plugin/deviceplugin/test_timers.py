"""What happens, and what does not, as time passes on a virtual clock."""

from collections import Counter
from contextlib import asynccontextmanager

import pytest

from kubeplug.node import Node, Timers
from kubeplug.plugin.holdings import podresources
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import RESOURCE, Scripted, card


@pytest.fixture
def questions(monkeypatch):
    """Counts the calls of the kubelet's PodResources API."""

    async def counted(self, method):
        seen[method.name] += 1
        return await real(self, method)

    seen, real = Counter(), podresources.PodResources._call
    monkeypatch.setattr(podresources.PodResources, "_call", counted)
    return seen


@pytest.fixture
def running(root, served):
    @asynccontextmanager
    async def run(driver):
        async with Node(root, timers=Timers(admission_delay=0)) as node, served(driver):
            await node.wait_for_allocatable(RESOURCE, len(driver.findings))
            yield node

    return run


async def test_hours_at_rest_cost_no_list_no_registration_and_no_log_line(running, questions, caplog):
    def activity():
        return len(node.registrations), len(node.endpoint(RESOURCE).lists), len(caplog.records)

    caplog.set_level("INFO")
    async with running(Scripted(card("a"), card("b"))) as node:
        await node.admit({RESOURCE: 1})
        await pass_time(60)
        before = activity()
        questions.clear()
        await pass_time(3 * HOUR)
        assert activity() == before
    assert questions == {"GetAllocatableResources": pytest.approx(180, abs=1)}


async def test_a_vanished_device_is_polled_for_only_while_its_pod_runs(running, questions):
    async with running(driver := Scripted(card("a"))) as node:
        pod = await node.admit({RESOURCE: 1})
        driver.set()
        await pass_time(HOUR)
        assert (node.capacity[RESOURCE], questions["List"]) == (1, pytest.approx(360, abs=8))
        await node.delete(pod)
        await pass_time(10.2)
        assert node.capacity[RESOURCE] == 0
        questions.clear()
        await pass_time(HOUR)
        assert not questions["List"]
