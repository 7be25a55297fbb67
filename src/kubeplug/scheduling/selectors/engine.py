"""Kubernetes' environment for device selectors, on cel-expr-python."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel  # type: ignore[import-untyped]

from kubeplug.cluster.api import Object
from kubeplug.model.text import is_utf8, printable, truncated
from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.scheduling.selectors.errors import CannotEvaluate, SelectorError, no_such_key
from kubeplug.scheduling.selectors.library import QUANTITY, functions
from kubeplug.scheduling.selectors.rewriting import patterns, rewritten
from kubeplug.scheduling.selectors.values import quantity, semver

_EXTENSIONS = """
extensions:
- name: bindings
- name: optional
- {name: strings, version: 2}
- name: lists
- name: sets
- name: two-var-comprehensions
"""
_LONGEST_PROBLEM = 300
_PRESENCE = re.compile(r"\bhas\(\s*device\.\w+\s*\)")  # The checker would take it for the field itself.
_LEFT_OUT = re.compile(r"undeclared reference to '(url|isURL|ip|isIP|cidr|isCIDR|format|includes)'")


def check(expression: str) -> None:
    _program(expression)


def first_unmet(expressions: Sequence[str], device: PublishedDevice) -> int | None:
    activation = None
    for index, expression in enumerate(expressions):
        program = _program(expression)
        try:
            activation = activation or _environment(for_checking=False).Activation({"device": _variable(device)})
            result = program.eval(activation)
        except (RuntimeError, ValueError) as error:
            raise SelectorError(expression, _in_kubernetes_words(str(error), device)) from None
        if (value := result.value()) is False:
            return index
        if result.type() == cel.Type.ERROR:
            raise SelectorError(expression, _in_kubernetes_words(value, device))
        if value is not True:
            problem = f"CEL result of type {result.type().name().lower()} could not be converted to bool"
            raise SelectorError(expression, problem)
    return None


@cache
def _environment(*, for_checking: bool) -> cel.Env:
    """No value of the library can have a device's type, so a selector is checked in one and runs in another."""
    text, variables = cel.Type.STRING, {"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)}
    if for_checking:
        variables |= {
            "device.driver": text,
            "device.allowMultipleAllocations": cel.Type.BOOL,
            "device.attributes": cel.Type.Map(text, cel.Type.Map(text, cel.Type.DYN)),
            "device.capacity": cel.Type.Map(text, cel.Type.Map(text, QUANTITY)),
        }
    config = cel.NewEnvConfigFromYaml(_EXTENSIONS)
    ours = cel.CelExtension("kubernetes", functions(for_checking=for_checking))
    return cel.NewEnv(config=config, variables=variables, extensions=[ours])


def _program(expression: str) -> cel.Expression:
    if isinstance(program := _compiled(expression), str):
        raise CannotEvaluate(expression, f"compilation failed: {program}")
    return program


@lru_cache(256)
def _compiled(expression: str) -> cel.Expression | str:
    """Returns the program, or why it does not compile."""
    if not is_utf8(expression):
        return "it is not valid UTF-8"
    try:
        kind = _environment(for_checking=True).compile(_PRESENCE.sub("true", expression)).return_type()
        if kind not in (cel.Type.BOOL, cel.Type.DYN):
            return f"must evaluate to bool, not {kind.name().lower()}"
        for pattern in patterns(parsed := _parse(expression)):
            if (tried := _matcher().eval(data={"pattern": pattern})).type() == cel.Type.ERROR:
                return _plain(tried.value())
        return _environment(for_checking=False).deserialize(rewritten(parsed, _parse))
    except Exception as error:  # The library and protobuf have no common class for what they refuse.
        if left_out := _LEFT_OUT.search(str(error)):
            return f"kubeplug lacks Kubernetes' function {left_out[1]}; compare strings instead"
        return _plain(str(error))


@lru_cache(8)
def _parse(expression: str) -> bytes:
    return bytes(_environment(for_checking=False).compile(expression, disable_check=True).serialize())


@cache
def _matcher() -> cel.Expression:
    return cel.NewEnv(variables={"pattern": cel.Type.STRING}).compile("''.matches(pattern)")


def _variable(device: PublishedDevice) -> dict[str, Any]:
    attributes: dict[str, Object] = {}
    capacity: dict[str, Object] = {}
    for domain, name, entry in device.by_domain("attributes"):
        for kind, value in entry.items():
            attributes.setdefault(domain, {})[name] = semver(value) if kind == "version" else value
    for domain, name, entry in device.by_domain("capacity"):
        capacity.setdefault(domain, {})[name] = quantity(entry["value"])
    return {
        "driver": device.driver,
        "allowMultipleAllocations": device.is_shareable,
        "attributes": attributes,
        "capacity": capacity,
    }


def _in_kubernetes_words(message: str, device: PublishedDevice) -> str:
    if missing := re.search(r"Key not found in map : \"?([^\"]*)", message):
        return no_such_key(printable(missing[1][:80]), device)
    message = re.sub(r"No matching overloads found( :)?", "no such overload:", message)
    return _plain(re.sub(r"\bstruct\b", "version or quantity", message))


def _plain(message: str) -> str:
    """The first line, without the library's status codes."""
    line = re.sub(r"^([A-Z_]+: )+| \[[A-Z_]+\]$| \(in container ''\)|kubeplug\.cel\.", "", message.partition("\n")[0])
    line = re.sub(r"^<input>:(\d+):(\d+):", r"line \1, column \2:", line)
    return truncated(printable(line), _LONGEST_PROBLEM)
