import subprocess

import pytest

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
        ({"sharing": shared({"replicas": 2}, rename_by_default=True)}, [f"{GPU}.shared"]),
        ({"resource_naming_strategy": "mixed"}, None),
    ],
)
def test_the_options_name_the_resources_unless_the_modes_do(options, resources):
    assert named_resources(Amd(**options)) == resources
