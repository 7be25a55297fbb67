"""What keeps a pod from a node, devices apart: selectors, affinity and taints."""

from kubeplug.cluster.api import Object
from kubeplug.fleet.objects import NodeSummary, required_nodes, taint_text
from kubeplug.scheduling.taints import untolerated

_CONDITIONS = {
    "node.kubernetes.io/unschedulable": ("the node is cordoned", "Run `kubectl uncordon NODE`."),
    "node.kubernetes.io/not-ready": ("the node is not ready", "See `kubectl describe node NODE`."),
    "node.kubernetes.io/unreachable": ("the node is unreachable", "See `kubectl describe node NODE`."),
}


def obstacle(spec: Object, node: NodeSummary) -> tuple[str, str] | None:
    """The first thing in the way of a pod with this `spec`, and what would help."""
    for key, value in spec.get("nodeSelector", {}).items():
        if node.labels.get(key) != value:
            return f"the pod's nodeSelector wants {key}={value}", "Change the nodeSelector, or label the node."
    if not matches(required_nodes(spec), node):
        return "the pod's node affinity does not match", "Change the affinity, or label the node."
    for taint in untolerated(node.taints, spec.get("tolerations", ())):
        text = taint_text(taint) + f":{taint['effect']}"
        otherwise = f"the pod does not tolerate the taint {text}", "Give the pod a toleration, or remove the taint."
        return _CONDITIONS.get(taint["key"], otherwise)
    return None


def matches(selector: Object | None, node: NodeSummary) -> bool:
    """Whether a NodeSelector, if there is one, has the node."""

    def satisfied(term: Object) -> bool:
        results = [
            *(_holds(rule, node.labels.get(rule["key"])) for rule in term.get("matchExpressions", ())),
            *(_holds(rule, node.name) for rule in term.get("matchFields", ())),
        ]
        return bool(results) and all(results)

    return selector is None or any(map(satisfied, selector.get("nodeSelectorTerms", ())))


def _holds(rule: Object, value: str | None) -> bool:
    values: list[str] = rule.get("values") or []
    kind: str = rule["operator"]
    if kind in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except ValueError:
            return False
        return difference > 0 if kind == "Gt" else difference < 0
    if kind in ("In", "NotIn"):
        return (value in values) == (kind == "In")
    return (value is not None) == (kind == "Exists")
