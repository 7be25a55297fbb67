import sys
from pathlib import Path

import pytest

from kubeplug import ConfigError
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings

FPGA = """\
from dataclasses import dataclass
from kubeplug import Driver

class Fpga(Driver):
    name = "fpga.example.com"

    @dataclass
    class Options:
        serial: str = ""

    def __init__(self):
        self.seen = self.options.serial, self.host_root

    def discover(self):
        return []
"""


@pytest.fixture(autouse=True)
def _imports_are_undone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def load(*uses, **flags):
    return load_drivers(load_settings(Flags(drivers=uses, **flags)))


def test_a_file_is_found_beside_the_config_and_sees_its_options(tmp_path):
    (tmp_path / "fpga.py").write_text(FPGA)
    (tmp_path / "k.yaml").write_text("drivers: [{use: 'fpga.py:Fpga', options: {serial: 007}}]")
    ((driver, _),) = load(config=tmp_path / "k.yaml", host_root=tmp_path).drivers
    assert driver.seen == ("007", tmp_path)


def test_a_file_imports_its_neighbours_and_replaces_no_library():
    Path("it's: here").mkdir()
    Path("it's: here/neighbour.py").write_text("")
    Path("it's: here/json.py").write_text(f"import json, neighbour\njson.loads('1')\n{FPGA}")
    assert load("it's: here/json.py:Fpga").drivers[0][0].name == "fpga.example.com"


@pytest.mark.parametrize("use", ["acme_fpga:Fpga", "acme"])
def test_an_installed_driver_loads_by_module_or_by_entry_point(use, tmp_path, monkeypatch):
    (tmp_path / "acme_fpga.py").write_text(FPGA)
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[kubeplug.drivers]\nacme = acme_fpga:Fpga\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(use).drivers[0][0].name == "fpga.example.com"


@pytest.mark.parametrize(
    ("source", "use", "message"),
    [
        ("", "simulatd", "no driver of that name is installed; use one of amd, host, intel, intel-npu, nvidia,"),
        ("", "none.py:Fpga", "there is no file "),
        ("", "no_such_module:Fpga", "No module named 'no_such_module'"),
        (FPGA, "d.py", "names no subclass of kubeplug.Driver in d.py; use d.py:Fpga"),
        (FPGA, "d.py:Wrong", "use d.py:Fpga"),
        ("\nimport no_such_library", "d.py:Fpga", "d.py:2; install it for "),
        ("def broken(:", "d.py:Fpga", "SyntaxError: invalid syntax (d.py, line 1)"),
        ("raise SystemExit('no card')", "d.py:Fpga", "SystemExit: no card at "),
        (FPGA.replace("self.seen =", "1 / 0; _ ="), "d.py:Fpga", "ZeroDivisionError: division by zero at "),
        (FPGA.replace("fpga.example.com", ""), "d.py:Fpga", "the class has no name"),
        (FPGA.replace("fpga.example.com", "My FPGA"), "d.py:Fpga", "'My FPGA' is not a DNS name"),
        (FPGA.replace("discover", "find"), "d.py:Fpga", "the class has no discover() method"),
        (FPGA + "    rescan_interval = 0", "d.py:Fpga", "rescan_interval must be a number of seconds above 0"),
        (FPGA + "    def release(self, grant): pass", "d.py:Fpga", "use --api dra"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_driver_that_will_not_load_is_explained_and_hides_no_other(source, use, message):
    Path("d.py").write_text(source)
    loaded = load(use, "simulated")
    assert [driver.name for driver, _ in loaded.drivers] == ["gpu.example.com"]
    (failure,) = loaded.failures
    assert failure.startswith(f"cannot load the driver {use}: ")
    assert message in failure
    with pytest.raises(ConfigError) as caught:
        load(use)
    assert str(caught.value) == failure
