"""A driver with a device node, a variable that lists devices, and hooks that leave a trace."""

import time
from dataclasses import dataclass
from pathlib import Path

from kubeplug import Device, DeviceNode, Driver, Edits, Mount, Taint


@dataclass
class Options:
    directory: Path
    """Holds `link`, a link to a device, and gets `trace`. `prepare` waits while there is a `hold`."""
    taint_effect: str = ""
    message: str = ""


class Cards(Driver):
    name = "card.example.com"
    Options = Options

    def discover(self):
        directory, effect = self.options.directory, self.options.taint_effect
        for index in range(4):
            edits = Edits(
                nodes=[DeviceNode(directory / "link", f"/dev/card{index}", gid=44, file_mode=0o660)],
                mounts=[Mount(directory, "/cards", read_only=True)],
                env={"CARDS": f"c{index}", "LABEL": 'ü \U0001f600 "\\\u2028\x7f\n: #'},
                groups=[44],
            )
            taints = [Taint("example.com/odd", effect=effect)] if effect and index == 1 else []
            yield Device(
                id=f"c{index}",
                resource="example.com/card",
                edits=edits,
                attributes={"index": index},
                taints=taints,
                message=self.options.message,
            )

    def prepare(self, grant):
        self.trace("prepare", grant)
        while (self.options.directory / "hold").exists():
            time.sleep(0.01)
        return grant.edits

    def release(self, grant):
        self.trace("release", grant)

    def trace(self, hook, grant):
        with (self.options.directory / "trace").open("a") as file:
            print(hook, *(device.id for device in grant.devices), file=file)
