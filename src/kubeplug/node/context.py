"""What every part of a kubelet is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kubeplug.cluster.api import Cluster
from kubeplug.node.controlplane.slices import Slices
from kubeplug.node.kubelet.devicemanager.topology import TopologyPolicy
from kubeplug.node.layout import Layout
from kubeplug.node.releases import Release, Timers
from kubeplug.node.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Context:
    layout: Layout
    release: Release
    timers: Timers
    topology_policy: TopologyPolicy
    timeline: Timeline
    cluster: Cluster
    node_name: str
    slices: Slices
    cdi_directories: Sequence[Path]
    """A later one beats an earlier one."""
    resources: set[str] = field(default_factory=set)
    """Those that the node's status names. As in Kubernetes, a name is never taken off it."""
