"""The node's settings and shared state, which the control plane and each run of the kubelet are given."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kubeplug.cluster.api import Cluster
from kubeplug.node.controlplane.slices import Slices
from kubeplug.node.kubelet.devicemanager.topology import TopologyPolicy
from kubeplug.node.layout import Layout
from kubeplug.node.releases import Release, Timers
from kubeplug.node.timeline import KEPT, Timeline

if TYPE_CHECKING:
    from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
    from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint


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
    registrations: deque["Endpoint"] = field(default_factory=lambda: deque(maxlen=KEPT // 4))
    dra_registrations: deque["DraEndpoint"] = field(default_factory=lambda: deque(maxlen=KEPT // 4))
