"""What the manual promises of objects that no exported class describes, found on running ones."""

import asyncio
import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from unittest.mock import patch

from kubeplug.drivers.nvidia import Nvidia
from kubeplug.drivers.simulated import Simulated
from kubeplug.node import Node, PodError
from kubeplug.testing import StubPlugin, SyncNode
from tests.node.dra.stub import DraStub

_SIMULATED = {
    "count": 2,
    "resource": "example.com/x",
    "replicas": 2,
    "numa_nodes": 2,
    "overrides": "/nonexistent",
    "partitions": 2,
    "shareable": True,
}
_NVIDIA = {
    "MIG_STRATEGY": "mixed",
    "FAIL_ON_INIT_ERROR": "false",
    "DEVICE_DISCOVERY_STRATEGY": "nvml",
    "DEVICE_LIST_STRATEGY": "cdi-cri",
    "DEVICE_ID_STRATEGY": "index",
    "SHARED_DEVICES_ALLOCATION_POLICY": "packed",
    "CDI_ANNOTATION_PREFIX": "example.com/",
    **dict.fromkeys(["GDS_ENABLED", "MOFED_ENABLED", "GDRCOPY_ENABLED", "PASS_DEVICE_SPECS"], "true"),
    **dict.fromkeys(["NVIDIA_DRIVER_ROOT", "NVIDIA_DEV_ROOT", "NVIDIA_CDI_HOOK_PATH", "NVIDIA_CTK_PATH"], "/other"),
    **dict.fromkeys(["DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT"], "/other"),
}
_UNDER_THE_ROOT = "device-plugins/kubelet.sock plugins_registry plugins cdi pod-resources/kubelet.sock"


def _having(name, owner, members):
    return [(f"{name}.{member}", getattr(owner, member)) for member in members.split() if hasattr(owner, member)]


async def _device_plugin_members(root):
    async with Node(root) as node, StubPlugin(root) as stub:
        await node.wait_for_allocatable(stub.resource)
        try:
            await node.admit({stub.resource: 99})
        except PodError as error:
            found = _having("kubeplug.node.PodError()", error, "pod")
        registration = "request time accepted connected ended options lists call drop"
        return [
            *found,
            *_having("kubeplug.node.Node()", node, "cluster root kubelet_started_at"),
            *_having("kubeplug.node.Node().registrations[]", node.registrations[0], registration),
            *_having("kubeplug.node.Node().endpoint()", node.endpoint(stub.resource), registration),
            *((f"file {path}", None) for path in _UNDER_THE_ROOT.split() if Path(root, path).exists()),
        ]


async def _dra_members(root):
    async with Node(root) as node, AsyncExitStack() as stack:
        stub = DraStub(Path(root))
        stack.push_async_callback(stub.stop)
        stub.report(a="Healthy")
        await stub.start()
        await node.wait_for(lambda: node.dra_registrations and node.dra_registrations[0].health_reports)
        endpoint = node.dra_endpoint(stub.name)
        name, members = "kubeplug.node.Node().dra_endpoint()", "get_info service health_service health_reports"
        return [
            *_having(name, endpoint, f"{members} prepare unprepare drop"),
            *_having(f"{name}.get_info", endpoint.get_info, "reply seconds"),
            *_having(f"{name}.health_reports[]", endpoint.health_reports[0], "time service message"),
            *_having("kubeplug.node.Node().dra_registrations[]", node.dra_registrations[0], members),
        ]


def documented_members():
    """Pairs of a name and its value."""
    for members in _device_plugin_members, _dra_members:
        with tempfile.TemporaryDirectory(prefix="kp") as root:
            yield from asyncio.run(members(root))
    with SyncNode() as fixture:
        yield from _having("kubeplug.testing.SyncNode()", fixture, "root timeout")
    for key, value in _SIMULATED.items():
        yield f"kubeplug.drivers.simulated.Simulated({key})", Simulated(**{key: value})


def nvidia_variables():
    """Those that change the driver's options."""

    def options(environment):
        with patch.dict(os.environ, environment, clear=True):
            return Nvidia().options

    return [f"nvidia ${name}" for name, value in _NVIDIA.items() if options({name: value}) != options({})]
