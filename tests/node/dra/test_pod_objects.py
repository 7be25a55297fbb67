"""The Pod objects that drivers read, in memory and on a real API server."""

from contextlib import AsyncExitStack

import pytest

from kubeplug.cluster.api import PODS, RESOURCE_CLAIMS
from kubeplug.cluster.http import connect
from kubeplug.node import ClaimUse, ContainerSpec, Node, PodClaim, PodSpec, Request, Role
from kubeplug.node.api_server import private_api_server
from kubeplug.node.pods import ClaimSpec
from tests.cluster.harness import PROGRAMS
from tests.node.dra.conftest import QUICK


@pytest.fixture(params=["memory", pytest.param("real", marks=pytest.mark.cluster)])
async def node(request, rig, monkeypatch):
    async with AsyncExitStack() as stack:
        cluster = None
        if request.param == "real":
            monkeypatch.setenv("KUBEBUILDER_ASSETS", str(PROGRAMS))
            cluster = await stack.enter_async_context(connect(await stack.enter_async_context(private_api_server())))
        rig.node = await stack.enter_async_context(Node(rig.root, timers=QUICK, cluster=cluster))
        await rig.stub()
        yield rig.node


async def get(node, kind, name):
    return await node.cluster.get(kind, name, namespace="default")


async def test_a_pod_is_on_the_server_with_its_claims_until_it_ends(node):
    await node.create_claim("shared", Request())
    claims = [PodClaim("common", "shared"), PodClaim("own", spec=ClaimSpec([Request(name="one")]))]
    containers = [
        ContainerSpec("side", role=Role.SIDECAR, claims=[ClaimUse("common")]),
        ContainerSpec("app", claims=[ClaimUse("common"), ClaimUse("own", "one")]),
    ]
    pod = await node.admit(PodSpec(containers, claims=claims), "p")

    found = await get(node, PODS, "p")
    spec, (generated,) = found["spec"], found["status"]["resourceClaimStatuses"]
    assert (found["metadata"]["uid"], spec["nodeName"], generated["name"]) == (pod.uid, "kubeplug", "own")
    assert spec["resourceClaims"] == [
        {"name": "common", "resourceClaimName": "shared"},
        {"name": "own", "resourceClaimTemplateName": "own"},
    ]
    assert spec["initContainers"][0]["restartPolicy"] == "Always"
    assert spec["containers"][0]["resources"]["claims"] == [{"name": "common"}, {"name": "own", "request": "one"}]
    own, shared = [await get(node, RESOURCE_CLAIMS, name) for name in (generated["resourceClaimName"], "shared")]
    assert own["metadata"]["annotations"] == {"resource.kubernetes.io/pod-claim-name": "own"}
    (owner,) = own["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["name"], owner["uid"], owner["controller"]) == ("Pod", "p", pod.uid, True)
    assert "ownerReferences" not in shared["metadata"]
    assert shared["status"]["reservedFor"] == [{"resource": "pods", "name": "p", "uid": pod.uid}]

    await node.delete(pod)
    assert (await node.cluster.list(PODS)).items == []


async def test_limits_stay_in_the_pod_and_its_status_maps_them_to_requests(node):
    await node.admit(PodSpec([ContainerSpec(name, {"example.com/stub": 1}) for name in "ab"]), "p")
    found = await get(node, PODS, "p")
    assert "resourceClaims" not in found["spec"]
    assert found["spec"]["containers"][1]["resources"]["limits"] == {"example.com/stub": "1"}
    assert found["status"]["extendedResourceClaimStatus"] == {
        "resourceClaimName": "p-devices",
        "requestMappings": [
            {"containerName": "a", "resourceName": "example.com/stub", "requestName": "request-0"},
            {"containerName": "b", "resourceName": "example.com/stub", "requestName": "request-1"},
        ],
    }
    claim = await get(node, RESOURCE_CLAIMS, "p-devices")
    assert claim["metadata"]["annotations"] == {"resource.kubernetes.io/extended-resource-claim": "true"}


@pytest.mark.parametrize(("its_node", "replaced"), [("kubeplug", True), ("another", False)])
async def test_a_pod_of_the_same_name_is_replaced_only_if_this_node_left_it(rig, its_node, replaced):
    node = await rig.start()
    await rig.stub()
    await node.cluster.create(PODS, {"metadata": {"name": "p", "namespace": "default"}, "spec": {"nodeName": its_node}})
    pod = await node.admit(Request(), "p")
    assert ((await get(node, PODS, "p"))["metadata"]["uid"] == pod.uid) == replaced
    assert any("without a Pod object" in event.message for event in node.events) != replaced
    await node.delete(pod)
    assert len(node.cluster.objects(PODS)) == (0 if replaced else 1)


async def test_a_node_takes_its_pods_with_it(root):
    async with Node(root) as node:
        pod = node.submit(Request())
        await node.wait_for_pods()
        assert [found["metadata"]["uid"] for found in node.cluster.objects(PODS)] == [pod.uid]
    assert node.cluster.objects(PODS) == []
