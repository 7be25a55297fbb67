"""IMEX channels, through which GPUs of several nodes share memory. Every container gets every channel."""

import json
import stat
from collections.abc import Iterator

from msgspec import Struct

from kubeplug import DeviceNode, KubeplugError
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.options import Imex

DIRECTORY = "nvidia-caps-imex-channels"
CLASS = "imex-channel"


class Channels(Struct, frozen=True):
    host: HostFiles
    options: Imex

    def present(self) -> dict[str, DeviceNode]:
        """Returns the configured channels that exist now, by ID. Raises `KubeplugError` if one must, and does not."""
        if self.options.required and (absent := next(self._absent(), None)):
            raise KubeplugError(f"{absent}; create it, or turn imex.required off")
        return {id: node for id, node in self._nodes().items() if self._exists(node)}

    def notes(self) -> list[str]:
        return [] if self.options.required else [f"{absent}, so containers do not get it" for absent in self._absent()]

    def cdi_spec(self) -> bytes:
        """Returns a spec of those that exist. Only the newest `nvidia-ctk` could write it."""
        devices = [
            {"name": id, "containerEdits": {"deviceNodes": [{"path": node.container_path, "hostPath": node.host_path}]}}
            for id, node in self.present().items()
        ]
        return json.dumps({"cdiVersion": "0.5.0", "kind": f"nvidia.com/{CLASS}", "devices": devices}, indent=2).encode()

    def _nodes(self) -> dict[str, DeviceNode]:
        return {str(id): self.host.node(f"{DIRECTORY}/channel{id}") for id in self.options.channel_ids}

    def _absent(self) -> Iterator[str]:
        for id, node in self._nodes().items():
            if not self._exists(node):
                yield f"IMEX channel {id} has no character device at {node.host_path}"

    def _exists(self, node: DeviceNode) -> bool:
        status = self.host.status_of(node.host_path)
        return status is not None and stat.S_ISCHR(status.st_mode)
