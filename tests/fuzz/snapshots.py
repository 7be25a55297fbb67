"""A machine's snapshot, as it comes with a bug report."""

import json

from kubeplug.snapshot import format as snapshot
from kubeplug.snapshot.capture import capture
from kubeplug.testing import Machine
from tests.fuzz.parser import emptied, files, parser, written

_WORDS = ["/sys/class/net/eth0", "/sys/devices/a/address", "/dev/disk/by-id/ata-a", "/proc/1/net/route", "/dev/a/b"]


@parser("snapshot.file", files("tests/snapshot/snapshot-1.json"), words=_WORDS)
def machine_snapshot(content, directory):
    """One that loads must be fit to be read, and what is captured of it must load too."""
    machine = Machine(emptied(directory / "host"))
    machine.load(written(directory / "machine.json", content))
    tree, problems = capture(machine.root)
    again = snapshot.encode(tree, kubeplug="", kernel="", unreadable=problems)
    assert snapshot._tree(directory, json.loads(again)) == tree
    return tree
