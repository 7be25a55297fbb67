import pytest

from tests.drivers.sriov.machine import Machine


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "host[1]")
    machine.add_uplink()
    return machine
