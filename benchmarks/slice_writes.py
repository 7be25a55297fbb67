"""What one change among 4,096 devices writes to the API server. Needs root.

It starts the lab's real cluster. The unplug is of the first of the host driver's files, and the taint is that of the
first simulated GPU, which falls sick. The writes are counted by the API server, in each slice's `metadata.generation`.
"""

import argparse
import json
import time
from contextlib import redirect_stdout

from benchmarks.report import print_comparison
from tests.cluster import claims
from tests.cluster.harness import Cluster

DEVICES = 4096
QUIET = 3


def generations(cluster):
    slices = cluster.api("GET", claims.dra_path(cluster, "resourceslices"))["items"]
    return {each["metadata"]["uid"]: each["metadata"]["generation"] for each in slices}


def count_writes(cluster, flags, change, env):
    with cluster.kubeplug("run", "--api=dra", *flags, env=env) as plugin:
        try:
            cluster.wait(lambda: "published" in plugin.log, lambda: plugin.log)
            time.sleep(QUIET)
            before, published = generations(cluster), plugin.log.count("published")
            change()
            cluster.wait(lambda: plugin.log.count("published") > published, lambda: plugin.log)
            time.sleep(QUIET)
            after = generations(cluster)
            return sum(after[uid] - before.get(uid, 0) for uid in after) + len(before.keys() - after.keys())
        finally:
            claims.clean_up(cluster, plugin)


def measure(cluster, env=None):
    (nodes := cluster.directory / "nodes").mkdir(exist_ok=True)
    for number in range(DEVICES):
        (nodes / f"{number:04}").touch()
    (overrides := cluster.directory / "sick").unlink(missing_ok=True)
    host = "--device", json.dumps({"name": "node", "groups": [{"paths": [f"{nodes}/*"]}]})
    simulated = "--driver", json.dumps({"use": "simulated", "options": {"count": DEVICES, "overrides": str(overrides)}})

    def taint():
        overrides.write_text("health.example.com/gpu-0=Unhealthy")

    return {
        "writes for one unplug": [count_writes(cluster, host, (nodes / "0000").unlink, env)],
        "writes for one taint": [count_writes(cluster, simulated, taint, env)],
    }


def turn(revision, run):
    return {} if run.quick else measure(run.cluster, revision.env)


def main(arguments=None):
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    with Cluster.started() as cluster, redirect_stdout(None):
        results = measure(cluster)
    print_comparison({"kubeplug": results})


if __name__ == "__main__":
    main()
