import json

import pytest

from kubeplug import Api, Device, Label, Note
from kubeplug.config.convert import convert
from kubeplug.config.document import parse_document
from kubeplug.drivers.intel import Intel


@pytest.fixture
def configure(machine):
    """Makes a driver from YAML or a dict, as a config file would."""

    def configure(options="", driver=Intel):
        text = options if isinstance(options, str) else json.dumps(options)
        return driver.configured(convert(parse_document(text.encode(), "intel.yaml"), driver.Options), machine.root)

    return configure


class Found:
    """One discovery."""

    def __init__(self, driver):
        findings = driver.discover()
        self.devices = {found.id: found for found in findings if isinstance(found, Device)}
        self.labels = {found.name: found.value for found in findings if isinstance(found, Label)}
        self.notes = "\n".join(found.text for found in findings if isinstance(found, Note))
        self.unwell = {id: device.message for id, device in self.devices.items() if device.health != "Healthy"}
        self.ids = {}
        for device in self.devices.values():
            self.ids.setdefault(device.resource, []).extend(device.replica_ids)


@pytest.fixture
def look(configure):
    def look(options="", driver=Intel, api="device-plugin"):
        instance = configure(options, driver)
        instance.served_through = Api(api)
        return Found(instance)

    return look
