"""Learns which optional fields the API server keeps, before a slice that depends on them is published."""

from dataclasses import dataclass

from kubeplug.cluster.api import RESOURCE_SLICES, Cluster, Invalid, Object
from kubeplug.model.device import Health
from kubeplug.plugin.dra.pool import Pool


@dataclass(frozen=True)
class ServerFeatures:
    """Which fields the API server keeps."""

    taints: bool = True
    sharing: bool = True
    counters: bool = True
    counters_apart: bool = True
    """From 1.35, counter sets need slices of their own. Before, they must be in their devices' slice."""


def needs_optional_fields(pool: Pool) -> bool:
    devices = (entry.device for name, entry in pool.catalog.entries.items() if name not in pool.withheld)
    return any(d.taints or d.counters or d.shareable or d.health is not Health.HEALTHY for d in devices)


async def probe(cluster: Cluster, driver: str, node: str) -> ServerFeatures:
    """Asks the server to store the fields, as a dry run, since it drops those of a gate that is off without a word."""
    counters = {"probe": {"value": "1"}}
    device = {
        "name": "probe",
        "taints": [{"key": "probe", "effect": "NoSchedule"}],
        "allowMultipleAllocations": True,
        "consumesCounters": [{"counterSet": "probe", "counters": counters}],
    }

    async def kept(**more: object) -> Object:
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": [device], **more}
        body = {"metadata": {"generateName": "probe-"}, "spec": spec}
        stored: Object = (await cluster.create(RESOURCE_SLICES, body, dry_run=True))["spec"]["devices"][0]
        return stored

    try:
        stored, apart = await kept(), True
    except Invalid:
        stored, apart = await kept(sharedCounters=[{"name": "probe", "counters": counters}]), False
    return ServerFeatures("taints" in stored, "allowMultipleAllocations" in stored, "consumesCounters" in stored, apart)
