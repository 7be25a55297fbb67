import json

import pytest

from kubeplug import ConfigError
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from tests.drivers.rdma.cards import MELLANOX, entry, rdma


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([entry(selectors=MELLANOX | {"pciAddresses": ["0000:41:00.0"]})], r"selectors\S*\.pciAddresses: unknown key"),
        ([entry(selectors=MELLANOX | {"isRdma": None})], "isRdma: unknown key"),
        ([entry(selectors=MELLANOX | {"devices": ["1017"]})], "devices: unknown key; did you mean 'deviceIds'"),
        ([entry(selectors=MELLANOX | {"ifName": ["ib0"]})], "did you mean 'ifNames'"),
        ([entry(ifNames=["ib0"])], "ifNames: unknown key; did you mean .*selectors"),
        ([entry(device=["ib0"])], "did you mean 'devices'"),
        ([entry(devices=["ib0"], selectors=MELLANOX)], "both selectors and devices"),
        ([entry(selectors={"vendors": [], "ifNames": None})], "it selects nothing"),
        ([entry(selectors=MELLANOX | {"ifNames": [None]})], "ifNames: has only empty items"),
        ([entry(slots=-1)], "rdmaHcaMax"),
        ([entry(slots=10**12)], "device IDs, more than the limit"),
        ([entry("a b")], "'rdma/a b' is not a valid resource name"),
        ([entry(resourcePrefix="my_prefix")], "'my_prefix' is not a DNS name"),
        ([entry(), entry(resourcePrefix="example.com")], "resourceName 'shared' 2 times"),
        ([{"rdmaHcaMax": 1, "devices": ["ib0"]}], "'resourceName' is missing"),
    ],
)
def test_a_bad_entry_is_refused_with_its_place(machine, entries, message):
    with pytest.raises(ConfigError, match=rf"config.json:\d+.*{message}"):
        rdma(machine, *entries)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configList": []}, "give at least 1"),
        ({"configList": None}, "is empty"),
        ({"configLists": [entry()]}, "did you mean 'configList'"),
        ({"periodicUpdateInterval": -1}, "periodicUpdateInterval"),
        ({"config-file": "/etc/rdma.json"}, "with --config"),
    ],
)
def test_bad_options_never_fall_back_to_sharing_everything(machine, options, message):
    with pytest.raises(ConfigError, match=message):
        rdma(machine, **options)


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        (entry(selectors={"vendors": ["15b3", "mellanox"]}), "vendors[1]: matches nothing; write four hex digits"),
        (entry(selectors={"linkTypes": ["roce"]}), "write ether, for RoCE too"),
        (entry(selectors={"ifNames": ["ib*"]}), "whole name"),
        (entry(devices=["ib0, ib1"]), "an item of its own"),
        (entry(slots=None), "offers nothing; set rdmaHcaMax"),
        (entry(comment="the fabric"), "comment: unknown key, ignored"),
    ],
)
def test_what_the_plugin_runs_with_is_only_a_warning(machine, caplog, given, warning):
    rdma(machine, given)
    assert warning in caplog.text


@pytest.mark.parametrize("prefix", [None, ""])
def test_keys_have_any_case_and_blanks_are_defaults(machine, caplog, prefix):
    typed = {"ResourceName": "shared", "RESOURCEPREFIX": prefix, "RdmaHCAMax": "2", "Devices": None}
    driver = rdma(machine, ConfigList=[typed | {"Selectors": {"Vendors": ["15b3"]}}], PeriodicUpdateInterval=None)
    assert (driver.options, caplog.text) == (rdma(machine, entry()).options, "")


@pytest.mark.parametrize(("given", "seconds"), [(None, 60), (300, 300), (0, None)])
def test_the_update_interval_is_the_safety_scans(machine, given, seconds):
    assert rdma(machine, entry(), periodicUpdateInterval=given).rescan_interval == seconds


def test_the_plugins_own_file_is_taken_whole(machine):
    (path := machine.root / "own.json").write_text(json.dumps({"configList": [entry()], "useCdi": True}, indent="\t"))
    ((driver, _),) = load_drivers(load_settings(Flags(config=path))).drivers
    assert (driver.options, driver.resources) == (rdma(machine, entry(), useCdi=True).options, ["rdma/shared"])
