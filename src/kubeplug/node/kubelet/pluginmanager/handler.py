"""What the plugin manager needs from whoever serves one type of plugin."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kubeplug.node.timeline import Call


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    type: str
    name: str
    endpoint: Path
    versions: Sequence[str]
    get_info: Call


class PluginHandler(Protocol):
    """To refuse a plugin, raise `KubeplugError`; the plugin is told its text."""

    def validate(self, plugin: PluginInfo) -> None: ...

    async def register(self, plugin: PluginInfo) -> None: ...

    def deregister(self, plugin: PluginInfo) -> None:
        """Up to 1.35 this also follows a `register` that failed."""
