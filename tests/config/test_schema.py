import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from kubeplug.config.drivers import BUILT_IN, load_drivers
from kubeplug.config.schema import SCHEMA_FILE, render_schema
from kubeplug.config.settings import Flags, load_settings

EXAMPLES = [
    example
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    for example in re.findall(r"```(?:yaml|json)\n(.*?)```", page.read_text(), re.DOTALL)
    if re.search(r'^(devices|drivers|version):|"(configList|resourceList)"', example, re.MULTILINE)
]


def is_valid(text):
    return Draft7Validator(json.loads(SCHEMA_FILE.read_text())).is_valid(yaml.safe_load(text))


def test_the_shipped_schema_is_current():
    assert SCHEMA_FILE.read_text() == render_schema(), "run: python -m kubeplug.config.schema"
    Draft7Validator.check_schema(json.loads(SCHEMA_FILE.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "devices: {name: a, groups: {paths: /dev/fuse}}",
        "devices: {name: a, groups: {mode: 0660, usb: {vendor: 0403, product: 2838, serial: 00000001, node: tty}}}",
        "drivers: [simulated, {use: 'a.py:B', options: {anything: 1}}]",
        "version: v1\nflags: {plugin: {deviceListStrategy: envvar}}",
    ],
)
def test_it_takes_the_short_forms(text):
    assert is_valid(text)


@pytest.mark.parametrize(
    "text",
    [
        "devcies: []",
        "api: cdi",
        "devices: [{groups: []}]",
        "devices: {name: a, groups: {count: 76261}}",
        "devices: {name: a, groups: {paths: {path: fuse}}}",
        "devices: {name: a, groups: {usb: {vendor: xyz}}}",
        "drivers: [{use: simulated, options: {cuont: 1}}]",
        "version: v1\nflags: {migStrategy: both}",
        "flags: {migStrategy: both}",
        "resourceList: [{resourceName: a, selectors: {pfName: [eth0]}}]",
        "resourceList: [{resourceName: a, selectors: {}}]\ndrivers: [amd]",
        "configList: [{resourceName: a, rdmaHcaMax: -1}]",
        "drivers: [{use: intel, options: {shared-dev-num: 0}}]",
        "drivers: [{use: intel, options: {bypathMode: some}}]",
        "devices: {name: a, groups: {usb: {vendor: null}}}",
    ],
)
def test_it_marks_mistakes(text):
    assert not is_valid(text)


@pytest.mark.parametrize("use", BUILT_IN)
def test_it_knows_each_drivers_options(use):
    assert is_valid(f"drivers: [{use}, {{use: {use}, options: {{}}}}, {{use: {use}, options: null}}]")
    assert not is_valid(f"drivers: [{{use: {use}, options: {{colour: red}}}}]")


@pytest.mark.parametrize(
    "text",
    [
        *EXAMPLES,
        "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}\nflags: {plugin: {device-id-strategy: index}}",
        "resourceList: [{resourceName: a, selectors: {pfNames: ['eth0#0-3'], IsRdma: false}, SelectorObj: null}]",
        "configList: [{resourceName: a, rdmaHcaMax: 9, selectors: {deviceIDs: ['1017'], ifNames: null}}]",
        "drivers: [{use: intel, options: {shared-dev-num: 4, preferredAllocationPolicy: packed, allow-ids: 0x56a0}}]",
        "drivers: [{use: intel-npu, options: {extraIDs: [0xb03e]}}, {use: simulated, options: {numaNodes: 2}}]",
        "drivers: [{use: amd, options: {resource_naming_strategy: mixed, cu-count: false}}]",
        "device: [{name: a, groups: [{paths: [{path: /dev/fuse, mount_path: /dev/a, limit: null}]}]}]",
    ],
)
def test_it_takes_the_manuals_configs_and_the_vendors_spellings_as_the_loader_does(text, caplog):
    assert is_valid(text)
    Path("example.yaml").write_text(text)
    assert not load_drivers(load_settings(Flags(config=Path("example.yaml")))).failures
    assert not caplog.records


def test_the_manual_has_examples():
    assert len(EXAMPLES) > 10
