"""The embedded node's scheduler rounds a request as the real one does."""

from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling.allocator import allocate
from kubeplug.scheduling.claims import Request, results_of
from kubeplug.scheduling.devices import published_devices
from tests.cluster.claims import claim_path, create_claim, create_pod, dra_path
from tests.cluster.harness import NODE
from tests.cluster_api.contract import a_slice

DRIVER = "policies.example.com"
POLICIES_AND_REQUESTS = {
    "tenths": ({"default": "100m", "validRange": {"min": "100m", "step": "100m"}}, "200m"),
    "belowMinimum": ({"default": "100m", "validRange": {"min": "100m", "step": "100m"}}, "50m"),
    "fromAHalf": ({"default": "500m", "validRange": {"min": "500m", "step": "2"}}, "1500m"),
    "noStep": ({"default": "100m", "validRange": {"min": "100m"}}, "250m"),
    "listed": ({"default": "500m", "validValues": ["500m", "1500m"]}, "600m"),
}


def consumed(results):
    return {name: parse_quantity(amount) for name, amount in results[0]["consumedCapacity"].items()}


def test_fractions_are_rounded_alike(cluster):
    capacity = {name: {"value": "4", "requestPolicy": policy} for name, (policy, _) in POLICIES_AND_REQUESTS.items()}
    asked = {name: amount for name, (_, amount) in POLICIES_AND_REQUESTS.items()}
    body = a_slice(NODE, {"name": "d", "allowMultipleAllocations": True, "capacity": capacity}, driver=DRIVER)
    selects = {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]}
    try:
        cluster.api("POST", dra_path(cluster, "resourceslices"), body)
        cluster.api("POST", dra_path(cluster, "deviceclasses"), {"metadata": {"name": DRIVER}, "spec": selects})
        exactly = {"deviceClassName": DRIVER, "capacity": {"requests": asked}}
        create_claim(cluster, "shares", {"name": "device", "exactly": exactly})
        create_pod(cluster, "shares", "shares")
        real = cluster.wait(lambda: results_of(cluster.api("GET", claim_path(cluster, "shares"))))
    finally:
        cluster.delete_pods()
        cluster.api("DELETE", claim_path(cluster, "shares"))
        cluster.api("DELETE", dra_path(cluster, f"deviceclasses/{DRIVER}"))
        cluster.api("DELETE", dra_path(cluster, f"resourceslices/{body['metadata']['name']}"))
        cluster.wait(lambda: not cluster.api("GET", claim_path(cluster))["items"])
    assert consumed(real)["tenths"] == 1
    assert consumed(allocate([Request(capacity=asked)], published_devices([body]), [])) == consumed(real)
