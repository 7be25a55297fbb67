"""Claims and DRA drivers on the real cluster.

with serving(cluster, "--driver", "simulated"):
    create_claim(cluster, "gpu", request("example.com/gpu"))
    run_pod(cluster, "app", "gpu")
"""

import json
import re
import subprocess
from contextlib import closing, contextmanager

from kubeplug.model.dra_names import device_class_name
from tests.cluster.harness import NODE, _UnixConnection
from tests.support.processes import KUBEPLUG

REGISTERED = re.compile(r"registered on \S+-reg\.sock")
"""Of a DRA driver. The process may also register as a device plugin, for a resource that an earlier test's pod held."""


def api_version(cluster):
    return cluster.api("GET", "/apis/resource.k8s.io")["preferredVersion"]["version"]


def dra_path(cluster, rest):
    return f"/apis/resource.k8s.io/{api_version(cluster)}/{rest}"


def claim_path(cluster, name=""):
    return dra_path(cluster, f"namespaces/default/resourceclaims/{name}").rstrip("/")


def apply_classes(cluster, *config, env=None):
    """Creates what `kubeplug classes` prints for these arguments."""
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    command = ["env", *variables, *KUBEPLUG, "classes", *config, "-o", "json", "--api-version", api_version(cluster)]
    printed = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout
    for item in json.loads(printed)["items"]:
        cluster.api("DELETE", dra_path(cluster, f"deviceclasses/{item['metadata']['name']}"))
        cluster.api("POST", dra_path(cluster, "deviceclasses"), item)


@contextmanager
def start_driver(cluster, *config, env=None):
    """`kubeplug run --api dra`, from when the kubelet has registered it."""
    with cluster.kubeplug("run", "--api", "dra", *config, env=env) as process:
        cluster.wait(lambda: REGISTERED.search(process.log) or not process.running, lambda: process.log)
        assert process.running, process.log
        yield process


@contextmanager
def serving(cluster, *config, env=None):
    """A driver with its classes. At the end it removes the pods, which need it in order to end, and all it made."""
    apply_classes(cluster, *config, env=env)
    with start_driver(cluster, *config, env=env) as process:
        try:
            cluster.wait(lambda: "published" in process.log, lambda: process.log)
            yield process
        finally:
            clean_up(cluster, process)


def clean_up(cluster, process):
    if process.running:
        cluster.delete_pods()
        process.terminate()
    for kind in "namespaces/default/resourceclaims", "resourceslices", "deviceclasses":
        cluster.api("DELETE", dra_path(cluster, kind))
    cluster.wait(lambda: not cluster.api("GET", claim_path(cluster))["items"])


def request(resource, name="device", *, cel=None, **fields):
    """`fields` are those of `exactly`, such as `count` and `capacity`."""
    selectors = [{"cel": {"expression": cel}}] if cel else []
    return {"name": name, "exactly": {"deviceClassName": device_class_name(resource), "selectors": selectors, **fields}}


def create_claim(cluster, name, *requests, config=()):
    if api_version(cluster) == "v1beta1":
        requests = [{"name": entry["name"], **entry["exactly"]} for entry in requests]
    spec = {"devices": {"requests": list(requests), "config": list(config)}}
    cluster.api("POST", claim_path(cluster), {"metadata": {"name": name}, "spec": spec})


def allocated(cluster, claim):
    """The names of the claim's devices."""
    allocation = cluster.api("GET", claim_path(cluster, claim))["status"].get("allocation", {})
    return [result["device"] for result in allocation.get("devices", {}).get("results", [])]


def create_pod(cluster, name, *claims, **spec):
    """Its container uses the whole of each claim, under the claim's own name, which health needs on 1.34."""
    cluster.create_pod(
        name,
        container={"resources": {"claims": [{"name": claim} for claim in claims]}},
        resourceClaims=[{"name": claim, "resourceClaimName": claim} for claim in claims],
        **spec,
    )


def run_pod(cluster, name, *claims, **spec):
    create_pod(cluster, name, *claims, **spec)
    return cluster.wait_for_running(name)


def wait_for_unschedulable(cluster, pod):
    def refused():
        return any(c.get("reason") == "Unschedulable" for c in cluster.pod(pod)["status"].get("conditions", []))

    cluster.wait(refused, lambda: cluster.kubectl("describe", "pod", pod))


def slices(cluster):
    return cluster.api("GET", dra_path(cluster, f"resourceslices?fieldSelector=spec.nodeName={NODE}"))["items"]


@contextmanager
def watching_slices(cluster):
    """The slices, and an iterator over their changes from then on, which ends after a minute."""
    path = dra_path(cluster, "resourceslices")
    listing = cluster.api("GET", path)
    with closing(_UnixConnection(cluster.directory / "api.sock")) as connection:
        version = listing["metadata"]["resourceVersion"]
        connection.request("GET", f"{path}?watch=1&timeoutSeconds=60&resourceVersion={version}")
        yield listing["items"], map(json.loads, connection.getresponse())


def published(cluster):
    """The node's devices by name."""
    return {device["name"]: device for found in slices(cluster) for device in found["spec"].get("devices") or []}


def environment(cluster, pod, container="app"):
    """What the container's first process was started with."""
    text = cluster.kubectl("exec", pod, "-c", container, "--", "cat", "/proc/1/environ")
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)
