"""Says how each section of the config treats its keys, and guesses what an unknown key meant."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import NamedTuple

from msgspec import inspect

from kubeplug.config.document import YamlNode, join
from kubeplug.config.intent import holds_back, lists_nodes, starts_with_a_restriction
from kubeplug.model.key_rules import KeyRules

log = logging.getLogger(__name__)

Record = inspect.StructType | inspect.DataclassType

MAX_UNKNOWN_KEYS = 100

_LONGEST_KEY = 64
_REMARKS = ("comment", "comments", "description", "note", "notes", "remark", "example")

_HOST = KeyRules(lenient=True, trims=True, narrowing="list only what may be given, as in /dev/sd[^a]")
_SLIPS = "kubeplug.drivers.host.slips"
_USB_KEYS = ("vendor", "product", "port", "interface", "node")
_PCI_KEYS = ("vendor", "device", "class", "address", "driver", "node", "permissions")
# NVIDIA's plugin accepts any key, so its users' files have strays. Those that limit access must be right.
_NVIDIA = KeyRules(
    lenient=True,
    narrowing="list the GPUs to leave out in the top-level `exclude`",
    restricting=("renameByDefault", "failRequestsGreaterThanOne", "deviceListStrategy", "mps"),
)

RULES = {
    "kubeplug.config.settings:RunDefaults": KeyRules(trims=True),
    "kubeplug.config.settings:ConfigFile": replace(
        _HOST, aliases={"device": "devices"}, restricting=("api",), neighbour="kubeplug.drivers.host:Host.Options"
    ),
    "kubeplug.config.settings:DriverSection": KeyRules(shorthand="use", trims=True, restricting=("api", "options")),
    "kubeplug.drivers.host.options:HostOptions": replace(_HOST, sized_by="devices"),
    "kubeplug.drivers.host.options:DeviceSection": replace(_HOST, slips=f"{_SLIPS}:in_section"),
    "kubeplug.drivers.host.options:Group": replace(
        _HOST,
        restricting=("each", "mode", "usb", "pci"),
        wider_blank=("each", "mode"),
        slips=f"{_SLIPS}:in_group",
    ),
    "kubeplug.drivers.host.options:PathSelector": replace(
        _HOST,
        shorthand="path",
        restricting=("permissions", "readOnly", "type"),
        wider_blank=("permissions", "readOnly"),
        slips=f"{_SLIPS}:in_path",
        synonyms={"ro": "readOnly", "writable": "readOnly", "access": "permissions", "containerPath": "mountPath"},
    ),
    "kubeplug.drivers.host.options:UsbSelector": replace(
        _HOST,
        selects=True,
        never_blank=_USB_KEYS,
        restricting=(*_USB_KEYS, "serial", "permissions"),
        wider_blank=("serial", "permissions"),
        slips=f"{_SLIPS}:in_hardware",
    ),
    "kubeplug.drivers.host.options:PciSelector": replace(
        _HOST,
        selects=True,
        never_blank=_PCI_KEYS,
        restricting=_PCI_KEYS,
        slips=f"{_SLIPS}:in_hardware",
        synonyms={"product": "device", "slot": "address"},
    ),
    "kubeplug.sharing:SharingOptions": KeyRules(sized_by="sharing"),
    "kubeplug.sharing:SharedResource": KeyRules(wider_blank=("devices",)),
    "kubeplug.drivers.nvidia.options:NvidiaSection": _NVIDIA,
    "kubeplug.drivers.nvidia.options:NvidiaOptions": replace(
        _NVIDIA, restricting=("exclude", "imex"), sized_by="sharing"
    ),
    "kubeplug.drivers.nvidia.options:Mps": replace(
        _NVIDIA, restricting=("renameByDefault", "failRequestsGreaterThanOne", "resources", "daemon")
    ),
    "kubeplug.drivers.nvidia.options:SharedResource": replace(
        _NVIDIA,
        restricting=("devices", "rename"),
        synonyms={"gpus": "devices"},
        wider_blank=("devices",),
        slips="kubeplug.drivers.nvidia.options:SharedResource.slips",
    ),
    "kubeplug.drivers.simulated:SimulatedOptions": KeyRules(sized_by="count"),
}
"""By class, which subclasses inherit. Classes are named and not imported, so that unused drivers are not loaded."""


@cache
def rules_of(section: type) -> KeyRules:
    found = (vars(cls).get("key_rules") or RULES.get(f"{cls.__module__}:{cls.__qualname__}") for cls in section.__mro__)
    return next((rules for rules in found if isinstance(rules, KeyRules)), KeyRules())


@lru_cache(maxsize=256)
def fold(key: str) -> str:
    """Makes `mountPath`, `mountpath`, `mount_path` and `mount-path` one key. `_mountPath` is commented out."""
    return re.sub(r"-|(?<!^)_", "", key.strip()).lower()


def bare(kind: inspect.Type) -> inspect.Type:
    return kind.type if isinstance(kind, inspect.Metadata) else kind


class _KnownKey(NamedTuple):
    key: str
    path: str
    restricts: bool


class UnknownKeys:
    """Judges the unknown keys of one document, whose type is `root`. Those that start with `x-` hold anchors."""

    def __init__(self, root: inspect.Type, root_path: str) -> None:
        self._root = root
        self._root_path = root_path
        self._ignored: set[tuple[type, str]] = set()

    def report(self, key: str, item: YamlNode, record: Record, path: str) -> None:
        """Warns once if the key can safely be ignored, and otherwise raises `ConfigError`."""
        if key.startswith("x-"):
            return
        if key.startswith("_") and rules_of(record.cls).lenient and len(self._ignored) < MAX_UNKNOWN_KEYS:
            if (record.cls, key) not in self._ignored:
                log.warning("%s", item.error(join(path, key[:80]), "ignored, as the '_' comments it out"))
            self._ignored.add((record.cls, key))
            return
        excludes = holds_back(fold(key)[:_LONGEST_KEY], item) or starts_with_a_restriction(key[:_LONGEST_KEY], item)
        if (record.cls, key) in self._ignored and not excludes:
            return
        place = join(path, key[:80])
        if len(self._ignored) >= MAX_UNKNOWN_KEYS:
            raise item.error(place, f"more than {MAX_UNKNOWN_KEYS} unknown keys; check that it is the right file")
        known_here = [field.encode_name for field in record.fields]
        if (meant := self._likely_meant(key, record, path)) is None:
            known = ", ".join(known_here)
            advice = f"the keys here are {known}" if known else "there are no keys here, so remove it"
        elif meant.path == join(path, meant.key):
            advice = f"did you mean {meant.key!r}?"
        else:
            advice = f"did you mean {meant.path}? Check its indentation"
        rules = rules_of(record.cls)
        restricts = meant.restricts if meant else rules.selects and fold(key) not in _REMARKS
        # Whatever it is called, a list of nodes beside a group's own may be those to leave out.
        excludes |= (
            not meant
            and not {"paths", "path", "groups"}.isdisjoint(known_here)
            and fold(key) not in _REMARKS
            and lists_nodes(item)
        )
        if not rules.lenient:
            raise item.error(place, f"unknown key; {advice}")
        if excludes and not meant:
            advice = f"it would hold nothing back, so {rules.narrowing}; {advice}"
        if restricts or excludes:
            item.refuse(place, f"unknown key; {advice}")
        else:
            log.warning("%s", item.error(place, f"unknown key, ignored; {advice}"))
        self._ignored.add((record.cls, key))

    def _likely_meant(self, key: str, record: Record, path: str) -> _KnownKey | None:
        """Finds a key of that name elsewhere, or else a similar name: here first, then anywhere."""
        nearby = list(_known_keys(record, path))
        siblings = [known for known in nearby if known.path == join(path, known.key)]
        anywhere = [*nearby, *_known_keys(self._root, self._root_path)]
        synonyms = {fold(word): fold(meant) for word, meant in rules_of(record.cls).synonyms.items()}
        typed = fold(key)[:_LONGEST_KEY]
        typed = synonyms.get(typed, typed)
        for candidates, cutoff in (siblings, 0.85), (anywhere, 1.0), (siblings, 0.7), (anywhere, 0.8):
            by_name = {fold(known.key): known for known in reversed(candidates)}
            if matches := get_close_matches(typed, by_name, 1, cutoff):
                return by_name[matches[0]]
        return next((known for known in siblings if _is_related(typed, fold(known.key))), None)


def _is_related(typed: str, key: str) -> bool:
    """Whether they share a stem, as `serialNumber` does with `serial`, and `perms` with `permissions`."""
    return len(key) >= 4 and (typed.startswith(key[:4]) or typed.endswith(key))


def _known_keys(kind: inspect.Type, path: str, enclosing: tuple[type, ...] = ()) -> Iterator[_KnownKey]:
    """Yields every key in and below a type, a section's own before those of its parts."""
    kind = bare(kind)
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _known_keys(member, path, enclosing)
    elif isinstance(kind, inspect.CollectionType):
        yield from _known_keys(kind.item_type, f"{path}[]", enclosing)
    elif isinstance(kind, Record) and kind.cls not in enclosing:
        rules = rules_of(kind.cls)
        for each in kind.fields:
            yield _KnownKey(each.encode_name, join(path, each.encode_name), each.encode_name in rules.restricting)
        for each in kind.fields:
            yield from _known_keys(each.type, join(path, each.encode_name), (*enclosing, kind.cls))
        if rules.neighbour:
            yield from _known_keys(inspect.type_info(resolve_name(rules.neighbour)), path)
