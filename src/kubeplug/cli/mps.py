"""`kubeplug mps`."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path

import click

from kubeplug.config.settings import require_host_root
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.system.files import make_directories
from kubeplug.system.locks import FileLock
from kubeplug.terminal.options import PATH, log_format_option, log_level_option, option

log = logging.getLogger(__name__)


@click.command()
@option(
    "--mps-root",
    also="MPS_ROOT",
    metavar="DIR",
    help="The config's flags.mpsRoot, as the host has it.  [default: /run/nvidia/mps]",
)
@option(
    "--driver-root",
    also="NVIDIA_DRIVER_ROOT",
    metavar="DIR",
    default="/",
    show_default=True,
    help="The config's flags.nvidiaDriverRoot.",
)
@option("--host-root", type=PATH, metavar="DIR", default="/", help="Where the host's files are seen.")
@option("--keep-clients", is_flag=True, help="When stopped, leave a daemon that has clients to the next start.")
@option(
    "--interval",
    type=click.FloatRange(0.01, 3600),
    metavar="SECONDS",
    default=2.0,
    show_default=True,
    help="Between looks at each daemon.",
)
@click.option("--mount-shm", is_flag=True, help="Only mount the tmpfs that is to be this command's /dev/shm.")
@log_level_option("info")
@log_format_option
def mps(
    mps_root: str | None,
    driver_root: str,
    host_root: Path,
    keep_clients: bool,
    interval: float,
    mount_shm: bool,
    log_level: str,
    log_format: str,
) -> None:
    """Run NVIDIA's MPS control daemons for a `kubeplug run` whose config has `sharing.mps.daemon: kubeplug`.

    Give it a service or a pod of its own, so that MPS clients outlive `kubeplug run`.
    """
    from kubeplug.drivers.nvidia.installation.files import HostFiles
    from kubeplug.drivers.nvidia.mps import shm
    from kubeplug.drivers.nvidia.mps.keeper import Keeper
    from kubeplug.drivers.nvidia.mps.root import MpsRoot
    from kubeplug.drivers.nvidia.options import DEFAULT_MPS_ROOT, Flags

    set_up_logging(log_level, log_format)
    mps_root = mps_root or DEFAULT_MPS_ROOT
    for flag, path in ("--mps-root", mps_root), ("--driver-root", driver_root):
        if not os.path.isabs(path):
            raise ConfigError(f"{flag}: {path!r} is not an absolute path; start it with '/'")
    require_host_root(host_root)
    host = HostFiles(host_root.absolute(), Flags(nvidia_driver_root=driver_root))
    root = MpsRoot(host.locate(mps_root))
    if mount_shm:
        shm.mount_shm(root)
        return
    with ExitStack() as stack:
        lock = FileLock(root.own_directory / "keeper.lock")
        stack.callback(lock.release)
        try:
            make_directories(root.own_directory)
            if not lock.try_acquire():
                raise KubeplugError(f"another `kubeplug mps` is running for {root.path}; stop that one")
        except OSError as error:
            raise KubeplugError(f"cannot use {root.own_directory}: {error.strerror}; check --mps-root") from error
        if not shm.is_own_shm(root):
            log.warning("/dev/shm is not %s, so containers cannot share memory with the daemons; mount it", root.shm)
        keeper = Keeper(host, root)

        async def keep() -> None:
            log.info("keeping the MPS control daemons in %s", root.path)
            try:
                await keeper.run(interval)
            finally:
                await keeper.hand_back(keep_clients=keep_clients)

        run_until_signalled(keep())
