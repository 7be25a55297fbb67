"""Follows a plugin's own links in host paths, as a container runtime does at each start.

Only links under the node's root count. Any other path is the imagined host's, and need not exist on this machine.
"""

import os
from dataclasses import replace
from pathlib import Path

from kubeplug.errors import KubeplugError
from kubeplug.model.edits import DeviceNode, Edits
from kubeplug.node.layout import STANDARD_ROOT, Layout

UNPLUGGED = "/dev/kubeplug-device-is-unplugged"
"""The one path that the imagined host is known to lack."""

_MOST_LINKS = 40  # The kernel's own limit.


class MissingNode(KubeplugError):
    """A runtime would refuse to create the container."""


def follow_links(host_path: str, layout: Layout) -> str:
    """Where the path leads now. To a plugin in a container, the root may be /var/lib/kubelet."""
    for _ in range(_MOST_LINKS):
        if (link := _under(host_path, layout.root, STANDARD_ROOT)) is None or not os.path.islink(layout.root / link):
            break
        host_path = os.path.normpath(Path(host_path).parent / os.readlink(layout.root / link))
    return host_path


def with_present_nodes(edits: Edits, layout: Layout) -> Edits:
    """Puts each device's node in its link's place. Raises `MissingNode`."""

    def present(node: DeviceNode) -> DeviceNode:
        path = follow_links(node.host_path, layout)
        if path == UNPLUGGED or (_under(path, layout.root) and not os.path.exists(path)):
            trouble = "does not exist" if path == node.host_path else f"leads to {path}, which does not exist"
            raise MissingNode(f"the device {node.host_path} {trouble}")
        return node if path == node.host_path else replace(node, host_path=path)

    return replace(edits, nodes=list(map(present, edits.nodes))) if edits.nodes else edits


def _under(path: str, *roots: Path) -> Path | None:
    """The rest of the path, after the first of the roots that holds it."""
    normal = Path(os.path.normpath(path))
    return next((normal.relative_to(root) for root in roots if normal.is_relative_to(root)), None)
