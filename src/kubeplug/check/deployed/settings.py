"""What the user has asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from kubeplug.cluster.api import Object

MOST_DEVICES = 2
"""That probe pods hold at a time."""


@dataclass(frozen=True, kw_only=True)
class DeployedSettings:
    context: str
    node: str
    resources: Sequence[str] = ()
    drivers: Sequence[str] = ()
    classes: Sequence[str] = ()
    disruptive: bool = False
    image: str = ""
    plugin_pod: tuple[str, str] | None = None
    """A namespace, and the name of a pod or of its DaemonSet."""
    parameters: Object | None = None
    shared: Sequence[str] = ()
    exclusive: Sequence[str] = ()
    tolerate: Sequence[str] = ()
    timeout: float = 120.0
    clean_up_command: str = "kubeplug check --deployed --clean-up"

    @property
    def lifetime(self) -> int:
        """The seconds after which a probe pod ends by itself, should the checker be killed."""
        return int(max(600, 15 * self.timeout))
