"""Tells one boot of the host from the next."""

from contextlib import suppress
from pathlib import Path


def boot_id() -> str:
    """Returns the kernel's name for this boot, which a container shares, or "" if /proc hides it.

    Any other error is raised, since all that was stored in this boot would seem old.
    """
    with suppress(FileNotFoundError, PermissionError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
