"""How kubelets differ, and how long they wait. No other module knows a version number."""

import math
import re
from dataclasses import dataclass, replace

from kubeplug.errors import ConfigError
from kubeplug.node.controlplane.validation import Features


@dataclass(frozen=True, kw_only=True)
class Release:
    version: str
    wipes_regular_files: bool
    """At start it deletes plain files in the device plugin directory, and not only sockets."""
    tracks_connections_by_path: bool
    """Otherwise by resource name alone, so the end of an old stream closes the newer connection."""
    retries_incomplete_registration: bool
    """The plugin manager undoes and retries a registration whose handler or whose last call failed."""
    serves_pod_resources_get: bool
    lists_failed_pods: bool
    """In PodResources."""

    # DRA.
    api_features: Features
    """All that its API server has, with the feature gates on."""
    dra_services: tuple[str, ...]
    keeps_several_endpoints: bool
    """For one driver. Otherwise a new one replaces the old, and the end of either unregisters the driver."""
    delays_wiping: bool
    wipes_when_disconnected: bool
    """Otherwise only a driver that has unregistered loses its slices."""
    health_services: tuple[str, ...]
    """Best first."""
    watches_health_unasked: bool
    """It opens the stream whether or not the driver advertises it, and again after UNIMPLEMENTED."""
    reads_health_timeouts: bool
    shows_health_messages: bool
    shows_health_of_renamed_claims: bool
    """Otherwise only of a claim whose name in the pod is that of the ResourceClaim."""
    filters_status_by_request: bool
    """Otherwise a container that names one request is shown the health of the whole claim."""
    knows_share_ids: bool
    appends_repeated_prepares: bool
    """A second answer for a claim adds its devices again, and does not replace the first."""
    lists_claims: bool
    """In PodResources."""
    serves_limits_by_class: bool
    """Otherwise a limit of `deviceclass.resource.kubernetes.io/NAME` is accepted, and gives no device."""
    reuses_devices_for_init_containers: bool
    """Where DRA serves their limits. Otherwise each has devices of its own for as long as the pod."""
    pre_starts_dra_limits: bool
    """At a container's start, the device manager takes a limit that DRA serves for its own if it knows the name."""


_MINORS = range(32, 38)
_HEALTH_SERVICES = {"v1.DRAResourceHealth": 37, "v1alpha1.DRAResourceHealth": 34}
_GATES_THAT_ARE_OFF = {
    "DynamicResourceAllocation": range(32, 34),
    "DRAAdminAccess": range(32, 34),
    "DRAPrioritizedList": range(33, 34),
    "DRAPartitionableDevices": range(33, 36),
    "DRADeviceTaints": range(33, 36),
    "DRADeviceTaintRules": range(35, 37),
    "DRAConsumableCapacity": range(34, 36),
    "DRAExtendedResource": range(34, 36),
}


def _release(minor: int) -> Release:
    return Release(
        version=f"1.{minor}",
        wipes_regular_files=minor <= 32,
        tracks_connections_by_path=minor >= 37,
        retries_incomplete_registration=minor >= 36,
        serves_pod_resources_get=minor >= 34,
        lists_failed_pods=minor <= 33,
        api_features=Features(
            taints=minor >= 33, counters=minor >= 33, consumable_capacity=minor >= 34, counters_apart=minor >= 35
        ),
        dra_services=("v1.DRAPlugin", "v1beta1.DRAPlugin") if minor >= 34 else ("v1beta1.DRAPlugin",),
        keeps_several_endpoints=minor >= 33,
        delays_wiping=minor >= 33,
        wipes_when_disconnected=minor >= 34,
        health_services=tuple(name for name, since in _HEALTH_SERVICES.items() if minor >= since),
        watches_health_unasked=34 <= minor <= 36,
        reads_health_timeouts=minor >= 35,
        shows_health_messages=minor >= 36,
        shows_health_of_renamed_claims=minor >= 35,
        filters_status_by_request=minor >= 35,
        knows_share_ids=minor >= 35,
        appends_repeated_prepares=minor <= 36,
        lists_claims=minor >= 34,
        serves_limits_by_class=minor >= 35,
        reuses_devices_for_init_containers=minor >= 35,
        pre_starts_dra_limits=34 <= minor <= 37,  # kubernetes#141426 mends it.
    )


RELEASES = {release.version: release for release in map(_release, _MINORS)}
OLDEST, *_, NEWEST = RELEASES


def find_release(version: str) -> Release:
    """Takes `1.34`, and also what `kubectl get nodes` prints, such as `v1.34.3+k3s1`."""
    match = re.fullmatch(r"v?(\d+\.\d+)(\.\d+([-+].*)?)?", str(version).strip())
    if match is None or match[1] not in RELEASES:
        raise ConfigError(f"the kubelet version {version!r} is unknown; use one of {', '.join(RELEASES)}")
    return RELEASES[match[1]]


def api_server_gates(version: str) -> list[str]:
    """The feature gates that give a kube-apiserver of this version, such as `v1.34`, all that it has of DRA."""
    if (minor := int(version.partition(".")[2])) < _MINORS.start:
        raise ConfigError(f"the kube-apiserver is {version}; DRA needs {OLDEST} or later")
    return [gate for gate, minors in _GATES_THAT_ARE_OFF.items() if minor in minors]


@dataclass(frozen=True, kw_only=True)
class Timers:
    """In seconds. The defaults are the real kubelet's."""

    # Pauses.
    grace: float = 300.0
    """From a plugin's end until its capacity is dropped."""
    first_backoff: float = 0.5
    longest_backoff: float = 122.0
    pod_retry: float = 10.0
    pod_resync: float = 60.0
    """Until a failed prepare is tried again. A driver's registration also prompts that, unlike in the kubelet."""
    wipe_delay: float = 30.0
    """From a DRA driver's end until its ResourceSlices are deleted."""
    health_reopen: float = 5.0
    claim_clean_up: float = 60.0
    """Between attempts to unprepare the claims of pods that are gone."""
    toleration_second: float = 1.0
    """The length of one of a claim's `tolerationSeconds`."""

    # Deadlines that a plugin must meet.
    dial: float = 10.0
    get_info: float = 1.0
    notify: float = 5.0
    pre_start: float = 30.0
    prepare: float = 45.0
    """Also for unprepare."""
    health_lease: float = 30.0
    """How long a health report counts, unless it says otherwise."""
    admission_delay: float = 0.9
    """From the creation of `kubelet.sock` until the node's pods are admitted again."""
    admission_turn: float = 1.0
    """How long one pod's admission may hold up the next. The real kubelet has no such limit."""

    def scaled(self, factor: float) -> "Timers":
        """Scales the pauses. Deadlines stay, since a plugin does not get faster along with them."""
        if not (math.isfinite(factor) and factor > 0):
            raise ConfigError(f"the time scale is {factor}; use a number above 0, such as 0.01")
        return replace(self, **{name: getattr(self, name) * factor for name in _PAUSES})


_PAUSES = (
    "grace",
    "first_backoff",
    "longest_backoff",
    "pod_retry",
    "pod_resync",
    "wipe_delay",
    "health_reopen",
    "claim_clean_up",
    "toleration_second",
)
