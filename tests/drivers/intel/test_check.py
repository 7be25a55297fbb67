from tests.drivers.intel.checking import not_passed


def test_the_checker_finds_no_fault_in_the_device_plugins(machine):
    assert not_passed(machine, "device-plugin") == {"dp.cdi-names": "skip", "dp.pre-start": "skip"}
