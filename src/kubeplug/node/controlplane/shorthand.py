"""Gives every claim of a pod its name, and turns limits on DRA drivers' devices into a claim. No I/O."""

from collections.abc import Callable
from dataclasses import replace

from kubeplug.model.dra_names import dns_label
from kubeplug.node.controlplane.allocation import Request
from kubeplug.node.pods import ClaimSpec, ClaimUse, PodClaim, PodSpec

UNNAMED = ""
"""A pod's name for the claim that the node is to name."""


def with_named_claims(pod: PodSpec, selector: Callable[[str], Request | None]) -> PodSpec:
    """`selector` gives the request for a resource that a DRA driver provides."""
    own = dns_label(f"{pod.name}-devices")  # In the pod as on the API server, which health needs on 1.34.
    requests: list[Request] = []
    containers = []
    for container in pod.containers:
        uses = [replace(use, name=use.name or own) for use in container.claims]
        limits = dict(container.limits)
        for resource, count in container.limits.items():
            if count and (request := selector(resource)):
                del limits[resource]
                requests.append(replace(request, name=f"request-{len(requests)}", count=count))
                uses.append(ClaimUse(own, requests[-1].name))
        if len(pod.containers) == 1 and len(uses) == len(requests) > 0:
            uses = [ClaimUse(own)]
        containers.append(replace(container, limits=limits, claims=tuple(uses)))
    claims = [*pod.claims, *([PodClaim(UNNAMED, spec=ClaimSpec(tuple(requests)))] if requests else [])]

    def named(claim: PodClaim) -> PodClaim:
        if claim.name == UNNAMED:
            return replace(claim, name=own, claim_name=own)
        return replace(claim, claim_name=claim.claim_name or dns_label(f"{pod.name}-{claim.name}-{pod.uid[:5]}"))

    return replace(pod, containers=tuple(containers), claims=tuple(map(named, claims)))
