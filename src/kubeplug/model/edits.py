"""What a container gets along with a device."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Literal

from kubeplug.errors import KubeplugError
from kubeplug.model.frozen import EMPTY, assign, freeze_mapping, freeze_path, freeze_sequence

HookName = Literal["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]

GRANT_CDI_KIND = "k8s.kubeplug/grant"
"""Of the CDI specs that hold what an Allocate's reply cannot."""


@dataclass(frozen=True, slots=True, init=False)
class DeviceNode:
    """A device file. `permissions` are letters of `rwm`."""

    host_path: str
    container_path: str
    permissions: str
    uid: int | None
    gid: int | None
    file_mode: int | None

    def __init__(
        self,
        host_path: str | PathLike[str],
        container_path: str | PathLike[str] | None = None,
        permissions: str = "rw",
        *,
        uid: int | None = None,
        gid: int | None = None,
        file_mode: int | None = None,
    ) -> None:
        _assign_paths(self, host_path, container_path)
        assign(self, permissions=permissions, uid=uid, gid=gid, file_mode=file_mode)


@dataclass(frozen=True, slots=True, init=False)
class Mount:
    """A bind mount of a file or a directory. `options`, such as `nosuid`, are added to those of any bind mount."""

    host_path: str
    container_path: str
    read_only: bool
    options: Sequence[str] = ()

    def __init__(
        self,
        host_path: str | PathLike[str],
        container_path: str | PathLike[str] | None = None,
        read_only: bool = False,
        *,
        options: Sequence[str] = (),
    ) -> None:
        _assign_paths(self, host_path, container_path)
        assign(self, read_only=read_only, options=options)
        self.__post_init__()

    def __post_init__(self) -> None:  # msgspec restores a stored one with this alone.
        assign(self, options=freeze_sequence(self.options))


@dataclass(frozen=True, slots=True, init=False)
class Hook:
    """A program of the host that the container runtime runs, with the container's state as JSON on its stdin.

    As in CDI and `execv`, `args` start with the program's name. `timeout` is in whole seconds.
    """

    name: HookName
    path: str
    args: Sequence[str] = ()
    env: Mapping[str, str] = EMPTY
    timeout: int | None = None

    def __init__(
        self,
        name: HookName,
        path: str | PathLike[str],
        args: Sequence[str | PathLike[str]] = (),
        *,
        env: Mapping[str, str] = EMPTY,
        timeout: int | None = None,
    ) -> None:
        assign(self, name=name, path=freeze_path(path), args=args, env=env, timeout=timeout)
        self.__post_init__()

    def __post_init__(self) -> None:  # msgspec restores a stored one with this alone.
        assign(self, args=tuple(map(freeze_path, freeze_sequence(self.args))), env=freeze_mapping(self.env))


def _assign_paths(instance: object, host_path: object, container_path: object) -> None:
    assign(instance, host_path=freeze_path(host_path), container_path=freeze_path(container_path or host_path))


@dataclass(frozen=True, slots=True, kw_only=True)
class Edits:
    """Changes to a container. What the API in use cannot carry is an error, never dropped."""

    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    """For the container runtime. Device plugins only."""
    cdi_devices: Sequence[str] = ()
    """Qualified names, such as `vendor.com/class=name`, that a CDI spec on the host defines."""
    groups: Sequence[int] = ()
    """Extra group IDs for the container's process."""
    hooks: Sequence[Hook] = ()

    def __post_init__(self) -> None:
        assign(
            self,
            nodes=freeze_sequence(self.nodes),
            mounts=freeze_sequence(self.mounts),
            env=freeze_mapping(self.env),
            annotations=freeze_mapping(self.annotations),
            cdi_devices=freeze_sequence(self.cdi_devices),
            groups=freeze_sequence(self.groups),
            hooks=freeze_sequence(self.hooks),
        )

    def __or__(self, other: "Edits") -> "Edits":
        """Combines the two. As with dicts, `other` wins for a variable, an annotation or a container path."""
        return replace(
            Edits.merge(replace(part, nodes=(), mounts=(), env={}, annotations={}) for part in (self, other)),
            nodes=tuple({node.container_path: node for node in (*self.nodes, *other.nodes)}.values()),
            mounts=tuple({mount.container_path: mount for mount in (*self.mounts, *other.mounts)}.values()),
            env={**self.env, **other.env},
            annotations={**self.annotations, **other.annotations},
        )

    @staticmethod
    def merge(parts: Iterable["Edits"]) -> "Edits":
        """Merges the edits of several devices in one container, in order and without repeats.

        Different values of one variable or annotation are joined with commas, which is how such variables
        list devices, and JSON objects become one. Raises `KubeplugError` where one part would hide or undo another,
        as two host paths for one container path would, or a writable mount beside a read-only one.
        """
        parts = list(parts)
        return Edits(
            nodes=_merge_nodes(node for part in parts for node in part.nodes),
            mounts=_merge_mounts(mount for part in parts for mount in part.mounts),
            env=_join_values(part.env for part in parts),
            annotations=_join_values(part.annotations for part in parts),
            cdi_devices=tuple(dict.fromkeys(name for part in parts for name in part.cdi_devices)),
            groups=tuple(dict.fromkeys(group for part in parts for group in part.groups)),
            hooks=_distinct([hook for part in parts for hook in part.hooks]),
        )


def _distinct(hooks: Sequence[Hook]) -> Sequence[Hook]:
    try:
        return tuple(dict.fromkeys(hooks))
    except TypeError:  # One has a value of the wrong type, which `validation` names.
        return hooks


def _merge_nodes(nodes: Iterable[DeviceNode]) -> list[DeviceNode]:
    merged: dict[str, DeviceNode] = {}
    for node in nodes:
        if (earlier := merged.setdefault(node.container_path, node)) != node:
            _require_same_source(earlier, node)
            merged[node.container_path] = replace(
                earlier,
                permissions="".join(dict.fromkeys(earlier.permissions + node.permissions)),
                uid=_agreed("uid", earlier, node),
                gid=_agreed("gid", earlier, node),
                file_mode=_agreed("file_mode", earlier, node),
            )
    return list(merged.values())


def _agreed(field: str, first: DeviceNode, second: DeviceNode) -> int | None:
    values: set[int] = {getattr(first, field), getattr(second, field)} - {None}
    if len(values) > 1:
        raise KubeplugError(f"devices of one container disagree on the {field} of {first.container_path}; set one")
    return next(iter(values), None)


def _merge_mounts(mounts: Iterable[Mount]) -> list[Mount]:
    merged: dict[str, Mount] = {}
    for mount in mounts:
        if (earlier := merged.setdefault(mount.container_path, mount)) != mount:
            _require_same_source(earlier, mount)
            if earlier.read_only == mount.read_only and set(earlier.options) == set(mount.options):
                continue
            clash = (
                "have two sets of options" if earlier.read_only == mount.read_only else "be both read-only and writable"
            )
            raise KubeplugError(
                f"{mount.container_path} would {clash} in one container; "
                "make the mounts alike, or give them different container paths"
            )
    return list(merged.values())


def _require_same_source(first: DeviceNode | Mount, second: DeviceNode | Mount) -> None:
    if first.host_path != second.host_path:
        raise KubeplugError(
            f"{first.host_path} and {second.host_path} would both be {first.container_path} in one "
            "container; give them different container paths, or ask for one device a container"
        )


def _join_values(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            values.setdefault(key, {})[value] = None
    return {key: _join_lists(key, list(distinct)) for key, distinct in values.items()}


def _join_lists(key: str, lists: list[str]) -> str:
    if len(lists) == 1:
        return lists[0]
    if all(objects := [_members(text) for text in lists]):
        members = {name: member for each in objects for name, member in each.items()}
        if all(each.items() <= members.items() for each in objects):
            return _object(members[name] for name in sorted(members))
    if key.endswith("_PATH") or key == "PATH" or any(mark in text for text in lists for mark in '{["'):
        raise KubeplugError(
            f"devices of one container disagree on {key}, which is not a list with commas; "
            "set it once, in the driver's prepare hook"
        )
    return ",".join(dict.fromkeys(item for text in lists for item in text.split(",") if item))


def items_of(value: str) -> list[str]:
    """Returns the parts by which values are joined: a JSON object's members, or else what is between commas."""
    return list(_members(value).values()) or value.split(",")


def with_only(value: str, is_kept: Callable[[str], bool]) -> str:
    """Takes some of `items_of` out of a value."""
    if (kept := list(filter(is_kept, items := items_of(value)))) == items:
        return value
    return _object(kept) if _members(value) else ",".join(kept)


def _members(text: str) -> dict[str, str]:
    """If it is a JSON object, returns each member as `"name":value`, by its name."""
    try:
        members = json.loads(text) if text.lstrip().startswith("{") else {}
        return {
            name: json.dumps({name: value}, separators=(",", ":"), sort_keys=True, allow_nan=False)[1:-1]
            for name, value in members.items()
        }
    except (ValueError, RecursionError):
        return {}


def _object(members: Iterable[str]) -> str:
    return f"{{{','.join(members)}}}"
