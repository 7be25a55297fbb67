"""What the scenarios share. They run inside the guest, and print what a kubelet saw."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager

from kubeplug import Api
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

log = logging.getLogger("scenario")

PATIENCE = 300
"""Seconds for each wait. An emulated CPU on a loaded machine is a hundred times slower than a real one."""
NEVER = 3600
"""As the time between safety scans, so that a change can only have been noticed by an event or a poll."""

scenario = None


def report(step, **seen):
    log.info("%s: %s", scenario, step)
    print(json.dumps([scenario, step, seen]), file=sys.__stdout__, flush=True)


async def run(*command, stdin=None, env=None, check=True):
    """Runs a program while the driver goes on, and returns the finished process."""
    result = await asyncio.to_thread(
        subprocess.run,
        [str(word) for word in command],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert not check or result.returncode == 0, result
    return result


async def qmp(command, **arguments):
    await run("qmp", command, json.dumps(arguments))


async def write(path, value):
    """A write to sysfs returns only when the kernel has done the work."""
    await asyncio.to_thread(path.write_text, str(value))


async def eventually(condition, explain=None):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out: {explain() if explain else condition.__qualname__}"
        await asyncio.sleep(0.05)
    return result


def with_only(nodes, *command):
    """Returns a command line for which /dev has only /dev/null and a grant's nodes, as in a container."""
    script = ["mount -t tmpfs dev /dev", "mknod /dev/null c 1 3"]
    for node in nodes:
        number = os.stat(node.host_path).st_rdev
        script.append(f"mkdir -p {os.path.dirname(node.container_path)}")
        script.append(f"mknod {node.container_path} c {os.major(number)} {os.minor(number)}")
    return "unshare", "--mount", "sh", "-ec", "; ".join([*script, 'exec "$@"']), "sh", *command


@contextmanager
def network_namespace(name):
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        yield f"/run/netns/{name}"
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def configured(directory, config, **flags):
    """Returns the drivers of a config file."""
    (path := directory / "config.json").write_text(json.dumps(config))
    return [driver for driver, _ in load_drivers(load_settings(Flags(config=path, **flags))).drivers]


@asynccontextmanager
async def running_kubelet(root):
    async with Kubelet(root) as kubelet:
        yield await kubelet.start(pod_resources=True)


@asynccontextmanager
async def serving(kubelet, *drivers):
    """Gives the drivers' inventories."""
    for driver in drivers:
        driver.rescan_interval = NEVER
    served = [(driver, Api.DEVICE_PLUGIN) for driver in drivers]
    async with serve_drivers(served, KubeletPaths.under(kubelet.root)) as running:
        yield running.inventories


@contextmanager
def as_in_a_pod(kubelet, config):
    """Runs `kubeplug run` with the host's /sys, in a network namespace that hears none of the host's link events."""
    flags = "--config", config, "--plugin-directory", kubelet.directory
    with Process("unshare", "--net", *KUBEPLUG, "run", *flags) as process:
        yield process


def health(kubelet, resource):
    """The newest list, which is empty for a resource that is not registered."""
    plugin = kubelet.live(resource)
    return plugin.health if plugin else {}


def healthy(kubelet, resource):
    return sorted(id for id, state in health(kubelet, resource).items() if state == "Healthy")


async def until_healthy(kubelet, resource, ids):
    """Waits until just these IDs are."""
    await eventually(lambda: healthy(kubelet, resource) == sorted(ids), lambda: (resource, health(kubelet, resource)))


async def until_gone(kubelet, *resources):
    """Waits until they list nothing, which they may do only after a moment of being Unhealthy."""
    await eventually(lambda: not any(health(kubelet, resource) for resource in resources))


def messages(inventory, resource):
    return {device.id: device.message for device in inventory.snapshot.value.devices if device.resource == resource}
