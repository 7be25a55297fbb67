"""Follows the settings of GPU Feature Discovery, and keeps the labels ready for each discovery."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubeplug import ConfigError, Label, parse_value, read_regular_file
from kubeplug.drivers.nvidia.health.policy import History
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.labels.names import node_labels
from kubeplug.drivers.nvidia.options import GfdFlags, NvidiaOptions

log = logging.getLogger(__name__)

_DMI_FILE = GfdFlags().machine_type_file
_FOLLOWS = "the labels follow each probe of the GPUs; see health.probeInterval"
_PUBLISHES = "to publish the labels, run kubeplug with --label-file FILE or --label-node"
_VARIABLES_WITHOUT_EFFECT = {
    "GFD_ONESHOT": _FOLLOWS,
    "GFD_SLEEP_INTERVAL": _FOLLOWS,
    "GFD_OUTPUT_FILE": _PUBLISHES,
    "GFD_USE_NODE_FEATURE_API": _PUBLISHES,
    "USE_NODE_FEATURE_API": _PUBLISHES,
    # These would change what is offered, which they do not in NVIDIA's plugin.
    "GFD_MIG_STRATEGY": "labels and devices both follow MIG_STRATEGY",
    "GFD_FAIL_ON_INIT_ERROR": "labels and devices both follow FAIL_ON_INIT_ERROR",
    "GFD_CONFIG_FILE": "labels and devices both follow the file of --config",
}


class Labeller:
    def __init__(self, host: HostFiles, options: NvidiaOptions, environment: Mapping[str, str]) -> None:
        self._host, self._options = host, options
        gfd = options.flags.gfd
        self._machine_type_file = environment.get("GFD_MACHINE_TYPE_FILE", "").strip() or gfd.machine_type_file
        self._has_timestamp = not gfd.no_timestamp
        if text := environment.get("GFD_NO_TIMESTAMP", "").strip():
            try:
                self._has_timestamp = not parse_value(text, bool)
            except ValueError as error:
                raise ConfigError(f"the variable GFD_NO_TIMESTAMP is {text[:80]!r}: {error}") from error
        self._machine: str | None = None
        self._made_from: object = None
        self._labels: Sequence[Label] = ()
        _warn_of_settings_without_effect(options, environment)

    def labels(self, histories: Sequence[History], *, for_claims: bool = False) -> Sequence[Label]:
        """Makes them again only if a GPU has changed, since an Xid must reach the kubelet at once."""
        sources = [(history.gpu, history.first_seen) for history in histories]
        if sources != self._made_from:
            first_seen = min(filter(None, (history.first_seen for history in histories)), default=None)
            self._labels = node_labels(
                [history.gpu for history in histories],
                self._options,
                machine=self._machine_type(),
                timestamp=first_seen if self._has_timestamp else None,
                for_claims=for_claims,
            )
            self._made_from = sources
        return self._labels

    def _machine_type(self) -> str:
        if self._machine is None and (name := self._machine_type_file):
            path = self._host.locate(name)
            if name != _DMI_FILE and not os.path.exists(path):
                path = Path(name)  # It may be mounted in this container, as it was in GPU Feature Discovery's.
            try:
                self._machine = read_regular_file(path).decode(errors="replace")
            except (OSError, ValueError) as error:
                level = logging.DEBUG if name == _DMI_FILE else logging.WARNING  # Many machines have no DMI.
                log.log(level, "nvidia.com/gpu.machine is unknown (%s); correct flags.gfd.machineTypeFile", error)
        return "unknown" if self._machine is None else self._machine


def _warn_of_settings_without_effect(options: NvidiaOptions, environment: Mapping[str, str]) -> None:
    gfd = options.flags.gfd
    settings = [
        ("flags.gfd.oneshot", gfd.oneshot, _FOLLOWS),
        ("flags.gfd.sleepInterval", gfd.sleep_interval, _FOLLOWS),
        ("flags.gfd.outputFile", gfd.output_file, _PUBLISHES),
        ("flags.useNodeFeatureAPI", options.flags.use_node_feature_api, _PUBLISHES),
        *((name, environment.get(name), instead) for name, instead in _VARIABLES_WITHOUT_EFFECT.items()),
    ]
    for name, value, instead in settings:
        if value:
            log.warning("%s has no effect: %s", name, instead)
