"""Types YAML that has no schema as kubectl does, since a driver in Go refuses the text "0.5" for a number."""

import math
import re
from contextlib import suppress
from typing import Any

from kubeplug.config.document import YamlNode, join

_BOOLEANS = {
    spelling: value
    for value, words in ((True, ("true", "yes", "y", "on")), (False, ("false", "no", "n", "off")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INT64 = range(-(2**63), 2**63)


def as_kubectl_sends(node: YamlNode, path: str = "") -> Any:
    """Returns JSON data, or raises `ConfigError`. Keys stay text."""
    if isinstance(node.value, dict):
        return {key: as_kubectl_sends(item, join(path, key)) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [as_kubectl_sends(item, f"{path}[{index}]") for index, item in enumerate(node.value)]
    if node.value is None or node.quoted:
        return node.value
    if _NOT_FINITE.fullmatch(node.value):
        raise node.error(path, "JSON has no such number; quote it if it is text")
    return _BOOLEANS.get(node.value, node.value) if (number := _number(node.value)) is None else number


def _number(word: str) -> int | float | None:
    if word.startswith("_") or not word.isascii():
        return None
    digits = word.replace("_", "")
    with suppress(ValueError):
        if (whole := int(digits, 8 if _OCTAL.fullmatch(digits) else 0)) in _INT64:
            return whole
    if not _DECIMAL.fullmatch(digits) or math.isinf(number := float(digits)):
        return None
    return int(number) if number.is_integer() and int(number) in _INT64 else number
