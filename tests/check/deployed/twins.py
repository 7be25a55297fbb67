"""A faulty driver: both its IDs are one device, and it never takes an ID back."""

from kubeplug import Device, DeviceNode, Driver, Edits


class Twins(Driver):
    name = "twins.test"
    given = frozenset()

    def discover(self):
        for id in "left", "right":
            edits = Edits(nodes=[DeviceNode("/dev/full", "/dev/card")], env={"CARD": id})
            yield Device(id=id, resource="twins.test/card", hardware=[id], edits=edits)

    def prepare(self, grant):
        (device,) = grant.devices
        if device.id in self.given:
            raise OSError(f"{device.id} is already taken")
        self.given |= {device.id}
        return grant.edits
