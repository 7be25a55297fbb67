"""Runs benchmarks one after another, each in a process of its own, on a machine that is otherwise idle."""

import argparse
import os
import platform
import subprocess
import sys
from itertools import chain

from benchmarks.against import compare
from tests.support.revisions import NoSuchRevision

BESIDE_PEERS = ["device_plugin", "nvidia", "amd", "agents"]
ANYWHERE = [*BESIDE_PEERS, "sriov", "scale", "holdings", "host", "churn", "node", "scheduler"]
ON_THE_LAB = ["dra", "dra_scale", "slice_writes", "api_load", "handover"]
PEER_OPTIONS = {
    "device_plugin": ["generic-device-plugin"],
    "nvidia": ["nvidia-device-plugin", "nvml"],
    "amd": ["amd-device-plugin"],
}
PEERS = PEER_OPTIONS["agents"] = ["gpu-feature-discovery", *chain.from_iterable(PEER_OPTIONS.values())]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(ANYWHERE + ON_THE_LAB)}; by default all")
    for option in PEERS:
        parser.add_argument(f"--{option}", dest=option, metavar="PATH")
    parser.add_argument("--against", metavar="REVISION", help="measure that revision and today's code in turns")
    parser.add_argument("--quick", action="store_true", help="with --against: few samples, and no slow measures")
    parser.add_argument("--turns", type=int, default=4, help="with --against: for each side, at least 4, the default")
    given = vars(parser.parse_args())
    if given["turns"] < 4:
        parser.error("--turns must be at least 4, or noise cannot be told from a change")
    if given["quick"] and not given["against"]:
        parser.error("--quick needs --against")
    if given["against"] and any(given[option] for option in PEERS):
        parser.error("--against takes no peers; run them on their own")
    if unknown := set(given["names"]) - {*ANYWHERE, *ON_THE_LAB}:
        parser.error(f"no benchmark is named {min(unknown)}")
    if not given["names"] and os.geteuid():
        print(f"Leaving out {', '.join(ON_THE_LAB)}, which need root and the lab of `make test-cluster`.")
    load = os.getloadavg()[0]
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores, load {load:.1f}")
    names = given["names"] or ANYWHERE + (ON_THE_LAB if os.geteuid() == 0 else [])
    if given["against"]:
        try:
            return not compare(given["against"], names, given["turns"], given["quick"])
        except NoSuchRevision as error:
            parser.error(str(error))
    failed = False
    for name in names:
        print(f"\n== {name}", flush=True)
        peers = [f"--{option}={given[option]}" for option in PEER_OPTIONS.get(name, ()) if given[option]]
        failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *peers], check=False).returncode != 0
    return failed


sys.exit(main())
