"""Keeps the CDI names resolvable with which Intel's plugin admitted pods.

The kubelet repeats that plugin's reply at each start of the container, and a reboot empties the CDI directory. The
reply also has every node and mount, so a spec needs only the node after which it is named, and never goes stale.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from kubeplug import DeviceNode
from kubeplug.drivers import cdi_specs

DIRECTORY = cdi_specs.DIRECTORY


def restore_specs(nodes: Iterable[str], host_root: Path) -> None:
    """Writes each card's if it is missing, under the plugin's own file name: a name defined twice is unresolvable."""
    directory = cdi_specs.directory(host_root)
    for node in nodes:
        minor = os.path.basename(node)
        if minor.startswith("card") and not os.path.lexists(path := directory / f"intel.cdi.k8s.io-gpu-{minor}.yaml"):
            cdi_specs.write(path, "intel.cdi.k8s.io/gpu", {minor: [DeviceNode(node)]})
