"""`kubeplug run`."""

import logging
import os
import signal
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from kubeplug.config.settings import Flags
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.process import set_up_process
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.plugin.paths import DEFAULT_CDI_DIRECTORY, KubeletPaths
from kubeplug.terminal.options import (
    PATH,
    config_options,
    directory_options,
    log_format_option,
    log_level_option,
    named_config_options,
    named_configs,
    option,
)

log = logging.getLogger(__name__)


@click.command()
@config_options
@named_config_options
@directory_options
@option(
    "--cdi-dir",
    type=PATH,
    metavar="DIR",
    default=DEFAULT_CDI_DIRECTORY,
    show_default=True,
    help="Where the container runtime reads CDI specs. A device plugin uses it only for what needs CDI.",
)
@option("--node-name", also="NODE_NAME", metavar="NAME", help="This machine's Node.  [default: its host name]")
@option(
    "--kubeconfig",
    also="KUBECONFIG",
    type=PATH,
    metavar="FILE",
    help="How to reach the API server.  [default: the pod's service account]",
)
@option("--device-metadata", is_flag=True, help="DRA: describe its devices to each container in a file, for KubeVirt.")
@option("--listen", also="LISTEN", metavar="[HOST]:PORT", help="Serve /healthz, /readyz and /metrics here.")
@option("--events", is_flag=True, help="Write Kubernetes Events, as DRA and --kubeconfig do anyway.")
@option("--label-file", type=PATH, metavar="FILE", help="Write the drivers' labels here, for Node Feature Discovery.")
@option("--label-node", is_flag=True, help="Put the drivers' labels on this machine's Node, through the API server.")
@option(
    "--keep-last-good-config", is_flag=True, help="Store each config that loads, and start on it if the file is bad."
)
@option(
    "--profile",
    metavar="RELEASE/[NAME]",
    help="Of a release's profiles on a node, the first by name serves. Names the last good config.",
)
@log_level_option("info")
@log_format_option
def run(
    flags: Flags,
    plugin_directory: Path,
    kubelet_root: Path | None,
    cdi_dir: Path,
    node_name: str | None,
    kubeconfig: Path | None,
    device_metadata: bool,
    listen: str | None,
    events: bool,
    label_file: Path | None,
    label_node: bool,
    keep_last_good_config: bool,
    profile: str | None,
    log_level: str,
    log_format: str,
    **naming: Any,
) -> None:
    """Serve the drivers to this machine's kubelet until stopped.

    The config file is read again when it changes, and on SIGHUP.
    """
    from kubeplug.daemon.agent import Agent

    signal.signal(signal.SIGHUP, lambda *_: None)  # It would end the process, which is about to read the file anyway.
    set_up_process()
    set_up_logging(log_level, log_format)
    if label_file:
        from kubeplug.plugin.labels.feature_file import check_label_file

        check_label_file(label_file)
    context = click.get_current_context()
    # The variable KUBECONFIG alone may be a developer's, for a cluster that has nothing to do with this machine.
    is_typed = context.get_parameter_source("kubeconfig") is ParameterSource.COMMANDLINE
    has_kubeconfig = is_typed or bool(os.environ.get("KUBEPLUG_KUBECONFIG"))
    is_default = context.get_parameter_source("listen") is ParameterSource.DEFAULT
    paths, chosen = KubeletPaths.inferred(plugin_directory, kubelet_root, cdi_dir), None
    if configs := named_configs(naming):
        from kubeplug.daemon.chosen_config import ChosenConfig
        from kubeplug.plugin.serve import own_node_name

        chosen = ChosenConfig(configs, own_node_name(node_name), kubeconfig, paths, profile)
    agent = Agent(
        flags=flags,
        paths=paths,
        chosen=chosen,
        node_name=node_name,
        kubeconfig=kubeconfig,
        listen=None if is_default else listen,
        default_listen=context.params["listen"] if is_default else None,
        events=events or has_kubeconfig,
        device_metadata=device_metadata,
        label_file=label_file,
        label_node=label_node,
        profile=profile,
        keep_last_good=keep_last_good_config,
    )

    async def choose_and_run() -> None:
        assert chosen
        await chosen.choose_first()
        await agent.run(agent.load())

    run_until_signalled(choose_and_run() if chosen else agent.run(agent.load()))
    log.info("stopped; running pods keep their devices")
