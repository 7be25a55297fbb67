"""The keys of the JSON that the commands print, found by running them on a machine that shows every key."""

import json
import subprocess
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from tests.drivers.host.machine import Machine
from tests.support.processes import KUBEPLUG, Process

# The keys inside these are the user's.
_MAPS = {"attributes", "capacity", "allocatable", "free", "env", "annotations"}
_DEVICE = "--device={name: x, groups: [{paths: [/dev/ttyUSB0, {path: /dev, type: Mount}]}]}"


def _keys(path, value):
    for item in value if isinstance(value, list) else ():
        yield from _keys(f"{path}[]", item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from () if key in _MAPS else _keys(f"{path}.{key}", item)


def _printed(name, *arguments):
    command = *KUBEPLUG, *name.split(), "-o", "json", *map(str, arguments)
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return _keys(f"json {name} ", json.loads(finished.stdout))


def json_keys():
    with tempfile.TemporaryDirectory(prefix="kp") as root, redirect_stdout(None):
        (machine := Machine(Path(root, "host"))).plug("1-1", nodes=[("tty", "ttyUSB0")])
        host = _DEVICE, f"--host-root={machine.root}"
        run = *KUBEPLUG, "run", *host, "--log-format=json"
        with (
            Process(*KUBEPLUG, "node", "--root", root) as node,
            Process(*run, f"--plugin-directory={root}/device-plugins") as plugin,
        ):
            yield from _printed("devices", "--all", *host)
            yield from _printed("validate", *host)
            yield from _printed("check", "--only=dp.registration", "--timeout=30", "--", *run)
            node.wait_for_log("1 of 1 healthy")
            yield from _printed("node admit", "--root", root, "devic.es/x=1")
            yield from _printed("node status", "--root", root)
            plugin.wait_for_log("registered on")
            for command, *arguments in ("cordon", "/dev/ttyUSB0"), ("uncordon", "/dev/ttyUSB0"), ("status",):
                yield from _printed(command, *arguments, f"--plugin-directory={root}/device-plugins")
            for line in plugin.log.split("\n")[:-1]:
                yield from _keys("json log ", json.loads(line))
