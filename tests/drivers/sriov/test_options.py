import json

import pytest

from kubeplug import ConfigError
from tests.drivers.sriov.machine import Scan, read_options, resource

AUX = {"deviceType": "auxNetDevice"}


def read(*resources, **keys):
    return read_options(json.dumps({"resourceList": resources, **keys}, indent=1))


@pytest.mark.parametrize(
    "entry",
    [
        '"resourceName":"vf","selectors":{"pfNames":["a#1"],"IsRdma":false,"NeedVhostNet":false},"SelectorObj":null',
        '"resourceName":"vf","selectors":[{"pfNames":["a#1"],"IsRdma":false}],"SelectorObjs":null',
        '"RESOURCENAME":"vf","Selectors":{"PFNAMES":["A#1"],"vendors":null,"drivers":[],"vdpaType":""}',
        '"resourceName":"vf","resourcePrefix":"","deviceType":"","additionalInfo":null,"selectors":{"pfNames":"a#1"}',
        '"resourceName":" vf","selectors":{"pfNames":["a #1 "],"ddpProfiles":[],"auxTypes":null,"vendors":[8086]}',
    ],
)
def test_files_as_people_and_the_operator_write_them_mean_the_same(machine, entry, caplog):
    vfs = machine.add_nic("41", "a", 3)
    driver = machine.driver()
    driver.options = read_options(f'{{"resourceList":[{{{entry}}}]}}')
    assert (Scan(driver).only.resource, Scan(driver).only.id, caplog.text) == ("intel.com/vf", vfs[1], "")


def test_the_operators_file_for_a_node_with_no_policy_has_no_resources():
    assert read_options('{"resourceList":null}').resources == {}


@pytest.mark.parametrize("key", ["resource-prefix", "resourcePrefix", "resource_prefix"])
def test_a_resources_own_prefix_wins_over_the_flag(key):
    options = read(resource(), resource(resourcePrefix="example.com"), **{key: "openshift.io"})
    assert list(options.resources) == ["openshift.io/vf", "example.com/vf"]


def test_a_remark_is_only_a_warning(caplog):
    assert list(read(resource({"_comment": "x"}, description="y")).resources) == ["intel.com/vf"]
    assert "_comment" in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (resource({"ddpProfiles": ["GTPv1"]}), "ddpProfiles cannot be evaluated, since sysfs.*pfNames"),
        (resource({"netFilter": "x"}), "netFilter: unknown key"),
        (resource([{}, {"numaNodes": [0]}]), r"\[1\].numaNodes: unknown key"),
        (resource({"vendor": "8086"}), "did you mean 'vendors'"),
        (resource({"deviceIDs": ["1889"]}), "did you mean 'devices'"),
        (resource({"excludeTopology": True}), "excludeTopology: unknown key"),
        (resource({"useCdi": True}), "useCdi: unknown key"),
        (resource(isRdma=True), r"did you mean .*selectors\S*isRdma"),
        (resource({"pfNames": ["a"]}, deviceType="accelerator"), "pfNames cannot be evaluated for .* accelerator"),
        (resource({"auxTypes": ["sf"]}), "auxTypes cannot be evaluated for deviceType netDevice"),
        (resource({"auxTypes": ["sf"], "pKeys": ["1"]}, **AUX), "pKeys cannot be evaluated"),
        (resource({}, **AUX), "needs auxTypes"),
        (resource({"auxTypes": ["eth"]}, **AUX), "expected one of sf"),
        (resource({"isRdma": True, "vdpaType": "vhost"}), "exclude each other"),
        (resource({"pfNames": ["a#"]}), "as in eth0#0,2-5"),
        (resource({"pfNames": ["a,b"]}), "as in eth0#0,2-5"),
        (resource({"pfNames": ["a#5-2"]}), "runs backwards"),
        (resource({"rootDevices": ["eth0"]}), "expected an address"),
        (resource({"vendors": ["Intel"]}), "hex digits"),
        (resource({"pfNames": ""}), "as in eth0#0,2-5"),
        (resource({"linkTypes": " "}), "ether, infiniband"),
        (resource({"vdpaType": "net"}), "virtio or vhost"),
        (resource({"drivers": [""]}), "one kernel driver's name"),
        (resource({"linkTypes": ["eth"]}), "ether, infiniband"),
        (resource([]), "give at least 1"),
        (resource(None), "'selectors' is missing"),
        (resource(SelectorObj={"vendors": ["8086"]}), "move what it has to selectors"),
        (resource(deviceType="gpu"), "netDevice"),
        (resource(name="a.b"), "letters, digits"),
        (resource(name="a_"), "not a valid resource name"),
        (resource(resourcePrefix="Example.com"), "not a DNS name"),
    ],
)
def test_what_cannot_be_served_as_written_is_refused_by_name(entry, message):
    with pytest.raises(ConfigError, match=f"config.json.*{message}"):
        read(entry)


def test_a_repeated_name_is_refused():
    with pytest.raises(ConfigError, match="/vf 2 times"):
        read(resource(), resource(resourcePrefix="intel.com"))


def test_a_key_that_starts_with_an_underscore_is_commented_out(caplog):
    selectors = {"pfNames": ["a"], "_pfNames": ["old"], "_isRdma": True}
    assert read(resource(selectors, _resourcePrefix="old.test")) == read(resource({"pfNames": ["a"]}))
    assert [key in caplog.text for key in ("_pfNames", "_isRdma", "_resourcePrefix")] == [True] * 3
