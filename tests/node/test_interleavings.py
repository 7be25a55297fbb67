"""kubeplug's own plugin against the node, with steps that do not wait for each other's effects."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kubeplug import Api, Device, Driver
from kubeplug.node import ContainerSpec, Node, PodError, PodSpec, Role
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.system.tasks import hold

GPU = "example.com/gpu"
IDS = ["a", "b", "c", "d"]


class Gpus(Driver):
    name = "gpus.example.com"

    def __init__(self, health):
        self.health = health

    async def discover(self):
        return [Device(id=id, resource=GPU, health=health) for id, health in self.health.items()]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.runner = tempfile.TemporaryDirectory(prefix="kp"), asyncio.Runner()
        self.run = self.runner.run
        self.health = dict.fromkeys(IDS, "Healthy")
        self.instances, self.node = [], None

    @initialize(version=st.sampled_from(["1.34", "1.37"]))
    def start(self, version):
        self.node = self.run(Node(self.directory.name, kubelet_version=version).__aenter__())
        self.start_plugin()
        self.settle()

    def teardown(self):
        with self.directory, self.runner:
            if self.node:
                try:
                    self.settle()
                finally:
                    for instance in self.instances:
                        self.run(instance.release())
                    self.run(self.node.__aexit__())
                assert not asyncio.all_tasks(self.runner.get_loop())

    @rule()
    def start_plugin(self):
        """With one running already, this is an overlap."""
        paths = KubeletPaths.under(Path(self.directory.name))
        self.instances.append(self.run(hold(serve_drivers([(Gpus(self.health), Api.DEVICE_PLUGIN)], paths))))

    @rule(which=st.integers(0, 2))
    def stop_plugin(self, which):
        if self.instances:
            self.run(self.instances.pop(which % len(self.instances)).release())

    @rule(id=st.sampled_from(IDS), health=st.sampled_from(["Healthy", "Unhealthy"]))
    def change_health(self, id, health):
        self.health[id] = health
        for instance in self.instances:
            instance.value.inventories[0].rescan()

    @rule(counts=st.lists(st.integers(1, 2), min_size=1, max_size=2), init=st.integers(0, 2))
    def submit(self, counts, init):
        containers = [ContainerSpec(f"app-{index}", {GPU: count}) for index, count in enumerate(counts)]

        async def submit():
            self.node.submit(PodSpec([ContainerSpec("init", {GPU: init}, Role.INIT)][:init] + containers))

        self.run(submit())

    @rule(which=st.integers(0, 5))
    def delete(self, which):
        if pods := self.node.pods:
            self.run(self.node.delete(pods[which % len(pods)]))

    @rule()
    def restart(self):
        self.run(self.node.stop_kubelet())
        self.run(self.node.start_kubelet(admission_delay=0.01))

    @rule()
    def reboot(self):
        self.run(self.node.reboot(admission_delay=0.02))

    @rule()
    def settle(self):
        """Allocatable is the healthy devices, and a pod gets one exactly if one of them is free."""
        healthy = {id for id in IDS if self.instances and self.health[id] == "Healthy"}

        def settled():
            connected = list(self.node.kubelet.devices.connected)
            current = [one for one in connected if one.connected and one.path.exists() and one.lists]
            lists = [{device.id: device.health for device in one.lists[-1].message.devices} for one in current]
            expected = [self.health] if self.instances else []
            return connected == current and lists == expected and self.node.allocatable.get(GPU) == len(healthy)

        self.run(self.node.wait_for(settled))
        self.run(self.node.wait_for_pods())
        free, got = healthy - set(self.held()), set()
        with suppress(PodError):
            got = set(self.run(self.node.admit(GPU, "probe")).device_ids)
        self.run(self.node.delete("probe"))
        assert got <= free
        assert len(got) == min(1, len(free))

    def held(self):
        by_pod = [{id for container in pod.containers for id in container.device_ids} for pod in self.node.pods]
        return [id for ids in by_pod for id in ids]

    @invariant()
    def no_device_is_with_two_pods(self):
        assert len(self.held()) == len(set(self.held()))


@pytest.mark.racy
@pytest.mark.timeout(180)
def test_no_interleaving_loses_a_device_or_gives_one_twice():
    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=20))
