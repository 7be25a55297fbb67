"""The `Cluster` contract, on a real API server."""

import asyncio
import socket
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import pytest

from kubeplug.cluster.api import RESOURCE_CLAIMS, RESOURCE_SLICES, Conflict, Expired, Kind, NotServed
from kubeplug.cluster.http import connect
from kubeplug.node.controlplane.validation import Features
from tests.cluster.harness import MINOR
from tests.cluster_api.contract import Contract, a_slice
from tests.support.proxy import Proxy

SERVICE_ACCOUNTS = Kind("ServiceAccount", "serviceaccounts", namespaced=True)
DEFINITIONS = Kind("CustomResourceDefinition", "customresourcedefinitions", "apiextensions.k8s.io")


@pytest.fixture
async def kubeconfig(shared_cluster, tmp_path):
    """The lab has its own network, so a port here leads to its API socket."""
    proxy = Proxy(partial(asyncio.open_unix_connection, shared_cluster.directory / "api.sock"))
    async with proxy.serving(socket.create_server(("127.0.0.1", 0)), tmp_path / "kubeconfig", {}):
        yield tmp_path / "kubeconfig"


class TestContract(Contract):
    @pytest.fixture
    def features(self):
        return Features(counters_apart=MINOR >= 35)

    @pytest.fixture
    async def api(self, kubeconfig):
        async with connect(kubeconfig) as api:
            yield api

    async def pod(self, api, node, name):
        with suppress(Conflict):  # The controller may have made it by now.
            await api.create(SERVICE_ACCOUNTS, {"metadata": {"name": "default", "namespace": node}})
        return await super().pod(api, node, name)

    @pytest.mark.parametrize("version", ["v1beta2", "v1beta1"])
    async def test_older_versions_give_the_same_objects(self, api, kubeconfig, node, version):
        device = {"name": "d", "attributes": {"a": {"int": 1}}, "taints": [{"key": "k", "effect": "NoSchedule"}]}
        exactly = {"deviceClassName": "any", "allocationMode": "ExactCount", "count": 2}
        requests = [{"name": "a", "exactly": exactly}, {"name": "b", "firstAvailable": [{"name": "c", **exactly}]}]
        claim = {"metadata": {"name": "c", "namespace": node}, "spec": {"devices": {"requests": requests}}}
        async with connect(kubeconfig) as old:
            for kind, body in (RESOURCE_SLICES, a_slice(node, device)), (RESOURCE_CLAIMS, claim):
                old._versions[kind] = version
                created = await old.create(kind, body)
                stored = await api.get(kind, body["metadata"]["name"], namespace=node)
                assert created["spec"] == stored["spec"]
                assert stored["metadata"]["managedFields"][0]["apiVersion"] == f"resource.k8s.io/{version}"
        assert stored["spec"] == claim["spec"]

    async def test_a_version_that_is_not_served_is_skipped(self, api, node):
        await api.create(replace(RESOURCE_SLICES, versions=("v9", "v1")), a_slice(node))
        with pytest.raises(NotServed, match=r"none of resource\.k8s\.io/v9"):
            await api.get(replace(RESOURCE_SLICES, versions=("v9",)), f"{node}-a")

    async def test_a_watch_from_before_the_servers_memory_expires(self, api, shared_cluster):
        """On a new kind, since the server may remember its own from the very first version."""
        relics = Kind("Relic", "relics", "example.com")
        served = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        names = {"kind": relics.name, "plural": relics.plural}
        spec = {"group": relics.group, "scope": "Cluster", "names": names, "versions": [served]}
        await api.create(DEFINITIONS, {"metadata": {"name": str(relics)}, "spec": spec})
        shared_cluster.wait(lambda: shared_cluster.lab("exec", "kubectl", "get", relics, check=False).returncode == 0)
        async with aclosing(api.watch(relics, "1")) as watch:
            with pytest.raises(Expired):
                await anext(watch)
