"""What a claim asks for, and what it has been given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kubeplug.cluster.api import Object
from kubeplug.errors import KubeplugError


class Unschedulable(KubeplugError):
    """The published devices cannot satisfy the claim now."""


@dataclass(frozen=True)
class OpaqueConfig:
    driver: str
    parameters: Mapping[str, Any]
    requests: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request of a claim. A selector that is left out matches every device."""

    name: str = "device"
    """`main/sub` makes it a subrequest; the first of `main`'s that fits is used."""
    resource: str | None = None
    driver: str | None = None
    device: str | None = None
    """A device's name in its slice."""
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict)
    """A device that lacks one of them does not match."""
    selectors: Sequence[str] = ()
    """CEL expressions. As in Kubernetes, one that fails on a device fails the pod."""
    count: int = 1
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    capacity: Mapping[str, int | str] = field(default_factory=dict)
    tolerations: Sequence[str | Mapping[str, Any]] = ()
    """Keys of taints, or tolerations as in a manifest."""
    admin_access: bool = False
    parameters: Mapping[str, Any] | None = None
    class_parameters: Mapping[str, Any] | None = None
    """As if the request's DeviceClass had this configuration."""
    device_class: str | None = None
    """The name of one that a served driver declares, or that `kubeplug classes` would derive."""
    class_selectors: Sequence[str] = ()
    """Its DeviceClass's. A device that they rule out never meets `selectors`."""
    class_config: Sequence[OpaqueConfig] = ()


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """An attribute, such as `example.com/numa`, in which a claim's devices must all agree, or all differ."""

    match_attribute: str = ""
    distinct_attribute: str = ""
    requests: Sequence[str] = ()
    """Those that it is about, as `main` or `main/sub`. Without any, it is about all."""

    @property
    def attribute(self) -> str:
        return self.match_attribute or self.distinct_attribute

    def __str__(self) -> str:
        among = f" among {', '.join(self.requests)}" if self.requests else ""
        return f"{'match' if self.match_attribute else 'distinct'}Attribute {self.attribute}{among}"


@dataclass(frozen=True)
class DeviceClaim:
    """The `spec.devices` of a ResourceClaim, whose requests have their classes' conditions."""

    requests: Sequence[Request]
    constraints: Sequence[Constraint] = ()
    config: Sequence[OpaqueConfig] = ()
    name: str = ""


def applies(names: Sequence[str], request: Request) -> bool:
    """Whether a constraint or a configuration that lists these requests is about this one."""
    return not names or request.name in names or request.name.partition("/")[0] in names


def unknown_request(names: Iterable[str], requests: Sequence[Request]) -> str | None:
    """What is wrong with a constraint's or a configuration's list of requests, if anything."""
    for name in names:
        if not any(applies([name], request) for request in requests):
            return f"the claim has no request {name[:130]!r}; it has {', '.join(each.name for each in requests)}"
    return None


def expressions(body: Object) -> tuple[str, ...]:
    """The selectors of a request or of a class's spec."""
    return tuple(selector["cel"]["expression"] for selector in body.get("selectors") or () if "cel" in selector)


def stored_claim(name: str, spec: Object, classes: Mapping[str, Object]) -> DeviceClaim:
    """Reads a spec that an API server has accepted. `classes` has each DeviceClass's spec. Raises `Unschedulable`."""
    devices, requests = spec.get("devices", {}), []
    for entry in devices.get("requests", ()):
        choices = {f"{entry['name']}/{each['name']}": each for each in entry.get("firstAvailable", ())}
        for own, body in (choices or {entry["name"]: entry.get("exactly", entry)}).items():  # v1beta1 has no `exactly`.
            if (of_class := classes.get(body["deviceClassName"])) is None:
                raise Unschedulable(f"request {own!r}: there is no DeviceClass {body['deviceClassName']}")
            requests.append(
                Request(
                    name=own,
                    selectors=expressions(body),
                    count=body.get("count", 1),
                    allocation_mode=body.get("allocationMode", "ExactCount"),
                    capacity=body.get("capacity", {}).get("requests", {}),
                    tolerations=body.get("tolerations", ()),
                    admin_access=body.get("adminAccess", False),
                    device_class=body["deviceClassName"],
                    class_selectors=expressions(of_class),
                    class_config=_configs(of_class),
                )
            )
    constraints = [
        Constraint(
            match_attribute=each.get("matchAttribute", ""),
            distinct_attribute=each.get("distinctAttribute", ""),
            requests=each.get("requests", ()),
        )
        for each in devices.get("constraints", ())
    ]
    return DeviceClaim(requests, constraints, _configs(devices), name)


def _configs(holder: Object) -> list[OpaqueConfig]:
    return [
        OpaqueConfig(each["opaque"]["driver"], each["opaque"]["parameters"], each.get("requests", ()))
        for each in holder.get("config", ())
        if "opaque" in each
    ]


def results_of(claim: Object) -> list[Object]:
    """The claim's allocation results, which are empty unless it is allocated."""
    return list(claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ()))


def is_reserved_for(claim: Object, pod_uid: str) -> bool:
    return any(consumer["uid"] == pod_uid for consumer in claim.get("status", {}).get("reservedFor", ()))
