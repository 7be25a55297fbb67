"""The kubelet's side of the sockets, in a process that needs no cluster and no root."""

from kubeplug.node.node import Node, WaitTimeout
from kubeplug.node.pods import (
    ClaimUse,
    Container,
    ContainerSpec,
    HeldDevice,
    Phase,
    Pod,
    PodClaim,
    PodError,
    PodSpec,
    Role,
)
from kubeplug.node.releases import Timers
from kubeplug.node.timeline import Call, Event
from kubeplug.scheduling.claims import Constraint, Request, Unschedulable

__all__ = [
    "Call",
    "ClaimUse",
    "Constraint",
    "Container",
    "ContainerSpec",
    "Event",
    "HeldDevice",
    "Node",
    "Phase",
    "Pod",
    "PodClaim",
    "PodError",
    "PodSpec",
    "Request",
    "Role",
    "Timers",
    "Unschedulable",
    "WaitTimeout",
]
