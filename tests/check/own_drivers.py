"""Commands that serve kubeplug's three drivers, on hardware that any machine can offer."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.drivers.nvidia import standin
from tests.support.processes import KUBEPLUG

_HOST = {"name": "bits", "groups": [{"count": 2, "paths": [{"path": "/dev/null"}]}, {"paths": [{"path": "/dev/zero"}]}]}
# These try only the serving that all drivers have in common, so `nvidia` stands for the others.
_COMMON = {
    "device-plugin": "dp.leak-* dp.restart-burst dp.stream-dropped dp.socket-deleted dp.overlapping-upgrade dp.sig* "
    "dp.start-before-kubelet",
    "dra": "dra.sig* dra.slices-wiped dra.double-booking-restart dra.cdi-after-restart dra.health-lease",
}


def _arguments(name, directory, api):
    """The checker's arguments."""
    run = (*KUBEPLUG, "run", "--api", api, "--plugin-directory", "{plugin_dir}", "--cdi-dir", "{cdi_dir}")
    if name == "simulated":
        return "--", *run, "--driver", "simulated"
    if name == "host":
        return "--", *run, "--device", json.dumps(_HOST)
    machine = standin.Machine(directory / "host", standin.build(directory)).add_gpus(3)
    machine.write_cdi_spec(machine.uuids)
    for minor in range(3):
        (machine.root / f"dev/nvidia{minor}").touch()
    plugin = {"passDeviceSpecs": True, "deviceListStrategy": ["envvar", "cdi-cri"]} if api == "device-plugin" else {}
    (config := directory / "config.json").write_text(json.dumps({"version": "v1", "flags": {"plugin": plugin}}))
    variables = [f"{key}={value}" for key, value in machine.environment.items()]
    host_root = "--host-root", machine.root
    return *host_root, "--", "env", *variables, *run, "--config", config, *host_root


def check_own_drivers(directory, api, *flags):
    """For `simulated`, `host` and `nvidia`, the scenarios that did not pass."""

    def run(name):
        skip = () if name == "nvidia" else ("--skip", _COMMON[api])
        command = *KUBEPLUG, "check", "--timeout", 30, "-o", "json", *skip, *flags, *_arguments(name, directory, api)
        finished = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
        print(finished.stdout, finished.stderr)
        report = json.loads(finished.stdout)
        chosen = [one for one in report["scenarios"] if one["detail"] != "left out by --skip"]
        assert len(chosen) > 20
        return {one["id"]: one["result"] for one in chosen if one["result"] != "pass"}

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, ["simulated", "host", "nvidia"]))
