"""Checks what drivers hand over against the rules that hold under both APIs.

Each function returns the first thing that is wrong, with its fix, or None.
"""

from collections.abc import Iterator, Mapping
from typing import get_args

from kubeplug.errors import KubeplugError
from kubeplug.model.device import Capacity, CounterSet, Device, Health, Taint
from kubeplug.model.edits import DeviceNode, Edits, Hook, HookName, Mount
from kubeplug.model.mount_options import option_problems
from kubeplug.model.names import cdi_name_problem, resource_name_problem
from kubeplug.model.text import is_utf8

_LONGEST_HOOK_TIMEOUT = 86400


def device_problem(device: Device) -> str | None:
    return next(_device_problems(device), None)


def edits_problem(edits: object) -> str | None:
    return next(_edits_problems(edits), None)


def counter_set_problem(counter_set: CounterSet) -> str | None:
    if not _is_name(counter_set.name) or not _is_mapping_of(counter_set.counters, int, str):
        return "a CounterSet takes a name, and a mapping from names to quantities"
    return None


def _device_problems(device: Device) -> Iterator[str]:
    if not _is_name(device.id):
        yield f"id must be a printable string that is not empty, not {device.id!r}"
    if not isinstance(device.resource, str):
        yield f"resource must be a string such as 'example.com/name', not {device.resource!r}"
    if problem := resource_name_problem(device.resource):
        yield problem
    if not isinstance(device.health, Health):
        yield f"health must be Health.HEALTHY, UNHEALTHY or UNKNOWN, not {device.health!r}"
    if not isinstance(device.message, str):
        yield f"message must be a string, not {device.message!r}"
    if not all(_is_number(node) for node in device.numa_nodes):
        yield f"numa_nodes must be integers from 0, not {device.numa_nodes!r}; leave it out if unknown"
    if not all(_is_text(name) and name.strip("/") for name in device.hardware):
        yield f"hardware must be names in UTF-8, such as a PCI address, not {device.hardware!r}"
    if not isinstance(device.hotplug, bool):
        yield f"hotplug must be True or False, not {device.hotplug!r}"
    if not isinstance(device.watches, bool):
        yield f"watches must be True or False, not {device.watches!r}"
    yield from _replica_problems(device)
    yield from _scheduling_problems(device)
    yield from _edits_problems(device.edits)


def _replica_problems(device: Device) -> Iterator[str]:
    if device.replica_count < 1:
        yield f"replicas must be at least 1, not {device.replicas!r}"
    if not isinstance(device.replicas, int):
        if isinstance(device.replicas, str) or not all(map(_is_name, device.replicas)):
            yield "replicas must be a count, or a list of printable strings that are not empty"
        if len(set(device.replicas)) < len(device.replicas):
            yield "a replica ID is repeated; give each replica its own"


def _scheduling_problems(device: Device) -> Iterator[str]:
    if not _is_mapping_of(device.attributes, str, int):
        yield f"attributes must map names to strings, integers or booleans, not {device.attributes!r}"
    if not _is_mapping_of(device.capacity, str, int, Capacity):
        yield f"capacity must map names to quantities such as '80Gi', not {device.capacity!r}"
    if not _is_mapping_of(device.counters, Mapping) or not all(
        _is_mapping_of(amounts, str, int) for amounts in device.counters.values()
    ):
        yield f"counters must look like {{'set': {{'counter': 1}}}}, not {device.counters!r}"
    if not all(isinstance(taint, Taint) for taint in device.taints):
        yield f"taints must be Taint objects, not {device.taints!r}"
    timeout = device.health_timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 1 <= timeout <= 86400):
        yield f"health_timeout must be 1 to 86400 seconds, not {timeout!r}"


def _edits_problems(edits: object) -> Iterator[str]:
    if not isinstance(edits, Edits):
        yield f"expected Edits(...), not {edits!r}"
        return
    for field, kind, items in ("nodes", DeviceNode, edits.nodes), ("mounts", Mount, edits.mounts):
        for item in items:
            if not isinstance(item, kind):
                yield f"{field} must be {kind.__name__}(path) objects, not {item!r}"
            yield from _path_problems(item)
    for field, mapping in ("env", edits.env), ("annotations", edits.annotations):
        if not _is_mapping_of(mapping, str) or not all(map(_is_text, mapping.values())):
            yield f"{field} must map names to strings, not {mapping!r}; use str() on numbers"
    if any("=" in name for name in edits.env):
        yield f"a variable's name cannot contain '=': {list(edits.env)}"
    for name in edits.cdi_devices:
        if problem := cdi_name_problem(name if isinstance(name, str) else repr(name)):
            yield problem
    if not all(map(_is_number, edits.groups)):
        yield f"groups must be numeric group IDs, not {edits.groups!r}"
    for hook in edits.hooks:
        yield from _hook_problems(hook)
    if len(edits.nodes) > 1 or len(edits.mounts) > 1:
        try:
            Edits.merge([edits])
        except KubeplugError as collision:
            yield str(collision)


def _path_problems(item: DeviceNode | Mount) -> Iterator[str]:
    for path in item.host_path, item.container_path:
        if isinstance(path, str) and path.startswith("/") and not _is_text(path):
            yield f"{path!r} is not an absolute path in UTF-8; rename it, or use a link to it that has a plain name"
        if not _is_text(path) or not path.startswith("/"):
            yield f"{path!r} is not an absolute path in UTF-8; start it with '/'"
    if isinstance(item, Mount):
        if not isinstance(item.read_only, bool):
            yield f"read_only must be True or False, not {item.read_only!r}"
        yield from option_problems(item)
        return
    if not _is_name(item.permissions) or set(item.permissions) - set("rwm"):
        yield f"permissions must be letters of 'rwm', not {item.permissions!r}"
    if not all(value is None or _is_number(value) for value in (item.uid, item.gid, item.file_mode)):
        yield f"uid, gid and file_mode of {item.host_path} must be integers from 0"


def _hook_problems(hook: object) -> Iterator[str]:
    """CDI's rules, and those of the OCI runtime specification: one bad hook makes a runtime ignore the whole spec."""
    if not isinstance(hook, Hook):
        yield f"hooks must be Hook(name, path) objects, not {hook!r}"
        return
    if hook.name not in get_args(HookName):
        yield f"{hook.name!r} is not a hook's name; use one of {', '.join(get_args(HookName))}"
    if not _is_text(hook.path) or not hook.path.startswith("/"):
        yield f"the {hook.name} hook's path {hook.path!r} is not an absolute path in UTF-8; start it with '/'"
    subject = f"the hook {hook.path}"
    if not all(map(_is_text, hook.args)):
        yield f"args of {subject} must be strings in UTF-8, not {hook.args!r}; use str() on numbers"
    elif hook.args and hook.args[0].startswith("-"):
        yield f"args of {subject} begin with {hook.args[0]!r}, which it would take for its own name; put that first"
    elif len(hook.args) == 1 and " " in hook.args[0] and not hook.path.endswith(hook.args[0]):
        yield f"args of {subject} are the one word {hook.args[0]!r}, and no shell splits it; give a list of words"
    if not _is_mapping_of(hook.env, str) or not all("=" not in key and _is_text(hook.env[key]) for key in hook.env):
        yield f"env of {subject} must map names without '=' to strings, not {hook.env!r}"
    if hook.timeout is not None and not (_is_number(hook.timeout) and 1 <= hook.timeout <= _LONGEST_HOOK_TIMEOUT):
        yield f"timeout of {subject} must be 1 to {_LONGEST_HOOK_TIMEOUT} whole seconds, or None, not {hook.timeout!r}"


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _is_text(value: object) -> bool:
    """Whether it survives the trip to a container: no NUL, and no stray byte from a file name."""
    return isinstance(value, str) and "\0" not in value and is_utf8(value)


def _is_number(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _is_mapping_of(value: object, *kinds: type) -> bool:
    return isinstance(value, Mapping) and all(_is_name(key) and isinstance(item, kinds) for key, item in value.items())
