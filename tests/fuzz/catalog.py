"""Every parser, and the targets that they make up."""

from tests.fuzz import checkpoints, config, drivers, host, kubeconfigs, kubernetes, snapshots  # noqa: F401
from tests.fuzz.parser import PARSERS

TARGETS = {}
for name, each in sorted(PARSERS.items()):
    TARGETS.setdefault(name.partition(".")[0], []).append(each)
