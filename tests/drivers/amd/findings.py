"""Runs the driver on a made-up machine, with no node."""

from kubeplug import Api, Device, Label, Note
from kubeplug.drivers.amd import Amd
from kubeplug.sharing import SharedResource, Sharing, TimeSlicing

GPU = "amd.com/gpu"


def discover(host, api=None, **options):
    return Findings(driver_on(host, api, **options))


def driver_on(host, api=None, **options):
    driver = Amd(host_root=host.root, **options)
    driver.served_through = api and Api(api)
    return driver


class Findings:
    """What one discovery yields."""

    def __init__(self, driver):
        found = list(driver.discover())
        self.devices = {each.id: each for each in found if isinstance(each, Device)}
        self.resources = {id: device.resource for id, device in self.devices.items()}
        self.labels = {each.name: each.value for each in found if isinstance(each, Label)}
        self.notes = [each.text for each in found if isinstance(each, Note)]
        self.is_incomplete = any(each.incomplete for each in found if isinstance(each, Note))
        self.problems = {id: device.message for id, device in self.devices.items() if device.health != "Healthy"}


def shared(*resources, **keys):
    """The option `sharing`, from dicts of `SharedResource`'s fields."""
    entries = tuple(SharedResource(**{"name": "gpu", "replicas": 1} | entry) for entry in resources)
    return Sharing(TimeSlicing(entries, **keys))


def nodes_of(holder):
    return [node.container_path for node in holder.edits.nodes]
