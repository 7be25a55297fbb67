"""Calls a driver's `classes` hook, and checks what it yields."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping

from kubeplug.driver import Driver, has_hook
from kubeplug.errors import KubeplugError
from kubeplug.model import validation as any_api
from kubeplug.model.device import Device
from kubeplug.model.device_class import DeviceClass
from kubeplug.model.limits import MOST_PARAMETER_BYTES, MOST_SELECTOR_BYTES
from kubeplug.model.names import DNS_SUBDOMAIN, resource_name_problem
from kubeplug.model.text import is_utf8
from kubeplug.plugin.dra import validation
from kubeplug.plugin.inventory.hooks import guarded, invoke
from kubeplug.system.containment import contained

log = logging.getLogger(__name__)

_MOST_SELECTORS = 31  # The API server's limit, less one of ours.


async def declared_classes(driver: Driver) -> list[DeviceClass] | None:
    """Returns None if the driver leaves its classes to us. Raises `KubeplugError`."""
    if not _has_classes_hook(driver):
        return None
    if (classes := await guarded(driver, "classes", invoke(driver.classes, items=[]))) is None:
        return None
    classes = classes if isinstance(classes, list) else [classes]
    if classes and not any(isinstance(each, DeviceClass) for each in classes):
        log.warning("%s: its classes() yields no kubeplug.DeviceClass, so it is not taken for the hook", driver.name)
        return None
    for each in classes:
        if not isinstance(each, DeviceClass):
            raise KubeplugError(f"classes yielded {each!r:.200}; yield DeviceClass objects")
        if problem := next(_problems(each, driver.name), None):
            raise KubeplugError(f"the class {each.name!r:.300}: {problem}")
    return classes


async def resources_of_classes(driver: Driver) -> Mapping[str, str | None]:
    """Returns the resource that each declared class keeps to. A fault is only logged: claims can do without this."""
    with contained(f"{driver.name}: listing its classes"):
        return {each.name: each.resource for each in await declared_classes(driver) or ()}
    return {}


def _has_classes_hook(driver: Driver) -> bool:
    """A driver that is older than the hook may use its name for something else, such as a list of PCI classes."""
    if not inspect.isroutine(getattr(type(driver), "classes", None)) or not has_hook(driver, "classes"):
        return False
    try:
        inspect.signature(driver.classes).bind()
    except TypeError:
        return False
    return True


def _problems(declared: DeviceClass, driver: str) -> Iterator[str]:
    if not (isinstance(declared.name, str) and DNS_SUBDOMAIN.fullmatch(declared.name)):
        yield "its name is not a DNS name; use lower-case letters, digits, '-' and '.', as in 'npu.example.com'"
    for field, value in ("resource", declared.resource), ("extended_resource", declared.extended_resource):
        if value is not None and not isinstance(value, str):
            yield f"{field} must be a string such as 'example.com/name', not {value!r:.200}"
        if value is not None and (problem := resource_name_problem(value)):
            yield f"{field}: {problem}"
    member = Device(id="any", resource="example.com/any", attributes=declared.attributes)
    if problem := any_api.device_problem(member) or validation.device_problem(member, driver):
        yield f"no device can have its attributes: {problem}"
    if len(declared.selectors) > _MOST_SELECTORS:
        yield f"it has {len(declared.selectors)} selectors; keep at most {_MOST_SELECTORS}"
    for selector in declared.selectors:
        if not (isinstance(selector, str) and selector.strip() and is_utf8(selector)):
            yield f"a selector is the text of a CEL expression, not {selector!r:.200}"
        if len(selector.encode()) > MOST_SELECTOR_BYTES:
            yield f"a selector has more than {MOST_SELECTOR_BYTES:,} bytes; split it"
    if declared.parameters is not None:
        yield from _parameter_problems(declared.parameters)


def _parameter_problems(parameters: object) -> Iterator[str]:
    if not isinstance(parameters, Mapping):
        yield f"parameters must be a mapping, as in a claim, not a {type(parameters).__name__}"
        return
    try:
        size = len(json.dumps(dict(parameters), allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode())
    except (TypeError, ValueError, RecursionError) as error:
        yield f"its parameters are not JSON data: {error}"
        return
    if size > MOST_PARAMETER_BYTES:
        yield f"its parameters have {size:,} bytes as JSON; keep to {MOST_PARAMETER_BYTES:,}"
