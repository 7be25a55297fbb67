"""The options that make a GPU look the same in a container on every node."""

import re
from dataclasses import replace

from kubeplug import Edits, SharingOptions

FIRST_RENDER_NODE = "/dev/dri/renderD128"

_RENDER_NODE = re.compile(r"/dev/dri/renderD[0-9]+")


class DrmOptions(SharingOptions, frozen=True):
    """A base for a driver's options. Pass a grant's edits through `adapt` in `prepare`."""

    first_render_node: bool = False
    non_root: bool = False

    def adapt(self, edits: Edits) -> Edits:
        """Takes all of one grant's edits, since only one of its GPUs can be the first."""
        nodes = list(edits.nodes)
        render_nodes = {node.container_path: node for node in nodes if _RENDER_NODE.fullmatch(node.container_path)}
        if self.first_render_node and render_nodes and FIRST_RENDER_NODE not in render_nodes:
            # It keeps its own name too, which libdrm and ROCm get from sysfs.
            nodes.append(replace(next(iter(render_nodes.values())), container_path=FIRST_RENDER_NODE))
        if self.non_root:
            # The runtime makes the container's own nodes, so the host's keep their mode.
            nodes = [replace(node, file_mode=0o666) for node in nodes]
        return replace(edits, nodes=nodes)
