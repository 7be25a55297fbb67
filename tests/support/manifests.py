from kubeplug.node.controlplane.applied import AppliedObjects
from kubeplug.node.manifests.files import parse_manifests


def parse_pod(content, source):
    """The one Pod of a file, as a node with nothing else would take it."""
    manifests = parse_manifests(content, source)
    (pod,) = manifests.pods
    return AppliedObjects().plus(manifests).resolve(pod)
