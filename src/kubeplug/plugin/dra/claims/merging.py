"""Merges the edits of requests that meet in one container, by the rules of `Edits.merge`. No I/O.

The runtime applies CDI entries one by one, and the last value of a variable or a path wins. So conflicts are found
here, and whichever request comes last must set the whole of a variable that lists devices.

Within a claim, its own entries hold those lists. Across claims they must not: every pod of a claim gets the same
entries, and the kubelet never tells us of a second pod. So a request's own entries are followed by a tail:

    the partners' resets, the joined lists, its own resets

A reset puts the variables back to one request's own values, and is named by that request and by one partner. It is
a spec's own edits, which CDI applies only the first time that one of the spec's entries is named. So the last
request's resets are skipped, and its joined lists stand, only in a container that has all of its partners.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from msgspec import structs

from kubeplug.cluster.api import Object
from kubeplug.errors import KubeplugError
from kubeplug.model.dra_names import dns_label
from kubeplug.model.edits import Edits, items_of, with_only
from kubeplug.plugin.dra.claims.checkpoint_format import WHOLE_CLAIM, ClaimRecord, PrepareResult, StoredEdits

Env = dict[str, str]
Use = tuple[str, str]
"""A claim's name, and a request or `WHOLE_CLAIM`."""


@dataclass(frozen=True)
class PodClaim:
    """A prepared claim that a pod may be using."""

    record: ClaimRecord
    result: PrepareResult
    is_open: bool = False
    """Whether it has one pod, for which it is being prepared now, so that its CDI IDs can still be chosen."""
    is_private: bool = False
    """Whether it can never have another pod."""


def overlapping(claim: str, results: Mapping[str, PrepareResult]) -> set[str]:
    """Returns the claim with those that set one of its variables or paths, or nothing if they all agree."""
    own = dict(setting for edits in results[claim].edits.values() for setting in _settings(edits))
    found, differ = set(), False
    for name, result in results.items():
        for key, value in (setting for edits in result.edits.values() for setting in _settings(edits)):
            if key in own:
                found.add(name)
                differ = differ or own[key] != value
    return found if differ else set()


def _settings(edits: StoredEdits) -> Iterator[tuple[object, object]]:
    yield from edits.env.items()
    yield from ((("node", node.container_path), node) for node in edits.nodes)
    yield from ((("mount", mount.container_path), mount) for mount in edits.mounts)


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


class ContainerMerge:
    """The containers of one pod, with the claims that overlap in them."""

    def __init__(self, claims: Mapping[str, PodClaim], containers: Sequence[Sequence[Use]]) -> None:
        self._claims = claims
        single = {name for uses in containers for name, way in uses if way != WHOLE_CLAIM}

        def spelt_out(name: str, way: str) -> list[Use]:
            # Where nobody names a single request, this spares the pod's status an entry for the whole claim.
            each = claims[name].is_open and name not in single
            return [(name, request) for request in claims[name].result.edits] if each else [(name, way)]

        self._containers = [
            [each for use in uses if use[0] in claims for each in spelt_out(*use)] for uses in containers
        ]

    def result_for(self, claim: str) -> PrepareResult:
        """Returns the claim's result with its joins. Raises `KubeplugError` if one of its containers has a conflict."""
        for uses in self._containers:
            if claim in dict(uses):
                Edits.merge(self._edits(uses))
        result, whole = self._claims[claim].result, (claim, WHOLE_CLAIM)
        final = {request: self._own_variables((claim, request)) for request in result.edits}
        joined = {request: _differing(final[request], result.edits[request].env) for request in final}
        try:
            everything, has_conflict = Edits.merge(self._edits([whole])).env, False
            joined[WHOLE_CLAIM] = {
                name: everything[name] for env in final.values() for name in _differing(env, everything)
            }
        except KubeplugError:
            has_conflict = True
        result = structs.replace(
            result, joined={way: env for way, env in joined.items() if env}, has_conflict=has_conflict
        )
        if not self._claims[claim].is_open:
            return result
        extra = dict(result.extra_entries)
        tails = {way: tail for way in (*result.edits, WHOLE_CLAIM) if (tail := self._tail((claim, way), extra))}
        return structs.replace(result, tails=tails, extra_entries=extra)

    def unjoined(self, claim: str) -> list[str]:
        """Returns the claims with which it shares a variable in a container, and cannot join that."""
        uses = {use for uses in self._containers for use in uses if use[0] == claim and self._claims[claim].is_open}
        return sorted({other[0] for use in uses for other in self._partners(use) if not self._may_join(use, other)})

    def _tail(self, use: Use, extra: dict[str, Env]) -> list[str]:
        """Returns the names of the entries that follow the use's own, and adds the new ones to `extra`."""

        def define(kind: str, uses: Sequence[Use], env: Env) -> str:
            uids = [(self._claims[name].record.claim.uid, way) for name, way in uses]
            name = f"{dns_label(uids[0][0])}.{kind}-{hashlib.sha256(ascii(uids).encode()).hexdigest()[:12]}"
            extra[name] = env
            return name

        def reset(owner: Use, partner: Use) -> str:
            own, names = self._own_variables(owner), self._clashing(owner, partner)
            return define("reset", [owner, partner], {name: own[name] for name in names})

        if not (partners := [other for other in self._partners(use) if self._may_join(use, other)]):
            return []
        # See "The order of a container's claims" in `quirks`.
        mutual = [partner for partner in partners if self._claims[partner[0]].is_open]
        before, after = [reset(each, use) for each in mutual], [reset(use, each) for each in mutual]
        names = {name for partner in partners for name in self._clashing(use, partner)}
        lists = self._variables([*self._beside(use, own=True), *partners], names)
        return [*before, define("joined", [use, *partners], lists), *after]

    def _may_join(self, use: Use, partner: Use) -> bool:
        """Whether resets can guard the join, or else no container will ever have `use` without `partner`."""
        always = self._claims[use[0]].is_private and all(partner in uses for uses in self._containers if use in uses)
        return self._claims[partner[0]].is_open or always

    def _partners(self, use: Use) -> list[Use]:
        """Returns other claims' uses that give one of its variables another value in the same container."""
        return [other for other in self._beside(use, own=False) if self._clashing(use, other)]

    def _clashing(self, first: Use, second: Use) -> list[str]:
        one, other = self._own_variables(first), self._own_variables(second)
        return [name for name in one if other.get(name, one[name]) != one[name]]

    def _beside(self, use: Use, *, own: bool) -> list[Use]:
        """Returns the uses in its containers: those of its own claim, itself included, or else the others."""
        found = [*(other for uses in self._containers if use in uses for other in uses), use]
        return [other for other in dict.fromkeys(found) if (other[0] == use[0]) == own]

    def _own_variables(self, use: Use) -> Env:
        """Returns the variables that it sets, joined within its claim."""
        return self._variables(
            self._beside(use, own=True), {name for edits in self._edits([use]) for name in edits.env}
        )

    def _variables(self, uses: Iterable[Use], names: Set[str]) -> Env:
        envs = ({name: value for name, value in edits.env.items() if name in names} for edits in self._edits(uses))
        return dict(Edits.merge(Edits(env=env) for env in envs).env)

    def _edits(self, uses: Iterable[Use]) -> Iterator[Edits]:
        for name, way in sorted(uses, key=lambda use: use[0]):
            restored = self._claims[name].result.restored
            yield from (edits for request, edits in restored.items() if way in (request, WHOLE_CLAIM))


def _differing(env: Mapping[str, str], other: Mapping[str, str]) -> Env:
    return {name: value for name, value in env.items() if value != other[name]}


def listed_items(results: Iterable[PrepareResult]) -> set[tuple[str, str]]:
    """Returns each variable's name with each item of its lists."""
    envs = (edits.env for result in results for edits in result.edits.values())
    return {(name, item) for env in envs for name, value in env.items() for item in items_of(value)}


def still_granted(result: PrepareResult, granted: Set[tuple[str, str]]) -> PrepareResult:
    """Takes all but `granted` out of the joined variables, where release 0.1.0 also listed other claims' devices."""

    def narrowed(name: str, value: str) -> str:
        return with_only(value, lambda item: (name, item) in granted)

    joined = {way: {name: narrowed(name, value) for name, value in env.items()} for way, env in result.joined.items()}
    return structs.replace(result, joined=joined)
