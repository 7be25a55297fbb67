"""Turns each way of giving a pod or a request from Python into a checked spec."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import msgspec

from kubeplug.config.document import YamlNode, document_from_data
from kubeplug.config.reading import read_now
from kubeplug.errors import ConfigError
from kubeplug.model.grant import Claim
from kubeplug.model.names import DNS_LABEL
from kubeplug.model.quantity import parse_quantity
from kubeplug.node.manifests.claims import check_constraint, check_request
from kubeplug.node.manifests.files import parse_manifests, read_manifests
from kubeplug.node.manifests.sections import Section, checked_name, checked_object_name
from kubeplug.node.objects import Manifests
from kubeplug.node.pods import DEFAULT_NAMESPACE, UNNAMED, ClaimSpec, ClaimUse, ContainerSpec, PodClaim, PodSpec, Role
from kubeplug.scheduling.claims import Constraint, Request

ManifestsLike = Manifests | os.PathLike[str] | str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A file's path, YAML text, a manifest, or a list of manifests."""

PodLike = ManifestsLike | PodSpec | Request | Claim | Sequence[Request | Constraint | Claim]
"""A spec, manifests, counts by resource, or the name of a resource of which one is wanted.

For DRA also requests and constraints, which make a new claim, or existing claims.
"""


def as_manifests(given: ManifestsLike) -> Manifests:
    """Text of one line that is no YAML mapping is a file's path."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not any(map(given.count, ("\n", ": ", "{")))):
        manifests = parse_manifests(read_now(Path(given)).data, os.fspath(given))
    elif isinstance(given, str):
        manifests = parse_manifests(given.encode(errors="backslashreplace"), "manifests")
    elif isinstance(given, Mapping | list | tuple):
        documents = [given] if isinstance(given, Mapping) else given
        manifests = read_manifests([document_from_data(each, _source(each)) for each in documents if each is not None])
    elif isinstance(given, Manifests):
        manifests = given
    else:
        raise ConfigError(f"expected a file's path, YAML text, or manifests as dicts, not {type(given).__name__}")
    claims = tuple(replace(each, spec=checked_claim(each.spec)) for each in manifests.claims)
    return replace(manifests, pods=tuple(map(_checked_spec, manifests.pods)), claims=claims)


def _source(document: object) -> str:
    return "manifests" if isinstance(document, Mapping) and document.get("kind", "Pod") != "Pod" else "pod"


def pod_manifests(pod: PodLike, name: str | None = None) -> Manifests:
    """`name` renames the one pod."""
    if isinstance(pod, str) and "\n" not in pod.strip() and not pod.lstrip().startswith("{"):
        pod = {pod: 1}
    if isinstance(pod, Request | Claim):
        pod = [pod]
    if isinstance(pod, PodSpec):
        manifests = Manifests(pods=[_checked_spec(pod)])
    elif isinstance(pod, list | tuple) and pod and all(isinstance(item, Request | Constraint | Claim) for item in pod):
        manifests = Manifests(pods=[_claiming_pod(pod)])
    elif isinstance(pod, Mapping) and not pod.keys() & {"spec", "kind", "apiVersion", "metadata"}:
        manifests = Manifests(pods=[PodSpec([ContainerSpec("app", _counts(pod))])])
    elif isinstance(pod, Manifests | os.PathLike | str | Mapping) or _are_manifests(pod):
        manifests = as_manifests(cast(ManifestsLike, pod))
    else:
        raise ConfigError(f"a pod is a manifest or counts such as {{'example.com/gpu': 1}}, not {type(pod).__name__}")
    if name is None:
        return manifests
    if len(manifests.pods) != 1:
        raise ConfigError(f"there are {len(manifests.pods)} Pods, and a name is for one; name each in its manifest")
    return replace(manifests, pods=[replace(manifests.pods[0], name=checked_object_name(name, "pod"))])


def _are_manifests(items: object) -> bool:
    return isinstance(items, list | tuple) and any(items) and all(isinstance(item, Mapping | None) for item in items)


def _counts(limits: object, path: str = "") -> dict[str, int]:
    return Section(document_from_data(limits, "pod"), path).counts()


def checked_claim(spec: ClaimSpec) -> ClaimSpec:
    requests = checked_requests(spec.requests)
    return replace(spec, requests=requests, constraints=tuple(check_constraint(c, requests) for c in spec.constraints))


def checked_requests(requests: Sequence[Request]) -> Sequence[Request]:
    requests = tuple(map(_well_typed, requests))
    names = [request.name for request in requests]
    for request in requests:
        for part in request.name.split("/", 1):
            checked_name(YamlNode(part, "request"), "name", DNS_LABEL)
        if names.count(request.name) > 1:
            raise ConfigError(f"two requests are named {request.name!r}; give each its own name")
        if request.count < 1:
            raise ConfigError(f"the request {request.name!r} has the count {request.count!r}; use 1 or more")
        check_request(request)
        for name, amount in request.capacity.items():
            try:
                parse_quantity(amount)
            except ValueError as error:
                raise ConfigError(f"the request {request.name!r}: capacity {name}: {error}") from error
    return requests


def _well_typed(request: Request) -> Request:
    """Copies a request into plain JSON values, since a mistake would otherwise surface in the scheduler's task."""
    if not isinstance(request, Request):
        raise ConfigError(f"expected a Request, such as Request(resource='example.com/gpu'), found {request!r}")
    values = {}
    for field in fields(Request):
        try:
            encoded = msgspec.json.encode(getattr(request, field.name), enc_hook=_plain)
            values[field.name] = msgspec.json.decode(encoded, type=field.type)
        except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ConfigError(f"the request {request.name!r}: {field.name}: {error}") from error
    return Request(**values)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{value!r} is not a JSON value")


def _claiming_pod(items: Sequence[object]) -> PodSpec:
    existing = [item for item in items if isinstance(item, Claim)]
    if len(namespaces := {claim.namespace for claim in existing}) > 1:
        raise ConfigError("a pod's claims must be in one namespace")
    claims = [PodClaim(name, name) for name in dict.fromkeys(claim.name for claim in existing)]
    constraints = [item for item in items if isinstance(item, Constraint)]
    if requests := [item for item in items if isinstance(item, Request)]:
        claims.append(PodClaim(UNNAMED, spec=checked_claim(ClaimSpec(requests, constraints=constraints))))
    elif constraints:
        raise ConfigError("a Constraint is about the requests beside it; add a Request")
    app = ContainerSpec("app", claims=tuple(ClaimUse(claim.name) for claim in claims))
    return PodSpec([app], claims=tuple(claims), namespace=next(iter(namespaces), DEFAULT_NAMESPACE))


def _checked_spec(spec: PodSpec) -> PodSpec:
    names = [container.name for container in spec.containers]
    if len(set(names)) < len(names) or all(container.role != Role.APP for container in spec.containers):
        raise ConfigError("pod: containers: give each its own name, and have at least one app container")
    used = {use.name for container in spec.containers for use in container.claims}
    if unknown := used - {claim.name for claim in spec.claims}:
        raise ConfigError(f"pod: a container uses the claim {min(unknown)!r}; add it to the pod's claims")
    claims = [replace(claim, spec=claim.spec and checked_claim(claim.spec)) for claim in spec.claims]
    containers = [
        replace(container, limits=_counts(container.limits, f"containers[{index}].limits"))
        for index, container in enumerate(spec.containers)
    ]
    containers.sort(key=lambda container: container.role == Role.APP)
    return replace(spec, containers=tuple(containers), claims=tuple(claims))
