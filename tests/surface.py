"""Lists what programs may rely on, a fact a line. `python -m tests.surface` adds the new ones to surface.txt."""

import dataclasses
import enum
import importlib.util
import inspect
import json
import re
from importlib.metadata import distribution
from pathlib import Path

import click

import kubeplug
from kubeplug.check.catalog import BY_ID
from kubeplug.check.deployed.runner import STEPS
from kubeplug.cli.main import main
from tests.surface_json import json_keys
from tests.surface_objects import documented_members, nvidia_variables

PINNED = Path(__file__).with_name("surface.txt")
SOURCE = Path(kubeplug.__file__).parent
MODULES = ("kubeplug", "kubeplug.linux", "kubeplug.node", "kubeplug.sharing", "kubeplug.testing")
# The manual names these too. Of the drivers, only the name is public: their members are `Driver`'s.
DOCUMENTED = {
    "kubeplug.node.cdi": ("CdiError", "resolve_cdi"),
    "kubeplug.node.api_server": ("private_api_server",),
    "kubeplug.drivers.host": ("Host",),
    "kubeplug.drivers.nvidia": ("Nvidia",),
    "kubeplug.drivers.simulated": ("Simulated",),
}
PROTOCOLS = ("__enter__", "__aenter__", "__or__")


def _parameters(name, function):
    """Later versions may add parameters, so each is a fact of its own."""
    yield name
    parameters = [found for found in inspect.signature(function).parameters.values() if found.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}) at {position}"
        else:
            yield f"{name}({parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) is optional"


def _members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    is_made_by_users = not issubclass(cls, kubeplug.linux.Entry)
    if (
        is_made_by_users
        and inspect.isfunction(cls.__init__)
        and cls.__init__.__module__.startswith(("kubeplug", "builtins"))
    ):
        yield from _parameters(name, cls.__init__)
    yield from (f"{name}.{field.name}" for field in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()))
    for base in cls.__mro__:
        for key, value in vars(base).items() if base.__module__.startswith("kubeplug") else ():
            if key in PROTOCOLS:
                yield f"{name}.{key}"
            elif not key.startswith("_"):
                yield from _parameters(f"{name}.{key}", value) if inspect.isfunction(value) else [f"{name}.{key}"]


def _python():
    for module in map(importlib.import_module, MODULES):
        homes = ("kubeplug.node", "kubeplug.scheduling") if module.__name__ == "kubeplug.node" else module.__name__
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if inspect.isclass(value) and value.__module__.startswith(homes):
                yield from _members(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, value)


def _documented():
    for module, keys in DOCUMENTED.items():
        for key in keys:
            yield from _named(f"{module}.{key}", getattr(importlib.import_module(module), key))
    for name, value in documented_members():
        yield from _named(name, value)
    for group in "console_scripts", "pytest11", "kubeplug.drivers":
        entries = distribution("kubeplug").entry_points.select(group=group)
        yield from (f"entry point {group} {entry.name}" for entry in entries if entry.load())
    if importlib.util.find_spec("kubeplug.config.schema"):
        yield "python -m kubeplug.config.schema"


def _named(name, value):
    return _parameters(name, value) if inspect.isroutine(value) else [name]


def _commands(name, command):
    yield name
    for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
        yield from (f"{name} {flag}" for flag in option.opts + option.secondary_opts)
        variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
        yield from (f"{name} ${variable}" for variable in variables)
        yield from (f"{name} {max(option.opts, key=len)}={choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from _commands(f"{name} {child}", command.get_command(context, child))


def _schema_keys(path, schema, definitions):
    if reference := schema.get("$ref"):
        schema = definitions[reference.rpartition("/")[2]]
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _schema_keys(f"{path}.{key}", child, definitions)
    nested = [schema[key] for key in ("items", "then", "else") if isinstance(schema.get(key), dict)]
    for child in *nested, *schema.get("anyOf", ()), *schema.get("allOf", ()), *schema.get("oneOf", ()):
        yield from _schema_keys(path, child, definitions)


def surface():
    schema = json.loads((SOURCE / "config/schema.json").read_text())
    chart = json.loads((PINNED.parents[1] / "deploy/helm/kubeplug/values.schema.json").read_text())
    monitoring = "".join(path.read_text() for path in (SOURCE / "daemon/monitoring").glob("*.py"))
    alerts = (PINNED.parents[1] / "deploy/helm/kubeplug/files/alerts.yaml").read_text()
    return {
        *_python(),
        *_documented(),
        *nvidia_variables(),
        *_commands("kubeplug", main),
        *json_keys(),
        *(f"scenario {id}" for id in (*BY_ID, *STEPS)),
        *_schema_keys("config ", schema, schema["definitions"]),
        *_schema_keys("chart ", chart, chart.get("definitions")),
        *(f"metric {name}" for name in re.findall(r'"((?:kubeplug|generic_device_plugin)_\w+)"', monitoring)),
        *(f"alert {name}" for name in re.findall(r"alert: (\w+)", alerts)),
        *(f"route {path}" for path in re.findall(r'"(/\w+)":', monitoring)),
    }


def pinned():
    return set(PINNED.read_text().splitlines()) if PINNED.exists() else set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface() | pinned())))
