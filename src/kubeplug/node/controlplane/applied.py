"""The objects that manifests have brought, and that later pods may name. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kubeplug.errors import ConfigError
from kubeplug.model.dra_names import dns_label
from kubeplug.model.frozen import EMPTY
from kubeplug.node.objects import CLAIM, TEMPLATE, Manifests, PodGroup
from kubeplug.node.pods import ClaimSpec, PodClaim, PodSpec, request_problem

_ADMIN_LABEL = "resource.kubernetes.io/admin-access"


@dataclass(frozen=True)
class AppliedObjects:
    namespaces: Mapping[str, Mapping[str, str]] = EMPTY
    claims: Mapping[tuple[str, str, str], ClaimSpec] = EMPTY
    """By kind, namespace and name."""
    groups: Mapping[tuple[str, str], PodGroup] = EMPTY

    def plus(self, manifests: Manifests) -> "AppliedObjects":
        return AppliedObjects(
            {**self.namespaces, **manifests.namespaces},
            {**self.claims, **{(each.kind, each.namespace, each.name): each.spec for each in manifests.claims}},
            {**self.groups, **{(each.namespace, each.name): each for each in manifests.groups}},
        )

    def minus(self, manifests: Manifests) -> "AppliedObjects":
        """A namespace takes all that is in it along."""
        gone, emptied = AppliedObjects().plus(manifests), manifests.namespaces
        return AppliedObjects(
            {name: labels for name, labels in self.namespaces.items() if name not in emptied},
            {key: spec for key, spec in self.claims.items() if key not in gone.claims and key[1] not in emptied},
            {key: group for key, group in self.groups.items() if key not in gone.groups and key[0] not in emptied},
        )

    def resolve(self, pod: PodSpec) -> PodSpec:
        """Fills in the claims that the pod only names. Raises `ConfigError`."""
        group = self.groups.get((pod.namespace, pod.group))
        if pod.group and group is None:
            raise _error(pod, f"there is no PodGroup {pod.group} in its namespace; add it, or apply it first")
        claims = {claim.name: self._with_spec(pod, claim) for claim in pod.claims}
        for use in (use for container in pod.containers for use in container.claims):
            if problem := request_problem(claims[use.name], use):
                raise _error(pod, f"{use.name}: {problem}")
        for of_group in group.claims if group else ():
            if of_group.template and (own := claims.get(of_group.name)) and own.template == of_group.template:
                claims[own.name] = replace(own, claim_name=dns_label(f"{pod.group}-{own.name}"))
        for claim in claims.values():
            self._check_admin_access(pod, claim)
        return replace(pod, claims=tuple(claims.values()))

    def _with_spec(self, pod: PodSpec, claim: PodClaim) -> PodClaim:
        if claim.spec:
            return claim
        if not claim.template:
            return replace(claim, spec=self.claims.get((CLAIM, pod.namespace, claim.claim_name)))
        if spec := self.claims.get((TEMPLATE, pod.namespace, claim.template)):
            return replace(claim, spec=spec)
        elsewhere = next((key[1] for key in self.claims if key[::2] == (TEMPLATE, claim.template)), None)
        fix = (
            f"the {TEMPLATE} {claim.template} is in the namespace {elsewhere}; put it in the pod's, {pod.namespace}"
            if elsewhere
            else f"put the {TEMPLATE} {claim.template} in the same file, after a --- line, or apply it first"
        )
        raise ConfigError(f"{claim.place or f'the pod {pod.key}'}: {fix}")

    def _check_admin_access(self, pod: PodSpec, claim: PodClaim) -> None:
        """A namespace that no manifest has described may have any label."""
        labels = self.namespaces.get(pod.namespace)
        wanted = claim.spec and any(request.admin_access for request in claim.spec.requests)
        if wanted and labels is not None and labels.get(_ADMIN_LABEL) != "true":
            fix = f'give the Namespace {pod.namespace} the label {_ADMIN_LABEL}: "true"'
            raise _error(pod, f"its claim {claim.name} has adminAccess; {fix}")


def _error(pod: PodSpec, problem: str) -> ConfigError:
    return ConfigError(f"the pod {pod.key}: {problem}" if pod.name else f"pod: {problem}")
