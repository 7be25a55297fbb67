"""Joins variables that list devices, for a container that uses several requests. No I/O.

The runtime keeps only the last value of a variable, so each request's spec must hold the whole list.
"""

from collections.abc import Iterable, Mapping, Sequence, Set

from kubeplug.cluster.api import Object
from kubeplug.plugin.dra.claims.checkpoint_format import WHOLE_CLAIM

Env = Mapping[str, str]
Envs = Mapping[str, Mapping[str, Env]]
"""By claim name, and then by request."""
Use = tuple[str, str]
"""A claim's name, and a request or `WHOLE_CLAIM`."""


def may_clash(claim: str, envs: Envs) -> bool:
    """Whether another request, of any of these claims, sets one of this claim's variables to something else."""
    own = {name: value for env in envs[claim].values() for name, value in env.items()}
    others = (env for requests in envs.values() for env in requests.values())
    return any(own.get(name, value) != value for env in others for name, value in env.items())


def uses_by_container(pod: Object) -> list[list[Use]]:
    spec, status = pod["spec"], pod.get("status", {})
    entries = [*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())]
    claims = {entry["name"]: entry["resourceClaimName"] for entry in entries if entry.get("resourceClaimName")}
    extended = status.get("extendedResourceClaimStatus", {})
    return [
        [
            (claims[use["name"]], use.get("request") or WHOLE_CLAIM)
            for use in container.get("resources", {}).get("claims", ())
            if use["name"] in claims
        ]
        + [
            (extended["resourceClaimName"], mapping["requestName"])
            for mapping in extended.get("requestMappings", ())
            if mapping["containerName"] == container["name"]
        ]
        for container in (*spec.get("initContainers", ()), *spec["containers"])
    ]


def joined_variables(
    claim: str, envs: Envs, containers: Sequence[Sequence[Use]], *, only_pod: bool
) -> dict[str, dict[str, str]]:
    """For each way to use the claim, the variables whose value would otherwise miss some devices."""
    ways = {request for container in containers for name, request in container if name == claim}
    if only_pod and ways == {WHOLE_CLAIM}:
        # Nobody names a single request, which spares the pod's status an entry for the whole claim.
        each = [(claim, request) for request in envs[claim]]
        containers = [[*each, *uses] if (claim, WHOLE_CLAIM) in uses else uses for uses in containers]

    def seen_with(request: str) -> dict[str, str]:
        uses = [use for container in containers if (claim, request) in container for use in container]
        return _join(
            env
            for name, wanted in sorted([*uses, (claim, request)], key=lambda use: use[0])
            for key, env in envs.get(name, {}).items()
            if wanted in (key, WHOLE_CLAIM)
        )

    joined, final = {}, []
    for request, env in envs[claim].items():
        seen = seen_with(request)
        joined[request] = {name: seen[name] for name in env if seen[name] != env[name]}
        final.append({**env, **joined[request]})
    whole = seen_with(WHOLE_CLAIM)
    joined[WHOLE_CLAIM] = {name: whole[name] for env in final for name in env if whole[name] != env[name]}
    return {request: variables for request, variables in joined.items() if variables}


def items_of(envs: Iterable[Env]) -> set[tuple[str, str]]:
    """Each variable's name, with each item of its lists."""
    return {(name, item) for env in envs for name, value in env.items() for item in value.split(",")}


def still_granted(joined: Mapping[str, Env], granted: Set[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """`joined`, less the items that are not among `granted`."""

    def narrowed(name: str, value: str) -> str:
        return ",".join(item for item in value.split(",") if (name, item) in granted)

    return {request: {name: narrowed(name, value) for name, value in env.items()} for request, env in joined.items()}


def _join(envs: Iterable[Env]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for env in envs:
        for name, value in env.items():
            values.setdefault(name, {})[value] = None
    return {
        name: ",".join(found if len(found) == 1 else dict.fromkeys(i for v in found for i in v.split(",") if i))
        for name, found in values.items()
    }
