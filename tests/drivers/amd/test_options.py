import subprocess

import pytest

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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{resource_naming_strategy: bogus}", "resource_naming_strategy: expected one of mixed, single"),
        ("{sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2, devices: 0x740f}]}}}", "as in [0x740f]"),
    ],
)
def test_a_bad_value_names_its_line_and_the_fix(host, tmp_path, options, message):
    printed = devices(host, tmp_path, options)
    assert printed.returncode == 2
    assert "config.yaml:3: " in printed.stderr
    assert message in printed.stderr
