"""Where the kubelet's sockets are."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from kubeplug.driver import Api
from kubeplug.system.files import (
    read_regular_file,
)

DEFAULT_KUBELET_ROOT = Path("/var/lib/kubelet")
DEFAULT_PLUGIN_DIRECTORY = DEFAULT_KUBELET_ROOT / "device-plugins"
DEFAULT_CDI_DIRECTORY = Path("/var/run/cdi")

# The kubelet wipes only the top level of the plugin directory, and a dot-name does not make a new node look used.
OWN_DIRECTORY = ".kubeplug"


@dataclass(frozen=True, kw_only=True)
class KubeletPaths:
    root: Path
    plugin_directory: Path
    """The kubelet hard-codes this one, so it does not follow `root`."""
    cdi_directory: Path = DEFAULT_CDI_DIRECTORY
    boot_id_file: Path = Path("/proc/sys/kernel/random/boot_id")

    @classmethod
    def under(cls, root: Path) -> "KubeletPaths":
        """Returns the paths of an embedded node, which reboots by changing the file `boot_id`."""
        return cls(
            root=root,
            plugin_directory=root / DEFAULT_PLUGIN_DIRECTORY.name,
            cdi_directory=root / "cdi",
            boot_id_file=root / "boot_id",
        )

    @classmethod
    def inferred(
        cls, plugin_directory: Path, root: Path | None, cdi_directory: Path = DEFAULT_CDI_DIRECTORY
    ) -> "KubeletPaths":
        """Finds the root beside the plugin directory if it is not given, so that all paths are one kubelet's."""
        plugin_directory = plugin_directory.absolute()
        if root is None:
            is_standard = plugin_directory.name == DEFAULT_PLUGIN_DIRECTORY.name
            root = plugin_directory.parent if is_standard else DEFAULT_KUBELET_ROOT
        paths = cls(root=root.absolute(), plugin_directory=plugin_directory, cdi_directory=cdi_directory.absolute())
        of_embedded_node = cls.under(paths.root).boot_id_file
        return replace(paths, boot_id_file=of_embedded_node) if os.path.isfile(of_embedded_node) else paths

    @property
    def pod_resources_socket(self) -> Path:
        return self.root / "pod-resources" / "kubelet.sock"

    @property
    def own_directory(self) -> Path:
        """Where the node's state is kept, for both APIs."""
        return self.plugin_directory / OWN_DIRECTORY

    def plugin_directory_on_host(self) -> Path:
        """Returns the host's path for it, which is the kubelet's fixed one if a container has it mounted elsewhere."""
        ours = os.fspath(self.plugin_directory)
        if ours != os.fspath(DEFAULT_PLUGIN_DIRECTORY) and os.path.ismount(ours):
            mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
            if not any(fields[4] == ours and ours.endswith(fields[3].rstrip("/")) for fields in mounts):
                return DEFAULT_PLUGIN_DIRECTORY
        return self.plugin_directory

    def boot_id(self) -> str:
        try:
            return read_regular_file(self.boot_id_file).decode().strip()
        except FileNotFoundError:
            return ""

    @property
    def registry(self) -> Path:
        return self.root / "plugins_registry"

    def plugin_data(self, driver: str) -> Path:
        return self.root / "plugins" / driver

    def claims_directory(self, driver: str) -> Path:
        return self.plugin_data(driver) / "claims"

    def claim_grants_directory(self, driver: str) -> Path:
        """Holds a directory for each claim that needs one, and in that each request's `Grant.directory`."""
        return self.plugin_data(driver) / "grants"

    def devices_lock(self, driver: str) -> Path:
        return self.plugin_data(driver) / "devices.lock"

    def driver_recipe(self, driver: str) -> Path:
        return self.plugin_data(driver) / "driver.json"

    def served_marker(self, driver: str) -> Path:
        """Exists from when a DRA driver is first served until its retirement is over."""
        return self.plugin_data(driver) / "served"

    def publisher_lock(self, driver: str) -> Path:
        return self.plugin_data(driver) / "publisher.lock"

    def state_directory(self, driver: str, api: Api) -> Path:
        """Returns `Driver.state_directory`, below a directory that `api` needs mounted writable in any case."""
        if api is Api.DRA:
            return self.plugin_data(driver) / "state"
        return self.own_directory / "state" / driver
