"""On real Kubernetes, held hardware is never given twice, a pod follows its device, and a pod can always end."""

import json
import os
import re
import signal
import stat
from contextlib import ExitStack

import pytest
import yaml

from kubeplug import Api
from kubeplug.system.files import write_atomically
from tests.cluster import claims
from tests.cluster.test_host import FULL, UNPRIVILEGED, ZERO
from tests.drivers.host.machine import Machine
from tests.drivers.nvidia import standin
from tests.support.processes import KUBEPLUG
from tests.support.revisions import CHECKOUT

PROMPTLY = 30
"""Seconds. Well below the minute that the kubelet waits after a failed prepare."""


class Plugin:
    """`kubeplug run` on a config file, which the test edits."""

    def __init__(self, cluster, directory, stack):
        self.process = None
        self._cluster, self._directory, self._stack = cluster, directory, stack
        self._file = directory / "config.json"

    def configure(self, config):
        write_atomically(self._file, json.dumps(config, default=str).encode())
        if config.get("api") == Api.DRA:
            claims.apply_classes(self._cluster, "--config", self._file, "--host-root", self._directory)

    def start(self, *flags, env=None):
        self.process = self._stack.enter_context(self._cluster.kubeplug("run", "--config", self._file, *flags, env=env))


@pytest.fixture
def plugin(cluster, tmp_path):
    with ExitStack() as stack:
        yield (plugin := Plugin(cluster, tmp_path, stack))
        if plugin.process:
            claims.clean_up(cluster, plugin.process)


@pytest.fixture
def port(tmp_path):
    return make_node(tmp_path / "ttyUSB0", ZERO)


def make_node(path, number):
    os.mknod(new := path.with_name("new"), stat.S_IFCHR | 0o666, number)
    return new.replace(path)


def ports(api, domain, **group):
    return {"api": api, "domain": domain, "devices": [{"name": "port", "groups": [group]}]}


def ask(cluster, pod, api, resource, **container):
    """Creates a pod that asks for one device."""
    if api is Api.DEVICE_PLUGIN:
        cluster.create_pod(pod, {resource: 1}, container)
        return
    claims.create_claim(cluster, pod, claims.request(resource))
    container["resources"] = {"claims": [{"name": pod}]}
    cluster.create_pod(pod, container=container, resourceClaims=[{"name": pod, "resourceClaimName": pod}])


def hold(cluster, pod, api, resource, **container):
    ask(cluster, pod, api, resource, **container)
    return cluster.wait_for_running(pod)


def assert_second_waits_for_first(cluster, plugin, api, resource):
    """The second pod asks once the change has reached the API server, so that it waits for the right reason."""

    def verdict():
        status = cluster.pod("second")["status"]
        assert status["phase"] == "Pending", f"the second pod is {status['phase']} beside the first"
        return any(condition.get("reason") == "Unschedulable" for condition in status.get("conditions", []))

    ask(cluster, "second", api, resource)
    cluster.wait(verdict, lambda: cluster.kubectl("describe", "pod", "second"))
    plugin.process.wait_for_log("waiting for the end of the pod default/first")
    assert "nodeName" not in cluster.pod("second")["spec"]
    assert cluster.wait_for_running("first")["restartCount"] == 0

    cluster.delete_pods("first", timeout=PROMPTLY)
    cluster.wait_for_running("second", timeout=PROMPTLY)
    assert "waiting for the end" not in plugin.process.log.partition("no longer withholding")[2]


def command(cluster, *arguments):
    return json.loads(cluster.lab("exec", *KUBEPLUG, *arguments, "--output=json").stdout)


def device_status(cluster, resource):
    (device,) = (each for each in command(cluster, "status")["devices"] if each["resource"] == resource)
    return device


def wait_for_event(cluster, reason, text):
    path = f"/api/v1/namespaces/default/events?fieldSelector=reason={reason}"
    cluster.wait(lambda: any(text in each["message"] for each in cluster.api("GET", path)["items"]))


def number_in(cluster, pod, path):
    result = cluster.in_pod(pod, f": < {path} && stat -c '%t %T' {path}")
    assert result.returncode == 0, result.stderr
    return os.makedev(*(int(part, 16) for part in result.stdout.split()))


# Never twice.


@pytest.mark.parametrize("api", Api)
def test_an_optional_node_that_appears_does_not_free_the_port(cluster, plugin, port, api):
    resource, modem = f"optional-{api}.test/port", port.with_name("cdc-wdm0")
    paths = [{"path": port, "mountPath": "/dev/port0"}, {"path": modem, "mountPath": "/dev/modem", "optional": True}]
    plugin.configure(ports(api, f"optional-{api}.test", paths=paths))
    plugin.start()
    hold(cluster, "first", api, resource)
    before = claims.published(cluster)

    make_node(modem, FULL)
    if api is Api.DRA:
        cluster.wait(lambda: claims.published(cluster) != before, lambda: plugin.process.log)
    else:
        cluster.wait(lambda: cluster.resource(resource)[0] == 2, lambda: plugin.process.log)
        assert cluster.resource(resource) == (2, 0)

    assert_second_waits_for_first(cluster, plugin, api, resource)
    assert [number_in(cluster, "second", path) for path in ("/dev/port0", "/dev/modem")] == [ZERO, FULL]


def test_a_new_domain_does_not_free_the_port_and_the_old_driver_lets_its_pod_end(cluster, plugin, port):
    def drivers():
        return {found["spec"]["driver"] for found in claims.slices(cluster)}

    plugin.configure(ports(Api.DRA, "old-domain.test", paths=[port]))
    plugin.start()
    hold(cluster, "first", Api.DRA, "old-domain.test/port")

    plugin.configure(ports(Api.DRA, "new-domain.test", paths=[port]))
    cluster.wait(lambda: drivers() == {"host.new-domain.test"}, lambda: plugin.process.log)

    assert_second_waits_for_first(cluster, plugin, Api.DRA, "new-domain.test/port")
    assert number_in(cluster, "second", port) == ZERO


def test_a_gpu_is_not_given_whole_while_a_pod_has_a_time_slice_of_it(cluster, plugin, root):
    gpu, machine = "nvidia.com/gpu", standin.Machine(root / "host", standin.build(root)).add_gpus(1)
    whole = {"version": "v1", "flags": {"plugin": {"deviceListStrategy": "envvar"}}}
    sharing = {"timeSlicing": {"renameByDefault": True, "resources": [{"name": gpu, "replicas": 2}]}}
    plugin.configure(whole | {"sharing": sharing})
    plugin.start("--host-root", machine.root, env=machine.environment)
    hold(cluster, "first", Api.DEVICE_PLUGIN, f"{gpu}.shared")

    plugin.configure(whole)
    cluster.wait(lambda: cluster.resource(gpu)[0] == 1, lambda: plugin.process.log)

    assert_second_waits_for_first(cluster, plugin, Api.DEVICE_PLUGIN, gpu)
    assert claims.environment(cluster, "second")["NVIDIA_VISIBLE_DEVICES"] == machine.uuids[0]


@pytest.mark.parametrize("api", Api)
def test_a_cordon_evicts_nobody_and_keeps_the_next_pod_waiting_over_a_kill(cluster, plugin, port, api):
    def wait_until_out_of_service():
        if api is Api.DRA:
            cluster.wait(lambda: "/cordoned" in str(claims.published(cluster)), lambda: plugin.process.log)
        else:
            cluster.wait_for_resource(resource, 1, allocatable=0)

    resource = f"cordon-{api}.test/port"
    plugin.configure(ports(api, f"cordon-{api}.test", paths=[port]))
    plugin.start("--events")
    hold(cluster, "first", api, resource)

    assert command(cluster, "cordon", port, "--reason=drops frames")["cordoned"]
    wait_for_event(cluster, "DeviceCordoned", f"host.cordon-{api}.test: now cordoned")
    plugin.process.send(signal.SIGKILL)
    plugin.start()
    plugin.process.wait_for_log(": registered")
    device = device_status(cluster, resource)
    assert (device["state"], device["reason"], device["holders"][0]["pod"]) == ("cordoned", "drops frames", "first")
    assert (number_in(cluster, "first", port), cluster.container_status("first")["restartCount"]) == (ZERO, 0)

    cluster.delete_pods("first", timeout=PROMPTLY)
    wait_until_out_of_service()
    ask(cluster, "second", api, resource)
    claims.wait_for_unschedulable(cluster, "second")
    assert not command(cluster, "uncordon", port)["cordoned"]
    cluster.wait_for_running("second", timeout=PROMPTLY)


# Switching APIs.


def test_a_pod_that_is_pending_when_the_driver_first_starts_runs_at_once(cluster, plugin, port):
    plugin.configure(ports(Api.DRA, "pending.test", paths=[port]))
    ask(cluster, "early", Api.DRA, "pending.test/port")
    claims.wait_for_unschedulable(cluster, "early")

    plugin.start()
    cluster.wait_for_running("early", timeout=PROMPTLY)
    # In the other order the pod is late only if the scheduler also beats the kubelet.
    steps = re.findall(r"host\.pending\.test: (registered|published)", plugin.process.log)
    assert steps[:2] == ["registered", "published"]


def test_a_pod_with_a_claim_ends_after_a_switch_to_the_device_plugin(cluster, plugin, port):
    resource = "switch.test/port"
    plugin.configure(ports(Api.DRA, "switch.test", paths=[port]))
    plugin.start()
    hold(cluster, "first", Api.DRA, resource)

    plugin.process.send(signal.SIGKILL)
    plugin.configure(ports(Api.DEVICE_PLUGIN, "switch.test", paths=[port]))
    plugin.start()
    cluster.wait(lambda: cluster.resource(resource)[0] == 1, lambda: plugin.process.log)

    assert_second_waits_for_first(cluster, plugin, Api.DEVICE_PLUGIN, resource)
    assert number_in(cluster, "second", port) == ZERO
    assert not claims.slices(cluster)


# A pod follows its device.

STICK = "/dev/zigbee"


def the_manuals_probe():
    (block,) = re.findall(
        r"```yaml\n(livenessProbe:.*?)```", (CHECKOUT / "docs/host-devices.md").read_text(), re.DOTALL
    )
    return yaml.safe_load(block)["livenessProbe"] | {"periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1}


def assert_the_probe_brings_the_present_node(cluster, api, resource, unplug, plug):
    """The stick is `ZERO` at first, and `plug` brings it back as `FULL`."""

    def wait_for_health(expected):
        cluster.wait(lambda: list(cluster.device_health("app").values()) == [expected], lambda: cluster.pod("app"))

    def stale():
        return [holder["stale"] for holder in device_status(cluster, resource)["holders"]]

    security = UNPRIVILEGED | {"capabilities": {"drop": ["ALL"], "add": ["MKNOD"]}}
    hold(cluster, "app", api, resource, livenessProbe=the_manuals_probe(), securityContext=security)
    unplug()
    wait_for_health("Unhealthy")
    plug()
    wait_for_health("Healthy")
    assert (number_in(cluster, "app", STICK), cluster.container_status("app")["restartCount"]) == (ZERO, 0)
    assert stale() == [True]
    for reason in ("DeviceLost", "DeviceHealthy") if api is Api.DRA else ():
        wait_for_event(cluster, reason, f"host.{resource.partition('/')[0]}: ")

    # The kernel would take the driver from behind the old number. No test may do that to this machine, and a pty does
    # not open outside devpts. So the container's node gets a number that has no driver.
    cluster.in_pod("app", f"mknod /dev/dead c 1 200 && mv /dev/dead {STICK}")
    assert cluster.wait_for_running("app", restarts=1, timeout=PROMPTLY)["restartCount"] == 1
    assert number_in(cluster, "app", STICK) == FULL
    assert stale() == [False]


@pytest.mark.parametrize("api", Api)
def test_the_probe_gives_a_pod_its_usb_stick_on_another_tty(cluster, plugin, tmp_path, api):
    machine = Machine(tmp_path)

    def plug(name, number):
        """The runtime looks in the node's own /dev, so the stick's ttys are nodes that every machine has."""
        machine.plug("1-1", "10c4:ea60", "ZIGBEE", nodes=[("tty", name)])
        make_node(machine.path(f"/dev/{name}"), number)

    plug("zero", ZERO)
    stick = {"vendor": "10c4", "product": "ea60", "node": "tty", "mountPath": STICK}
    plugin.configure(ports(api, f"replug-{api}.test", usb=[stick]))
    plugin.start("--host-root", tmp_path)
    assert_the_probe_brings_the_present_node(
        cluster, api, f"replug-{api}.test/port", lambda: machine.unplug("1-1"), lambda: plug("full", FULL)
    )


def test_the_probe_gives_a_claim_the_node_that_its_by_id_link_leads_to_now(cluster, plugin, port):
    def unplug():
        link.unlink()
        port.unlink()

    def plug():
        link.symlink_to(make_node(port.with_name("ttyUSB1"), FULL))

    (link := port.with_name("usb-zigbee-if00")).symlink_to(port)
    plugin.configure(ports(Api.DRA, "by-id.test", paths=[{"path": link, "mountPath": STICK}]))
    plugin.start()
    assert_the_probe_brings_the_present_node(cluster, Api.DRA, "by-id.test/port", unplug, plug)
