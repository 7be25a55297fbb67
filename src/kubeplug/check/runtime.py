"""What a container runtime would make of a plugin's answer, on this machine or under `--host-root`."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kubeplug.check.scenario import Skip, some
from kubeplug.check.settings import GENERATED_CDI, STATIC_CDI, CheckSettings
from kubeplug.check.sharing import Contents
from kubeplug.model.edits import Edits
from kubeplug.node.layout import Layout
from kubeplug.node.pods import Rejection
from kubeplug.node.runtime.cdi import CdiError, numbered_nodes, resolve_cdi
from kubeplug.node.runtime.links import follow_links
from kubeplug.node.runtime.refusals import require_runnable


class Runtime:
    def __init__(self, settings: CheckSettings, layout: Layout) -> None:
        self._settings, self._layout = settings, layout
        self._is_real_host = settings.host_root == Path("/")
        directories = self.locate(STATIC_CDI), self.locate(GENERATED_CDI), layout.static_cdi, layout.cdi
        self.cdi_directories = list(dict.fromkeys(directories))

    def locate(self, path: str | Path) -> Path:
        return self._settings.locate(path, self._layout)

    def exists(self, path: str) -> bool:
        return bool(path) and os.path.exists(self.locate(path))

    def is_device(self, path: str) -> bool:
        with suppress(OSError, ValueError):
            return _is_device(self.locate(path))
        return False

    def contents(self, edits: Edits) -> Contents:
        """What is in the container, whatever links and CDI names lead there. A name with no spec stands for itself."""
        parts, rest = [edits], {f"{key}={value}" for key, value in edits.annotations.items()}
        try:
            parts.append(resolve_cdi(edits.cdi_devices, *self.cdi_directories))
        except CdiError:
            rest.update(edits.cdi_devices)
        rest.update(mount.host_path for part in parts for mount in part.mounts)
        rest.update(f"{name}={value}" for part in parts for name, value in part.env.items())
        rest.update(" ".join((hook.path, *hook.args)) for part in parts for hook in part.hooks)
        nodes = (self.real_path(node.host_path) for part in parts for node in part.nodes)
        return Contents(frozenset(nodes), frozenset(rest))

    def like(self, path: str) -> set[str]:
        """The host's other paths that differ only in their number, as /dev/foo1 does from /dev/foo0."""
        if not (found := re.fullmatch(r"(/.*/)([^/.\d]*)\d+", path)):
            return set()
        directory, stem = found.groups()
        with suppress(OSError, ValueError):
            names = os.listdir(self.locate(directory))
            return {directory + name for name in names if re.fullmatch(rf"{re.escape(stem)}\d+", name)} - {path}
        return set()

    def real_path(self, host_path: str) -> str:
        path = follow_links(host_path, self._layout)
        return os.path.realpath(path) if self._is_real_host and self.is_device(path) else path

    def node_problem(self, path: str) -> str:
        """Why the runtime cannot give a container the device at this host path."""
        if not path.startswith("/"):
            return "is not an absolute path"
        try:
            mode = (found := self.locate(path)).stat().st_mode
            # A made-up host root has plain files, since only root can make device nodes.
            if self._is_real_host and stat.S_ISDIR(mode) and not any(map(_is_device, found.rglob("*"))):
                return "is a directory with no device in it"
        except PermissionError:
            raise Skip(f"this user may not look at {some([path])}") from None
        except (OSError, ValueError):
            return "is a dangling link" if os.path.islink(self.locate(path)) else "does not exist"
        if stat.S_ISSOCK(mode):
            return "is a socket, which must be a mount"
        return "is a plain file" if stat.S_ISREG(mode) and self._is_real_host else ""

    def unresolved(self, cdi_names: Iterable[str]) -> list[str]:
        """Says why a runtime would refuse these CDI names, or what their specs name, if it would."""
        try:
            injected = resolve_cdi(sorted(cdi_names), *self.cdi_directories)
        except CdiError as error:
            return [str(error)]
        return [*refusals(replace(injected, nodes=())), *self._missing_on_host(injected)]

    def _missing_on_host(self, injected: Edits) -> Iterator[str]:
        for node in injected.nodes:
            problem = self.node_problem(follow_links(node.host_path, self._layout))
            if problem and node.container_path not in numbered_nodes(*self.cdi_directories):
                yield f"the device {node.host_path!r} of its CDI spec {problem}"
        if not self._is_real_host:  # A made-up machine need not have a driver's libraries and programs.
            return
        for mount in injected.mounts:  # A source such as `tmpfs` is no path.
            if mount.host_path.startswith("/") and self._is_missing(mount.host_path):
                yield f"the mount {mount.host_path!r} of its CDI spec does not exist"
        for hook in injected.hooks:  # One that runs in the container, or after its start, cannot be judged here.
            if hook.name in ("prestart", "createRuntime", "createContainer") and self._is_missing(hook.path):
                yield f"the hook {hook.path!r} of its CDI spec does not exist"

    def _is_missing(self, path: str) -> bool:
        try:
            self.locate(path).stat()
        except (OSError, ValueError) as error:
            return not isinstance(error, PermissionError)
        return False


def refusals(edits: Edits) -> list[str]:
    """What a runtime refuses on any host."""
    try:
        require_runnable("", edits)
    except Rejection as rejection:
        return [str(rejection).removeprefix(": ")]
    return []


def _is_device(path: Path) -> bool:
    return path.is_char_device() or path.is_block_device()
