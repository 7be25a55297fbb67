"""What the chart's admission policies let a pod's token do to Nodes and claims. Its writes are all dry runs."""

import json
from functools import partial

from kubeplug.model.labels import MOST_LABELS, format_labels, join_labels
from kubeplug.plugin.labels.node import relabelled
from tests.cluster import claims
from tests.cluster.harness import MINOR, NODE
from tests.cluster.release import NAMESPACE

ANNOTATION = "labels.kubeplug/kube-system.kubeplug"


def token_of(cluster, pod):
    binding = "--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"
    return cluster.kubectl("-n", NAMESPACE, "create", "token", "kubeplug", *binding).strip()


def check_that_it_keeps_to_its_own_labels(cluster, token):
    def refusal(name=NODE, labels=None, listed=None, spec=None, **metadata):
        """`labels` are laid over the Node's, where None removes one. `listed` are added to our annotation."""

        def edit(node):
            old = node["metadata"]
            text = old.get("annotations", {}).get(ANNOTATION, "") + format_labels({"a.test": listed or {}})
            new = {
                "annotations": old.get("annotations", {}) | {ANNOTATION: text} | metadata.get("annotations", {}),
                "labels": {key: value for key, value in (old.get("labels", {}) | (labels or {})).items() if value},
            }
            return node | {"metadata": old | metadata | new, "spec": node["spec"] | (spec or {})}

        return replace(name, edit)

    def replace(name, edit):
        path = f"/api/v1/nodes/{name}"
        words = "kubectl", f"--token={token}", "replace", "--raw", f"{path}?dryRun=All", "-f-"
        while True:  # Controllers write Nodes too.
            result = cluster.lab("exec", *words, stdin=json.dumps(edit(cluster.api("GET", path))), check=False)
            if "(Conflict)" not in result.stderr:
                return result.stderr

    def with_most(node, letter):
        many = {f"{'d' * 50}.test/{number}": letter * 63 for number in range(MOST_LABELS)}
        return relabelled(node, ANNOTATION, lambda _: join_labels([("a.test", many)]))[0]

    def setting(name, value="x"):
        return {"labels": {name: value}, "listed": {name: value}}

    cluster.api("POST", "/api/v1/nodes", {"metadata": {"name": "elsewhere"}, "spec": {"unschedulable": True}})
    cluster.api("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"team.test/owner": "them"}}})
    theirs = {f"feature.node.kubernetes.io/cpu-{number}": "true" for number in range(500)}
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": "gone", "uid": "1"}
    try:
        assert refusal(**setting("intel.feature.node.kubernetes.io/gpu")) == ""
        for change, message in [
            ({"name": "elsewhere", **setting("a.test/b")}, "may label only that node"),
            ({"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}, "nothing of a Node but its labels"),
            ({"spec": {"unschedulable": True}}, "nothing of a Node but its labels"),
            ({"annotations": {"a.test/b": "c"}}, "nothing of a Node but its labels"),
            ({"finalizers": ["a.test/b"]}, "nothing of a Node but its labels"),
            ({"ownerReferences": [owner]}, "nothing of a Node but its labels"),
            (setting("node-role.kubernetes.io/control-plane"), "Kubernetes reserves"),
            ({"labels": {"kubernetes.io/os": None}}, "Kubernetes reserves"),
            ({"labels": {"a.test/b": "unlisted"}}, "lists in its annotation"),
            (setting("team.test/owner"), "somebody else has set"),
            (setting("team.test/owner", "them"), "somebody else has set"),
            ({"labels": {"team.test/owner": None}}, "somebody else has set"),
        ]:
            assert message in (stderr := refusal(**change)), (change, stderr)

        # Replacing the most labels that kubeplug writes must be within the API server's budget for a policy.
        # It is tried on another Node, since on its own, kubeplug would undo the first half.
        cluster.api("POST", "/api/v1/nodes", with_most({"metadata": {"name": "full", "labels": theirs}}, "a"))
        bound = "--bound-object-kind=Node", "--bound-object-name=full"
        token = cluster.kubectl("-n", NAMESPACE, "create", "token", "kubeplug", *bound).strip()
        for letter in "a", "b":
            assert not (stderr := replace("full", partial(with_most, letter=letter))), stderr
    finally:
        for name in "elsewhere", "full":
            cluster.api("DELETE", f"/api/v1/nodes/{name}")
        cluster.api("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {"team.test/owner": None}}})


def check_that_it_keeps_to_its_own_device_status(cluster, token, claim, driver):
    def refusal(name, **patch):
        words = "kubectl", f"--token={token}", "patch", "resourceclaim", name, "--subresource=status", "--type=merge"
        result = cluster.lab("exec", *words, "--dry-run=server", "-ojson", "-p", json.dumps(patch), check=False)
        assert "smuggled" not in result.stdout
        return result.stderr

    def status_of(pool):
        return {"devices": [{"driver": driver, "pool": pool, "device": "part", "data": {"a": 1}}]}

    # kubectl reads before it patches, which kubeplug does not.
    cluster.kubectl("create", "role", "read-status", "--verb=get", "--resource=resourceclaims/status")
    account = f"--serviceaccount={NAMESPACE}:kubeplug"
    cluster.kubectl("create", "rolebinding", "read-status", "--role=read-status", account)
    cluster.wait(lambda: not refusal(claim, status={}), lambda: refusal(claim, status={}), timeout=20)

    assert not (stderr := refusal(claim, status=status_of(NODE), metadata={"labels": {"smuggled": "a"}})), stderr
    guard = 'resource="resourceclaims/binding"' if MINOR >= 36 else "only status.devices"  # The server's, or ours.
    assert guard in (stderr := refusal(claim, status={"reservedFor": None})), stderr
    for name, pool, node in ("far", "elsewhere", "elsewhere"), ("odd", NODE, "elsewhere"), ("other", "fabric", NODE):
        claims.create_claim(cluster, name, claims.request("a.test/b"))
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        results = [{"request": "device", "driver": driver, "pool": pool, "device": "part"}]
        allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}}
        cluster.api("PATCH", claims.claim_path(cluster, f"{name}/status"), {"status": {"allocation": allocation}})
        guard_of_node = "arbitrary-node:patch" if MINOR >= 36 and node != NODE else "only on devices of that node"
        assert guard_of_node in (stderr := refusal(name, status=status_of(pool))), stderr
    assert guard in (stderr := refusal("far", status={"allocation": None})), stderr
    cluster.kubectl("delete", "role,rolebinding", "read-status")
