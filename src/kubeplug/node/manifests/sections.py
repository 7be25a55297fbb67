"""Reads parts of Kubernetes manifests, with errors that name the line and the field."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeVar

from kubeplug.config.convert import Unread, convert
from kubeplug.config.document import MAX_VALUES, YamlNode, join
from kubeplug.config.kubectl import as_kubectl_sends
from kubeplug.errors import ConfigError
from kubeplug.model.dra_names import CLASS_RESOURCE_PREFIX
from kubeplug.model.names import DNS_SUBDOMAIN, resource_name_problem
from kubeplug.model.quantity import parse_quantity
from kubeplug.model.text import printable, truncated

T = TypeVar("T")

_LONGEST_KEY = 253 + 1 + 63  # That of a resource.
_NATIVE = re.compile(r"cpu|memory|ephemeral-storage|hugepages-.*|.*kubernetes\.io/.*")


class Section:
    """One mapping of a manifest. A Pod has many keys that we skip, so only a near miss of `keys` is an error."""

    def __init__(self, node: YamlNode, path: str, keys: Collection[str] = (), misplaced: Collection[str] = ()) -> None:
        self._node, self._path = node, path
        self.entries = node.require_mapping(path)
        for key in self.entries:
            if key in misplaced:
                raise self.error(key, "does not belong here; check its indentation")
            if key not in keys and (meant := get_close_matches(key[:_LONGEST_KEY], keys, 1, 0.82)):
                raise self.error(key, f"unknown key; did you mean {meant[0]!r}?")

    def _child(self, key: str) -> YamlNode:
        return self.entries.get(key) or replace(self._node, value=None)

    def has(self, key: str) -> bool:
        return self._child(key).value is not None

    def place(self, key: str) -> str:
        return f"{self._child(key).place}: {join(self._path, key)}"

    def error(self, key: str, problem: str) -> ConfigError:
        return self._child(key).error(
            join(self._path, truncated(printable(key[: _LONGEST_KEY + 1]), _LONGEST_KEY)), problem
        )

    def section(self, key: str, keys: Collection[str] = (), *, only: bool = False) -> "Section":
        found = Section(self._child(key), join(self._path, key), keys)
        return found.only(keys) if only else found

    def limit(self, key: str, found: int, most: int, unit: str) -> None:
        if found > most:
            raise self.error(key, f"more than the limit of {most:,} {unit}; use fewer")

    def items(self, key: str, most: int = MAX_VALUES) -> list[Unread]:
        self.limit(key, len(self._child(key).as_list), most, "entries")
        if isinstance(self._child(key).value, dict):
            raise self.error(key, "expected a list; start each item with '-'")
        return convert(self._child(key), list[Unread], join(self._path, key))

    def sections(
        self, key: str, keys: Collection[str] = (), *, only: bool = False, most: int = MAX_VALUES
    ) -> list["Section"]:
        found = [Section(item.node, item.path, keys) for item in self.items(key, most)]
        return [section.only(keys) for section in found] if only else found

    def only(self, keys: Collection[str]) -> "Section":
        """Refuses all other keys, for a part in which every key matters."""
        for key in self.entries:
            if key not in keys:
                raise self.error(key, f"not known to this node, which reads {', '.join(keys)} here")
        return self

    def read(self, key: str, schema: type[T], default: T) -> T:
        node = self._child(key)
        return default if node.value is None else convert(node, schema, join(self._path, key))

    def as_json(self) -> dict[str, Any]:
        return {key: as_kubectl_sends(item, join(self._path, key)) for key, item in self.entries.items()}

    def required(self, key: str, rule: re.Pattern[str]) -> str:
        if not (name := self.name(key, rule)):
            raise self.error(key, "missing; add it")
        return name

    def text(self, key: str) -> str:
        return self.read(key, str, "")

    def name(self, key: str, rule: re.Pattern[str]) -> str:
        return self.text(key) and checked_name(self._child(key), join(self._path, key), rule)

    def counts(self) -> dict[str, int]:
        """Reads `limits` or `requests`, and keeps the extended resources."""
        counts = {}
        for resource in self.entries:
            if resource.startswith(CLASS_RESOURCE_PREFIX):
                if not DNS_SUBDOMAIN.fullmatch(resource.removeprefix(CLASS_RESOURCE_PREFIX)):
                    raise self.error(
                        resource, f"expected a DeviceClass's name, as in {CLASS_RESOURCE_PREFIX}gpu.example.com"
                    )
            elif _NATIVE.fullmatch(resource):
                continue
            elif problem := resource_name_problem(resource[: _LONGEST_KEY + 1]):
                raise self.error(resource, problem)
            if (count := _whole_number(text := self.text(resource).strip())) is None:
                raise self.error(resource, f"expected a whole number of devices, found {text[:80]!r}")
            counts[resource] = count
        return counts


def _whole_number(quantity: str) -> int | None:
    with suppress(ValueError):
        if (value := parse_quantity(quantity)).denominator == 1:
            return int(value)
    return None


def checked_object_name(name: str, source: str) -> str:
    return checked_name(YamlNode(name, source), "name", DNS_SUBDOMAIN)


def checked_name(node: YamlNode, path: str, rule: re.Pattern[str]) -> str:
    if not rule.fullmatch(name := str(node.value)):
        advice = "use up to 63 lower-case letters, digits and '-', with a letter or digit first and last"
        raise node.error(path, f"{name[:80]!r} is not a valid name; {advice}")
    return name
