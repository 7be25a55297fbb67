"""The options that the drivers have in common."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

from kubeplug import Edits, SharingOptions, Slip

FIRST_RENDER_NODE = "/dev/dri/renderD128"

_RENDER_NODE = re.compile(r"/dev/dri/renderD[0-9]+")


class DrmOptions(SharingOptions, frozen=True):
    """A base for a driver's options. Pass a grant's edits through `adapt` in `prepare`."""

    usual_resources: ClassVar[tuple[str, ...]]
    """Those that the cards have before any is renamed, all of one domain."""

    first_render_node: bool = False
    non_root: bool = False

    @property
    def resources(self) -> list[str]:
        """Those that the options allow, whether or not they have devices now."""
        sharing = self.sharing.in_use
        shared = (
            [sharing.resource_of(each, self._qualified(each.name)) for each in sharing.resources] if sharing else []
        )
        return list(dict.fromkeys([*self.usual_resources, *shared]))

    def sharing_slips(self, is_offered: Callable[[str], object]) -> Iterator[Slip]:
        """Yields a warning for each entry whose `name` no card can have."""
        for number, entry in enumerate(self.sharing.in_use.resources if self.sharing.in_use else ()):
            if not is_offered(self._qualified(entry.name)):
                fix = f"write {self.usual_resources[0]}, and a new name in `rename`"
                place = "sharing", "timeSlicing", "resources", number, "name"
                yield "warning", place, f"no device is offered as {entry.name}, so nothing is shared; {fix}"

    def _qualified(self, name: str) -> str:
        return name if "/" in name else f"{self.usual_resources[0].partition('/')[0]}/{name}"

    def adapt(self, edits: Edits) -> Edits:
        """Takes all of one grant's edits, since only one of its GPUs can be the first."""
        nodes = list(edits.nodes)
        render_nodes = {node.container_path: node for node in nodes if _RENDER_NODE.fullmatch(node.container_path)}
        if self.first_render_node and render_nodes and FIRST_RENDER_NODE not in render_nodes:
            # It keeps its own name too, which libdrm and ROCm get from sysfs.
            nodes.append(replace(next(iter(render_nodes.values())), container_path=FIRST_RENDER_NODE))
        return self.with_access(replace(edits, nodes=nodes))

    def with_access(self, edits: Edits) -> Edits:
        """Applies `nonRoot` alone. Under DRA a device's own edits need it, since admin access skips `prepare`."""
        # The runtime makes the container's own nodes, so the host's keep their mode.
        return replace(edits, nodes=[replace(n, file_mode=0o666) for n in edits.nodes]) if self.non_root else edits
