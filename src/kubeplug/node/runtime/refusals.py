"""What containerd and runc refuse in a container's edits, on any host."""

import posixpath
from collections.abc import Iterator

from kubeplug.model.edits import Edits
from kubeplug.node.pods import Rejection

_NOT_CREATED = "CreateContainerError"  # By containerd.
_NOT_STARTED = "RunContainerError"  # By runc.


def require_runnable(container: str, edits: Edits) -> None:
    """Raises `Rejection` for the first fault that the runtime would meet."""
    for reason, problem in _faults(edits):
        raise Rejection(f"{container}: {problem}", reason)


def _faults(edits: Edits) -> Iterator[tuple[str, str]]:
    for node in edits.nodes:
        if not node.host_path.startswith("/"):
            yield _NOT_CREATED, f"the device {node.container_path} has the host path {node.host_path!r}; start it at /"
    for mount in edits.mounts:
        if not mount.host_path:
            yield _NOT_CREATED, f"the mount {mount.container_path} has no host path; give it one"
    for node in edits.nodes:
        if not node.permissions:
            yield _NOT_STARTED, f"the device {node.host_path} has empty permissions, which runc refuses; give it 'rw'"
    for mount in edits.mounts:
        if mount.container_path and not posixpath.normpath(mount.container_path).strip("/"):
            yield _NOT_STARTED, f"{mount.host_path} is mounted over the container's root; give it another path"
    for name, value in edits.env.items():
        if not name:
            yield _NOT_STARTED, "a variable has an empty name, which runc refuses; name it"
        if "\0" in name + value:
            yield _NOT_STARTED, f"the variable {name!r} has a NUL byte, which runc refuses; remove that"
