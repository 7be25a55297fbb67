"""Runs `kubeplug check` on Intel's two drivers and AMD's, in one process."""

import json
import os
import subprocess

from tests.drivers.amd.machines import MI300X, AmdMachine
from tests.drivers.intel.machine import add_both, add_npu
from tests.support.processes import KUBEPLUG


def not_passed(machine, api, environment=None):
    add_both(machine)
    add_npu(machine)
    AmdMachine(machine, first_minor=2).add(MI300X, "0000:c1:00.0", mode=("DPX", "NPS1"))
    drivers = [
        {"use": "intel", "options": {"sharedDevNum": 2, "enableMonitoring": True, "allocationPolicy": "balanced"}},
        {"use": "intel-npu"},
        {"use": "amd"},
    ]
    config, host_root = machine.write("/config.json", json.dumps({"drivers": drivers})), ("--host-root", machine.root)
    run = *KUBEPLUG, "run", "--api", api, "--plugin-directory", "{plugin_dir}", "--cdi-dir", "{cdi_dir}"
    command = *KUBEPLUG, "check", "--timeout", 30, "-o", "json", *host_root, "--", *run, "--config", config, *host_root
    finished = subprocess.run(
        [str(word) for word in command], env=os.environ | (environment or {}), capture_output=True, check=False
    )
    print(finished.stdout.decode(), finished.stderr.decode())
    scenarios = json.loads(finished.stdout)["scenarios"]
    assert len(scenarios) > 20
    return {one["id"]: one["result"] for one in scenarios if one["result"] != "pass"}
