"""Learns which optional fields the API server keeps, before a slice that depends on them is published."""

from kubeplug.cluster.api import RESOURCE_SLICES, Cluster, Invalid, Object
from kubeplug.plugin.dra.slices.layout import Support


async def probe(cluster: Cluster, driver: str, node: str) -> Support:
    """A server drops the fields of a gate that is off without a word, so this asks it to store them, as a dry run."""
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
    return Support("taints" in stored, "allowMultipleAllocations" in stored, "consumesCounters" in stored, apart)
