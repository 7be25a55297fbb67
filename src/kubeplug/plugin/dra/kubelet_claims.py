"""The claims that the kubelet will still ask a driver to unprepare, which may be more than the driver has.

Kubelet quirk, in all releases: it records a claim for all of its drivers before it calls the first, and repeats the
unprepare for all of them until none fails (pkg/kubelet/cm/dra/manager.go). Only its `dra_manager_state` tells, and a
pod that mounts single directories of the kubelet's root cannot see that.
"""

import os
from contextlib import suppress

import msgspec

from kubeplug.plugin.dra.registration import is_own_socket
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.files import NotRegularFile, is_absent, list_directory, read_regular_file
from kubeplug.system.sockets import remove_if_dead
from kubeplug.system.stored import DAMAGE


class _File(msgspec.Struct):
    Data: str


class _Claim(msgspec.Struct):
    ClaimUID: str
    DriverState: dict[str, object] | None = None


class _Data(msgspec.Struct):
    ClaimInfoStateList: list[_Claim] | None = None


class KubeletClaims:
    """Another program may take over the driver's name. So the claims count only from `begin` until `end`."""

    def __init__(self, paths: KubeletPaths, driver: str) -> None:
        self._paths = paths
        self._driver = driver
        self._marker = paths.served_marker(driver)

    def begin(self) -> None:
        with suppress(OSError):
            self._marker.touch(0o600)

    def end(self) -> None:
        with suppress(OSError):
            self._marker.unlink()

    def any(self) -> bool:
        """Raises `OSError`."""
        try:
            os.stat(self._marker)
            data = msgspec.json.decode(read_regular_file(self._paths.root / "dra_manager_state"), type=_File).Data
            claims = msgspec.json.decode(data, type=_Data).ClaimInfoStateList or []
        except (NotRegularFile, PermissionError, *DAMAGE):
            return False
        except OSError as error:
            if is_absent(error):
                return False
            raise
        return any(self._driver in (claim.DriverState or ()) for claim in claims)

    def has_successor(self) -> bool:
        """Whether another program, such as the vendor's own driver, answers under the name. Raises `OSError`."""
        return any(not is_own_socket(name) for name in self._live_sockets())

    def _live_sockets(self) -> list[str]:
        registry = self._paths.registry
        names = (name for name in list_directory(registry) if name.startswith(f"{self._driver}-"))
        return [name for name in names if not remove_if_dead(registry / name)]

    def unanswered(self) -> bool:
        """Whether there are some, and no process has a registration socket for the driver. Raises `OSError`."""
        return self.any() and not self._live_sockets()
