"""Reads the ResourceClaims, templates and DeviceClasses that come with a Pod, in any version of their API."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from kubeplug.errors import ConfigError
from kubeplug.model.device_class import DeviceClass
from kubeplug.model.limits import MOST_PARAMETER_BYTES, MOST_SELECTOR_BYTES, json_size
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN, QUALIFIED_NAME, is_label_key, resource_name_problem
from kubeplug.model.quantity import parse_quantity
from kubeplug.node.manifests.sections import Section
from kubeplug.node.pods import ClaimSpec
from kubeplug.scheduling import selectors
from kubeplug.scheduling.claims import Constraint, OpaqueConfig, Request, unknown_request
from kubeplug.scheduling.options import shortened
from kubeplug.scheduling.taints import EFFECTS

_REQUEST_KEYS = ("deviceClassName", "selectors", "allocationMode", "count", "adminAccess", "tolerations", "capacity")

# The API server's limits.
_MOST_ENTRIES = 32  # Of requests, selectors, constraints and config.
_MOST_SUBREQUESTS = 8
_MOST_TOLERATIONS = 16

_TOLERATION_KEYS = {"key": str, "operator": str, "value": str, "effect": str, "tolerationSeconds": int}
_NO_TAINT_KEY = "not a taint's key; write it as in example.com/unhealthy"
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")


def read_claim(spec: Section) -> ClaimSpec:
    """Reads the `spec` of a ResourceClaim, or that within a template's."""
    devices = spec.only(("devices",)).section("devices", ("requests", "constraints", "config"), only=True)
    bodies: dict[str, Section] = {}
    keys = "name", "exactly", "firstAvailable", *_REQUEST_KEYS
    for entry in devices.sections("requests", keys, only=True, most=_MOST_ENTRIES):
        name = entry.required("name", DNS_LABEL)
        if any(name == other.partition("/")[0] for other in bodies):
            raise entry.error("name", f"two requests are named {name!r}; give each its own name")
        if choices := entry.sections("firstAvailable", ("name", *_REQUEST_KEYS), only=True, most=_MOST_SUBREQUESTS):
            entry.only(("name", "firstAvailable"))
            for choice in choices:
                if bodies.setdefault(f"{name}/{choice.required('name', DNS_LABEL)}", choice) is not choice:
                    raise choice.error("name", "two subrequests have this name; give each its own name")
        elif "exactly" in entry.entries:
            bodies[name] = entry.only(("name", "exactly")).section("exactly", _REQUEST_KEYS, only=True)
        else:
            bodies[name] = entry
    if not bodies:
        raise devices.error("requests", "missing or empty; ask for at least one device")
    classes = {name: body.required("deviceClassName", DNS_SUBDOMAIN) for name, body in bodies.items()}
    requests = tuple(_request(name, body) for name, body in bodies.items())
    return ClaimSpec(requests, classes, _opaque_configs(devices, requests), _constraints(devices, requests))


def read_class(spec: Section) -> tuple[Request, str | None]:
    """What a DeviceClass selects and configures, and its extended resource."""
    spec.only(("selectors", "config", "extendedResourceName"))
    if (resource := spec.text("extendedResourceName")) and (problem := resource_name_problem(resource)):
        raise spec.error("extendedResourceName", problem)
    return Request(class_selectors=_selectors(spec), class_config=_opaque_configs(spec, ())), resource or None


def declared_selector(driver: str, declared: DeviceClass) -> Request | str:
    """Returns what a driver's class selects and configures, or why this node cannot tell."""
    for expression in declared.selectors:
        if problem := _selector_problem(expression):
            return f"the class {declared.name}: the selector `{shortened(expression)}`: {problem}"
    return Request(
        driver=driver,
        resource=declared.resource,
        attributes={name if "/" in name else f"{driver}/{name}": value for name, value in declared.attributes.items()},
        class_selectors=tuple(map(str.__str__, declared.selectors)),
        class_parameters=declared.parameters,
    )


def check_request(request: Request) -> None:
    """For one from Python: refuses the selectors, the tolerations and the count that a manifest may not have."""
    lead = f"the request {request.name!r}"
    if request.allocation_mode == "All" and request.count != 1:
        raise ConfigError(f"{lead} asks for all, and for {request.count}; leave out one")
    for expression in (*request.class_selectors, *request.selectors):
        if problem := _selector_problem(expression):
            raise ConfigError(f"{lead}: the selector `{shortened(expression)}`: {problem}")
    for each in request.tolerations:
        if isinstance(each, str) and not is_label_key(each):
            raise ConfigError(f"{lead}: tolerations: key: {_NO_TAINT_KEY}")
        if not isinstance(each, str) and (wrong := _toleration_problem(each)):
            raise ConfigError(f"{lead}: tolerations: {wrong[0][:80]}: {wrong[1]}")


def check_constraint(constraint: Constraint, requests: Sequence[Request]) -> Constraint:
    """For one from Python. Returns a copy of plain values."""
    if not isinstance(constraint, Constraint):
        raise ConfigError(f"expected a Constraint, such as Constraint(match_attribute='a.io/b'), found {constraint!r}")
    try:
        constraint = msgspec.convert(vars(constraint), Constraint)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a constraint: {error}") from error
    if wrong := _constraint_problem(constraint, requests):
        raise ConfigError(f"a constraint: {wrong[0]}: {wrong[1]}")
    return constraint


def _request(name: str, body: Section) -> Request:
    if (mode := body.text("allocationMode")) not in ("", "ExactCount", "All"):
        raise body.error("allocationMode", f"expected ExactCount or All, found {mode[:80]!r}")
    if mode == "All" and body.read("count", int, 0):
        raise body.error("count", "allocationMode is All; leave out one of the two")
    if (count := 1 if mode == "All" else body.read("count", int, 1)) < 1:
        raise body.error("count", f"expected 1 or more, found {count}")
    if (admin_access := body.read("adminAccess", bool, False)) and "/" in name:
        raise body.error("adminAccess", "a subrequest cannot have it; use `exactly`")
    capacity = body.section("capacity").only(("requests",)).section("requests")
    for key in capacity.entries:
        try:
            parse_quantity(capacity.text(key))
        except ValueError as error:
            raise capacity.error(key, str(error)) from None
    return Request(
        name=name,
        selectors=_selectors(body),
        count=count,
        allocation_mode="All" if mode == "All" else "ExactCount",
        admin_access=admin_access,
        capacity={key: capacity.text(key) for key in capacity.entries},
        tolerations=tuple(
            map(_toleration, body.sections("tolerations", _TOLERATION_KEYS, only=True, most=_MOST_TOLERATIONS))
        ),
    )


def _selectors(holder: Section) -> tuple[str, ...]:
    found = []
    for selector in holder.sections("selectors", ("cel",), only=True, most=_MOST_ENTRIES):
        cel = selector.section("cel", ("expression",), only=True)
        found.append(cel.text("expression"))
        if problem := _selector_problem(found[-1]):
            raise cel.error("expression", problem)
    return tuple(found)


def _selector_problem(expression: str) -> str | None:
    if not expression.strip():
        return "missing or empty; write a condition, such as device.driver == 'gpu.example.com'"
    if len(expression.encode(errors="replace")) > MOST_SELECTOR_BYTES:
        return f"more than the limit of {MOST_SELECTOR_BYTES:,} bytes; use fewer"
    try:
        selectors.check(expression)
    except selectors.SelectorError as error:
        return str(error)
    return None


def _toleration(entry: Section) -> Mapping[str, Any]:
    values: dict[str, Any] = {key: entry.read(key, kind, None) for key, kind in _TOLERATION_KEYS.items()}
    toleration = {key: value for key, value in values.items() if value not in (None, "")}
    if wrong := _toleration_problem(toleration):
        raise entry.error(*wrong)
    return toleration


def _toleration_problem(toleration: Mapping[str, Any]) -> tuple[str, str] | None:
    """The key that is wrong, and how."""
    for key, value in toleration.items():
        if key not in _TOLERATION_KEYS:
            return key, f"unknown key; a toleration has {', '.join(_TOLERATION_KEYS)}"
        if type(value) is not _TOLERATION_KEYS[key]:
            return key, f"expected {_TOLERATION_KEYS[key].__name__}, found {type(value).__name__}"
    if abs(toleration.get("tolerationSeconds", 0)) >= 2**63:
        return "tolerationSeconds", "does not fit in 64 bits; leave it out to tolerate the taint for good"
    if toleration.get("key") and not is_label_key(toleration["key"]):
        return "key", _NO_TAINT_KEY
    if toleration.get("value") and not QUALIFIED_NAME.fullmatch(toleration["value"]):
        return "value", f"expected a label's value, such as planned, found {toleration['value'][:80]!r}"
    if (operator := toleration.get("operator", "Equal")) not in ("Equal", "Exists"):
        return "operator", f"expected Equal or Exists, found {operator[:80]!r}"
    if operator == "Exists" and toleration.get("value"):
        return "value", "the operator Exists takes none; leave it out, or use Equal"
    if (effect := toleration.get("effect", "")) not in ("", *EFFECTS):
        return "effect", f"expected NoSchedule or NoExecute, found {effect[:80]!r}"
    return None


def _constraints(devices: Section, requests: Sequence[Request]) -> tuple[Constraint, ...]:
    found = []
    keys = "requests", "matchAttribute", "distinctAttribute"
    for entry in devices.sections("constraints", keys, only=True, most=_MOST_ENTRIES):
        constraint = Constraint(
            match_attribute=entry.text("matchAttribute"),
            distinct_attribute=entry.text("distinctAttribute"),
            requests=_request_names(entry),
        )
        if wrong := _constraint_problem(constraint, requests):
            raise entry.error(*wrong)
        found.append(constraint)
    return tuple(found)


def _constraint_problem(constraint: Constraint, requests: Sequence[Request]) -> tuple[str, str] | None:
    """The key that is wrong, and how."""
    if bool(constraint.match_attribute) == bool(constraint.distinct_attribute):
        return "matchAttribute", "give either this or distinctAttribute"
    domain, _, name = constraint.attribute.partition("/")
    if not _IDENTIFIER.fullmatch(name) or not DNS_SUBDOMAIN.fullmatch(domain.lower()):
        key = "matchAttribute" if constraint.match_attribute else "distinctAttribute"
        return key, f"{constraint.attribute[:100]!r} is not an attribute with its domain, as gpu.example.com/numa is"
    return ("requests", problem) if (problem := unknown_request(constraint.requests, requests)) else None


def _opaque_configs(holder: Section, requests: Sequence[Request]) -> tuple[OpaqueConfig, ...]:
    found = []
    keys = ("requests", "opaque") if requests else ("opaque",)
    for entry in holder.sections("config", keys, only=True, most=_MOST_ENTRIES):
        opaque = entry.section("opaque", ("driver", "parameters"), only=True)
        if not opaque.has("parameters"):
            raise opaque.error("parameters", "missing; add them, or remove this entry")
        parameters = opaque.section("parameters").as_json()
        opaque.limit("parameters", json_size(parameters), MOST_PARAMETER_BYTES, "bytes of JSON")
        if problem := unknown_request(names := _request_names(entry), requests):
            raise entry.error("requests", problem)
        found.append(OpaqueConfig(opaque.required("driver", DNS_SUBDOMAIN), parameters, names))
    return tuple(found)


def _request_names(entry: Section) -> list[str]:
    entry.items("requests", _MOST_ENTRIES)
    return list(dict.fromkeys(entry.read("requests", list[str], [])))
