import pytest

from tests.drivers.intel.checking import not_passed


@pytest.mark.timeout(180)
def test_the_checker_finds_no_fault_in_the_device_plugins(machine):
    assert not_passed(machine, "device-plugin") == {"dp.cdi-names": "skip", "dp.pre-start": "skip"}
