"""What to run, and how long to wait for it."""

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from kubeplug.check.inputs import Manifest
from kubeplug.check.process import Launch
from kubeplug.errors import ConfigError
from kubeplug.model.text import name_some, printable
from kubeplug.node.layout import STANDARD_ROOT, Layout
from kubeplug.node.releases import NEWEST

STANDARD = Layout(STANDARD_ROOT)
STATIC_CDI, GENERATED_CDI = Path("/etc/cdi"), Path("/var/run/cdi")

_PLACEHOLDERS = ("plugin_dir", "root", "cdi_dir", "node_name", "kubeconfig")
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({'|'.join(_PLACEHOLDERS)})\}}")
# Each of these would lead the plugin to the cluster, the node or the service manager of the checker itself.
_WITHHELD = (
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "KUBEPLUG_KUBECONFIG",
    "KUBEPLUG_NODE_NAME",
    "NOTIFY_SOCKET",
)


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """In seconds."""

    wait: float
    """For one answer, or one recovery."""
    start: float
    """From the start of a process until it serves."""
    slices: float
    """Until deleted slices are back. Kubernetes' own library may take a minute, which is slow and not a loss."""
    slow: float
    """A recovery that takes longer gets a warning."""

    @classmethod
    def of(cls, timeout: float) -> Self:
        return cls(wait=timeout, start=timeout * 2, slices=timeout * 7, slow=timeout / 5)


@dataclass(frozen=True, kw_only=True)
class CheckSettings:
    command: Sequence[str]
    timeouts: Timeouts = field(default_factory=lambda: Timeouts.of(10))
    kubelet_version: str = NEWEST
    standard_paths: bool = False
    kubeconfig: Path | None = None
    host_root: Path = Path("/")
    parameters: Mapping[str, Any] | None = None
    """The opaque configuration of every claim that a scenario makes."""
    manifests: Sequence[Manifest] = ()
    shared: Sequence[str] = ()
    """Patterns of the resources whose IDs stand for one device on purpose."""
    exclusive: Sequence[str] = ()
    """Patterns of those in which each ID is a device of its own."""

    def uses(self, placeholder: str) -> bool:
        return any(placeholder in _PLACEHOLDER.findall(word) for word in self.command)

    @property
    def knows_the_node(self) -> bool:
        return self.standard_paths or self.uses("plugin_dir") or self.uses("root")

    def check(self, real_kubelet: Path = STANDARD.kubelet_socket) -> None:
        """Raises `ConfigError` for what can be known to be wrong before anything runs."""
        _check_program(self.command[0])
        for word in self.command:
            for written in re.findall(r"(?<!\$)\{([\w-]+)\}", word):
                meant = re.sub("directory$", "dir", written.lower().replace("-", "_"))
                if meant != written and meant in _PLACEHOLDERS:
                    raise ConfigError(f"{{{written}}} is not a placeholder; write {{{meant}}}")
        if not self.knows_the_node and os.path.exists(real_kubelet):
            raise ConfigError(
                f"this machine has a kubelet ({real_kubelet}), and nothing in the command keeps the plugin from it; "
                "pass {plugin_dir} or {root} in the plugin's arguments, or use --standard-paths"
            )

    def check_against(self, resources: Collection[str], drivers: Collection[str]) -> None:
        """Raises `ConfigError` for a flag that does not fit what the plugin has turned out to serve."""
        if self.parameters is not None and not drivers:
            raise ConfigError("--parameters is for a DRA driver's claims, and this is a device plugin; leave it out")
        resources = [*resources, *drivers]
        served = printable(name_some(resources)) or "none"
        for flag, patterns in ("--shared", self.shared), ("--exclusive", self.exclusive):
            for pattern in patterns:
                if not any(fnmatchcase(name, pattern) for name in resources):
                    raise ConfigError(f"{flag} {pattern!r} matches no resource or driver; it serves {served}")
        for name in resources:
            if _matches(name, self.shared) and _matches(name, self.exclusive):
                raise ConfigError(f"both --shared and --exclusive match {name}; narrow one")

    def is_shared(self, resource: str) -> bool | None:
        """None if the user has not said."""
        return _matches(resource, self.shared) or (False if _matches(resource, self.exclusive) else None)

    def launch(self, layout: Layout, node_name: str, kubeconfig: Path) -> Launch:
        values = {
            "plugin_dir": str(layout.device_plugins),
            "root": str(layout.root),
            "cdi_dir": str(layout.cdi),
            "node_name": node_name,
            "kubeconfig": str(kubeconfig),
        }
        environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD} | {
            "KUBECONFIG": values["kubeconfig"],
            "NODE_NAME": node_name,
            "KUBEPLUG_PLUGIN_DIRECTORY": values["plugin_dir"],
            "KUBEPLUG_KUBELET_ROOT": values["root"],
            "KUBEPLUG_CDI_DIR": values["cdi_dir"],
        }
        command = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in self.command]
        return Launch(command, environment, {str(path): str(to) for path, to in self.redirects(layout).items()})

    def redirects(self, layout: Layout) -> Mapping[Path, Path]:
        if not self.standard_paths:
            return {}
        return {
            STANDARD.root: layout.root,
            GENERATED_CDI: layout.cdi,
            STATIC_CDI: layout.static_cdi,
            Path("/proc/sys/kernel/random/boot_id"): layout.boot_id,
        }

    def locate(self, path: str | Path, layout: Layout) -> Path:
        """Where the checker finds what the plugin calls a path on the host."""
        path = Path("/", path)
        for seen, real in {layout.root: layout.root, **self.redirects(layout)}.items():
            if path.is_relative_to(seen):
                return real / path.relative_to(seen)
        return self.host_root / path.relative_to("/")


def _matches(resource: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(resource, pattern) for pattern in patterns)


def _check_program(program: str) -> None:
    if shutil.which(program):
        return
    if " " in program and shutil.which(program.split()[0] if program.strip() else ""):
        problem = "no such program; give the command and its arguments as separate words, not in one pair of quotes"
    elif re.match(r"\w+=", program):
        problem = "no such program; to set variables, put `env` before them"
    elif not os.path.exists(program):
        problem = "no such file" if "/" in program else "no such program on PATH"
    elif "/" not in program and not os.path.isdir(program):
        problem = f"no such program on PATH; write ./{program}"
    else:
        problem = "it is a directory" if os.path.isdir(program) else "it is not executable; use chmod +x"
    raise ConfigError(f"cannot run {program!r}: {problem}")
