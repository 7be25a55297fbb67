"""The files of a node."""

import os
import shutil
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.system.files import read_regular_file
from kubeplug.wire.methods import KUBELET_SOCKET
from kubeplug.wire.rpc import check_socket_path

STANDARD_ROOT = Path("/var/lib/kubelet")
_REAL_KUBELETS_FILE = "cpu_manager_state"


class Layout:
    """The paths under a node's root, most of them as under /var/lib/kubelet."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.device_plugins = root / "device-plugins"
        self.kubelet_socket = self.device_plugins / KUBELET_SOCKET
        self.checkpoint = self.device_plugins / "kubelet_internal_checkpoint"
        self.plugins_registry = root / "plugins_registry"
        self.plugins = root / "plugins"
        self.pod_resources_socket = root / "pod-resources" / KUBELET_SOCKET
        self.dra_checkpoint = root / "dra_manager_state"
        self.cdi = root / "cdi"
        self.static_cdi = root / "cdi-static"
        """Stands for /etc/cdi, which a reboot does not erase."""
        self.boot_id = root / "boot_id"
        self.kubeconfig = root / "kubeconfig"
        self.control_socket = root / "control.sock"
        self.lock = root / ".node" / "lock"

    def check_unused(self) -> None:
        """Refuses a root on which a kubelet serves, since starting would delete its sockets and its plugins'."""
        for path in self.kubelet_socket, self.pod_resources_socket, self.root / KUBELET_SOCKET:
            check_socket_path(path)
            if _accepts(path):
                raise KubeplugError(f"a kubelet is serving on {path}; use another root directory, or stop it first")

    def check_not_foreign(self) -> None:
        """Refuses a root with somebody else's state, since a node rewrites checkpoints and erases CDI specs."""
        if (self.root / _REAL_KUBELETS_FILE).exists():
            raise ConfigError(f"{self.root} holds the state of a real kubelet; use another root directory")
        is_new = not any(path.exists() for path in (self.device_plugins, self.plugins_registry, self.plugins))
        if is_new and self.cdi.is_dir() and any(self.cdi.iterdir()):
            raise ConfigError(
                f"{self.cdi} has files, which a reboot of the node would erase; use another root directory, "
                f"or move them to {self.static_cdi}"
            )

    def create(self) -> None:
        for path in self.device_plugins, self.plugins_registry, self.plugins, self.cdi:
            path.mkdir(parents=True, exist_ok=True)
        self.pod_resources_socket.parent.mkdir(exist_ok=True)

    def wipe(self, *, regular_files: bool) -> None:
        """Deletes what a starting kubelet deletes, live plugins' sockets included."""
        self.pod_resources_socket.unlink(missing_ok=True)
        for path in list(self.device_plugins.iterdir()):
            try:
                mode = path.stat().st_mode
            except OSError:  # Gone already, or a link that leads nowhere.
                continue
            if stat.S_ISSOCK(mode) or (regular_files and not stat.S_ISDIR(mode) and path != self.checkpoint):
                path.unlink(missing_ok=True)

    def reboot(self) -> None:
        """Changes the boot ID, and erases the CDI specs. Their directory stays, since a plugin may have it mounted."""
        with suppress(FileNotFoundError):
            read_regular_file(self.boot_id)  # Writing to a FIFO would wait for ever.
        self.boot_id.write_text(f"{uuid4()}\n")  # In place, since a plugin may have this very file mounted.
        for path in list(self.cdi.iterdir()) if self.cdi.is_dir() and not self.cdi.is_symlink() else ():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def device_endpoint(self, name: str) -> Path:
        """The socket that a `Register` call names. As in the kubelet, a leading slash does not escape."""
        return _confined(f"{self.device_plugins}/{name}", self.device_plugins, name)

    def plugin_endpoint(self, path: str) -> Path:
        """The socket that a `GetInfo` reply names. To the plugin, the root may be /var/lib/kubelet."""
        if Path(path).is_relative_to(STANDARD_ROOT) and not Path(path).is_relative_to(self.root):
            return _confined(str(self.root / Path(path).relative_to(STANDARD_ROOT)), self.root, path)
        return _confined(path, self.root, path)


def short_temporary_directory(prefix: str, longest: int) -> tempfile.TemporaryDirectory[str]:
    """A directory for a node, whose path has at most `longest` bytes, since a socket's may have only 107."""
    fits = len(os.fsencode(f"{tempfile.gettempdir()}/{prefix}12345678")) <= longest
    parent = None if fits or not os.path.isdir("/tmp") else "/tmp"
    return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)


def _confined(path: str, directory: Path, given: str) -> Path:
    """Resolves a socket's path inside `directory`: a plugin must not lead us to this machine's other sockets."""
    with suppress(ValueError):
        inner = Path(os.path.realpath(path)).relative_to(os.path.realpath(directory))
        if inner.parts:
            check_socket_path(directory / inner)
            return directory / inner
    raise KubeplugError(f"the endpoint {given[:200]!r} is not inside {directory}; put the socket there")


def _accepts(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:  # Its backlog is full.
            return True
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return False
    return True
