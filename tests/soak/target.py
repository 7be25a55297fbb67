"""Where the soak runs: one of the two sides, set up so that its disks and its API server can be made to fail."""

import os
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kubeplug.model.dra_names import RESOURCE_ATTRIBUTE
from kubeplug.node.kubelet.dramanager.checkpoint import decode
from kubeplug.node.runtime.cdi import resolve_cdi
from kubeplug.scheduling.devices import published_devices
from tests.soak.machine import Machine


@dataclass(frozen=True)
class PodState:
    start: int = 0
    """How often its container has started. It is 0 again once the pod has failed or is deleted."""
    plugs: frozenset = frozenset()
    """What the container got at its last start."""
    is_stuck: bool = False
    """Its last try has failed."""
    has_failed: bool = False
    api: str = ""
    """If the node has served its limits through another than the one that it asked for."""
    minors: frozenset = frozenset()
    """Of all the nodes that the container got at its last start, also those of no unit."""


@dataclass
class Offer:
    """What the node has of one resource under one API."""

    healthy: int = 0
    free: int = 0


class Target:
    """`root` and `cdi_directory` are the node's directories as the soak sees them. `side` is the node."""

    pace = 1
    """Multiplies the time for which a fault lasts."""
    pod_patience = 0.2
    """Seconds for which a pod that came during a fault may try to start."""
    probe_patience = 15.0
    has_real_nodes = False

    def __init__(self, options, directory):
        self.options, self.directory = options, directory
        self.dra = options.api == "dra"
        self.kubeconfig = directory / "kubeconfig"
        self.machine = Machine(directory / "machine", has_real_nodes=self.has_real_nodes)

    @property
    def socket_directory(self):
        return self.root / ("plugins_registry" if self.dra else "device-plugins")

    def command(self, revision, config):
        path = os.pathsep.join([str(Path(__file__).with_name("inside")), revision.env["PYTHONPATH"]])
        env = f"PYTHONPATH={path}", f"NVML_STANDIN={self.machine.root / 'nvml'}"
        flags = {"config": config, "host-root": self.machine.root, "kubeconfig": self.kubeconfig, **self.flags}
        if self.options.sabotage == "withholding":  # Without PodResources, every grant counts as held.
            flags["kubelet-root"] = self.directory / "elsewhere"
        return "env", *env, sys.executable, "-m", "kubeplug", "run", *(f"--{k}={v}" for k, v in flags.items())

    def restore_toolkit_spec(self):
        """Puts NVIDIA's CDI spec back, if that is kept with kubeplug's."""

    async def offers(self):
        """By API and resource."""
        offers = defaultdict(Offer)
        for resource, (healthy, held) in (await self.listed()).items():
            offers["device-plugin", resource] = Offer(len(healthy), len(healthy - held))
        allocated = await self.allocated()
        for device in await self.published():
            if not device.body.get("taints"):
                offer = offers["dra", device.attribute(RESOURCE_ATTRIBUTE)]
                offer.healthy += 1
                offer.free += device.key not in allocated
        return offers

    async def published(self):
        return published_devices(await self.side.slices())

    def cdi_names(self):
        """By claim, from the kubelet's checkpoint."""
        return {
            claim.ClaimName: [
                name
                for state in claim.DriverState.values()
                for device in state.Devices or ()
                for name in device.CDIDeviceIDs or ()
            ]
            for claim in decode((self.root / "dra_manager_state").read_bytes())
        }

    def behind_names(self, names):
        """What a container with these CDI names would get now. Raises `CdiError`."""
        return self.behind(resolve_cdi(names, self.machine.path("/etc/cdi"), self.cdi_directory))

    def behind(self, edits):
        """A mount of a node gives nothing, as the runtime lets a container open only its `nodes`."""
        text = " ".join([*edits.env.values(), *(mount.container_path for mount in edits.mounts)])
        return self.machine.behind(self.machine.minors_at(node.host_path for node in edits.nodes), text)

    @staticmethod
    def claim_of(pod):
        return f"{pod}-devices"
