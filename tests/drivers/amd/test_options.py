import subprocess

import pytest

from kubeplug import ConfigError
from kubeplug.config.convert import convert
from kubeplug.config.document import parse_document
from kubeplug.config.drivers import named_resources
from kubeplug.drivers.amd import Amd
from tests.drivers.amd.findings import GPU, shared
from tests.drivers.amd.machines import MI210, MI300X
from tests.support.processes import KUBEPLUG


def devices(host, tmp_path, options):
    (config := tmp_path / "config.yaml").write_text(f"drivers:\n  - use: amd\n    options: {options}\n")
    command = [*KUBEPLUG, "devices", "--config", config, "--host-root", host.root]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_flags_keep_their_spelling_and_a_device_id_needs_no_quotes(host, tmp_path):
    kept, hidden = host.add(MI300X), host.add(MI210)
    options = "{resource_naming_strategy: mixed, pulse: 2, cu-count: false, exclude: [0x740f]}"
    printed = devices(host, tmp_path, options)
    assert f"amd.com/spx_nps1  {kept.address}" in printed.stdout
    assert f"{hidden.address} is left out by `exclude`" in printed.stdout + printed.stderr
    assert ("simd-count" in printed.stdout, "cu-count" in printed.stdout) == (True, False)


def test_a_bad_value_names_its_line_and_the_fix(host, tmp_path):
    printed = devices(host, tmp_path, "{resource_naming_strategy: bogus}")
    assert printed.returncode == 2
    assert "config.yaml:3: drivers[0].options.resource_naming_strategy: expected one of mixed, single" in printed.stderr


@pytest.mark.parametrize(
    ("options", "resources"),
    [
        ({}, [GPU]),
        ({"sharing": shared({"rename": "mi210", "devices": ("MI210",)})}, [GPU, "amd.com/mi210"]),
        ({"sharing": shared({"replicas": 2}, rename_by_default=True)}, [GPU, f"{GPU}.shared"]),
        ({"resource_naming_strategy": "mixed"}, None),
    ],
)
def test_the_options_name_the_resources_unless_the_modes_do(options, resources):
    assert named_resources(Amd(**options)) == resources


def read(options):
    return convert(parse_document(options.encode(), "amd.yaml"), Amd.Options)


@pytest.mark.parametrize(
    ("name", "strategy", "is_wrong"),
    [
        ("nvidia.com/gpu", "single", True),
        ("amd.com/cpx_nps4", "single", True),
        ("gpus", "mixed", True),
        ("amd.com/gpu", "single", False),
        ("cpx_nps4", "mixed", False),
    ],
)
def test_sharing_a_resource_that_no_card_can_have_gets_a_warning(caplog, name, strategy, is_wrong):
    sharing = f"{{timeSlicing: {{resources: [{{name: {name}, replicas: 2}}]}}}}"
    read(f"{{resourceNamingStrategy: {strategy}, sharing: {sharing}}}")
    assert (f"no device is offered as {name}, so nothing is shared; write amd.com/gpu" in caplog.text) == is_wrong


def test_empty_text_is_the_default_but_a_switch_needs_its_value():
    assert read('resource_naming_strategy: ""').resource_naming_strategy == "single"
    with pytest.raises(ConfigError, match="firmware: is empty; give it a value"):
        read("-firmware:")
