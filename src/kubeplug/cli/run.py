"""`kubeplug run`."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import click

from kubeplug.config.settings import Flags
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.plugin.paths import DEFAULT_CDI_DIRECTORY, DEFAULT_KUBELET_ROOT, DEFAULT_PLUGIN_DIRECTORY, KubeletPaths
from kubeplug.terminal.options import PATH, config_options, log_level_option, option

log = logging.getLogger(__name__)


@click.command()
@config_options
@option(
    "--plugin-directory",
    also="PLUGIN_DIRECTORY",
    type=PATH,
    metavar="DIR",
    default=DEFAULT_PLUGIN_DIRECTORY,
    show_default=True,
    help="Where the kubelet keeps kubelet.sock. It does not follow the kubelet's --root-dir.",
)
@option(
    "--kubelet-root",
    type=PATH,
    metavar="DIR",
    help="The kubelet's --root-dir.  [default: the parent of a --plugin-directory that is named "
    f"device-plugins, else {DEFAULT_KUBELET_ROOT}]",
)
@option(
    "--cdi-dir",
    type=PATH,
    metavar="DIR",
    default=DEFAULT_CDI_DIRECTORY,
    show_default=True,
    help="DRA: where the container runtime reads CDI specs.",
)
@option("--node-name", also="NODE_NAME", metavar="NAME", help="DRA: this machine's Node.  [default: its host name]")
@option(
    "--kubeconfig",
    also="KUBECONFIG",
    type=PATH,
    metavar="FILE",
    help="DRA: how to reach the API server.  [default: the pod's service account]",
)
@option("--listen", also="LISTEN", metavar="[HOST]:PORT", help="Serve /healthz, /readyz and /metrics here.")
@log_level_option("info")
@option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def run(
    flags: Flags,
    plugin_directory: Path,
    kubelet_root: Path | None,
    cdi_dir: Path,
    node_name: str | None,
    kubeconfig: Path | None,
    listen: str | None,
    log_level: str,
    log_format: str,
) -> None:
    """Serve the drivers to this machine's kubelet until stopped.

    The config file is read again when it changes, and on SIGHUP.
    """
    from kubeplug.config.drivers import load_drivers
    from kubeplug.config.settings import load_settings
    from kubeplug.daemon.reload import Reloader
    from kubeplug.daemon.systemd import supervise
    from kubeplug.plugin.serve import serve_drivers
    from kubeplug.system.tasks import background

    signal.signal(signal.SIGHUP, lambda *_: None)  # It would end the process, which is about to read the file anyway.
    set_up_logging(log_level, log_format)
    paths = KubeletPaths.inferred(plugin_directory, kubelet_root, cdi_dir)
    settings = load_settings(flags)
    loaded = load_drivers(settings)
    for failure in loaded.failures:
        log.error("%s", failure)

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            if listen:
                from kubeplug.daemon.monitoring.http import bind, serve_http
                from kubeplug.daemon.monitoring.routes import routes

                listener = stack.enter_context(bind(listen))
            serving = await stack.enter_async_context(
                serve_drivers(loaded.drivers, paths, node_name=node_name, kubeconfig=kubeconfig)
            )
            log.info("%s", serving.describe())
            reloader = Reloader(flags, settings, loaded, serving)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request)
            if listen:
                await stack.enter_async_context(serve_http(listener, routes(serving, reloader)))
            async with background(reloader.run()):
                await supervise(serving, lambda: reloader.problem)

    run_until_signalled(serve())
    log.info("stopped; running pods keep their devices")
