"""Where the soak runs: one of the two sides, set up so that its disks and its API server can be made to fail."""

import json
from dataclasses import dataclass
from pathlib import Path

from kubeplug.node.kubelet.dramanager.checkpoint import decode

DRIVER = "soak.example.com"


@dataclass(frozen=True)
class PodState:
    devices: frozenset[str] = frozenset()
    """What its container was given, while that runs."""
    hopeless: bool = False


def unless_equal(offered, healthy):
    return None if offered == healthy else f"the node offers {sorted(offered)}, not {sorted(healthy)}"


class Target:
    """`root` and `cdi_directory` are the node's directories as the soak sees them. `side` is the node."""

    pace = 1
    """Multiplies the time for which a fault lasts."""
    pod_patience = 0.3
    """Seconds for which a pod that came during a fault may try to start."""
    probe_patience = 2.0

    def __init__(self, options, directory):
        self.options, self.directory = options, directory
        self.dra = options.api == "dra"
        self.resource = f"example.com/soak-{options.api}"
        self.kubeconfig = directory / "kubeconfig"

    @property
    def socket_directory(self):
        return self.root / ("plugins_registry" if self.dra else "device-plugins")

    def run_arguments(self, cdi_directory):
        options = {
            "directory": str(self.directory),
            "resource": self.resource,
            "cdi_directory": str(cdi_directory),
            "sabotage": self.options.sabotage,
        }
        driver = json.dumps({"use": f"{Path(__file__).with_name('driver.py')}:Soak", "options": options})
        for_dra = ["--kubeconfig", self.kubeconfig, "--cdi-dir", cdi_directory] if self.dra else []
        return ["run", "--api", self.options.api, "--driver", driver, *for_dra]

    async def wrong_offer(self, healthy):
        if not self.dra:
            return await self.wrong_allocatable(healthy)
        slices = [found["spec"] for found in await self.side.slices() if found["spec"]["driver"] == DRIVER]
        devices = [device for spec in slices for device in spec.get("devices") or ()]
        return unless_equal({device["name"] for device in devices if not device.get("taints")}, healthy)

    def cdi_names(self):
        """By claim, from the kubelet's checkpoint."""
        return {
            claim.ClaimName: [
                name for device in claim.DriverState[DRIVER].Devices or () for name in device.CDIDeviceIDs or ()
            ]
            for claim in decode((self.root / "dra_manager_state").read_bytes())
            if DRIVER in claim.DriverState
        }

    @staticmethod
    def claim_of(pod):
        return f"{pod}-devices"
