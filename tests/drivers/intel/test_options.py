import subprocess
import sys

import pytest

from kubeplug import ConfigError
from kubeplug.drivers.intel import Intel, IntelNpu
from tests.drivers.intel.machine import ARC_NAME, I915, IGPU_NAME, add_both, add_gpu, load, nodes


def test_flags_and_the_operators_fields_are_the_same_options(configure):
    flags = """
        -shared-dev-num: 5
        allocation-policy: packed
        deny-ids: 0x49c5, 0x4626
        bypath: all
        enable-monitoring: true
        monitoring-mode: split
    """
    fields = """
        sharedDevNum: 5
        preferredAllocationPolicy: packed
        allowIDs: ""
        denyIDs: [0x49C5, 4626]
        bypathMode: all
        enableMonitoring: true
        monitoringMode: split
    """
    assert configure(flags).options == configure(fields).options != configure().options
    assert configure(flags).options.deny_ids == ("49c5", "4626")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("bypath: bogus", "bypath.*single"),
        ("[-enable-monitoring, -shared-dev-num=4]", "lines such as 'shared-dev-num: 4', found a list"),
        ("monitoringMode: both", "monitoringMode.*split"),
        ("sharedDevNum: 1000000", "sharedDevNum"),
        ("sharedDevNumber: 2", "did you mean 'sharedDevNum'"),
        ("allowIDs: 0x56a", "allowIDs: '0x56a' is no PCI device ID"),
        ("allowIDs: ','", "allowIDs: has no ID"),
        ("denyIDs: 0x56a0 0x46a6", "denyIDs: .* is no PCI device ID"),
        ("prefix: tmp/fake", "prefix: .*absolute"),
        ("prefix: /tmp/../..", "prefix: .*absolute"),
        ("xpumd-endpoint: /run/xpumd/intelxpuinfo.sock", "xpumdEndpoint: kubeplug cannot ask xpumd"),
        ("health-monitoring: true", "healthMonitoring: kubeplug cannot ask xpumd"),
        ("wsl: true", "Level Zero sidecar"),
        ("manage-binding: true", "manageBinding: kubeplug binds no driver"),
    ],
)
def test_a_bad_or_unsupported_option_is_refused_by_name(configure, options, message):
    with pytest.raises(ConfigError, match=rf"intel\.yaml.*{message}"):
        configure(options)


@pytest.mark.parametrize(
    ("driver", "options", "warning"),
    [
        (Intel, "image: intel/intel-gpu-plugin:0.36.0", "image: is for Intel's operator"),
        (IntelNpu, "nodeSelector: {a: b}", "use the chart's nodeSelector"),
        (Intel, "v: 2", "use --log-level"),
        (Intel, "gpu-temp-limit: 90", "gpu-temp-limit: has no effect by itself"),
        (Intel, "monitoringMode: split", "add `enableMonitoring: true`"),
        (Intel, "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}", "no device is offered as gpu"),
        (IntelNpu, "firstRenderNode: true", "an NPU has no render node"),
    ],
)
def test_an_option_with_no_effect_gets_a_warning(configure, caplog, driver, options, warning):
    configure(options, driver)
    assert warning in caplog.text


@pytest.mark.parametrize(
    "name", ["card1", "1", "renderD129", "03:00.0", "0000:03:00.0", "0x56A0", "56a0", "8086:56a0", "a770", "Arc A770"]
)
def test_exclude_takes_any_name_of_a_card(machine, look, name):
    add_both(machine)
    found = look(f"{{exclude: [{name}], enableMonitoring: true}}")
    assert list(found.devices) == [IGPU_NAME, "all"]
    assert nodes(found.devices["all"].edits) == ["/dev/dri/card0", "/dev/dri/renderD128"]
    assert found.notes == f"{ARC_NAME} is left out by `exclude`"


def test_each_model_gets_its_resource_and_its_replicas(machine, look):
    load(machine, "intel-server")
    options = """
        sharedDevNum: 2
        sharing:
          timeSlicing:
            resources:
              - {name: i915, devices: [Max 1100], rename: max, replicas: 1}
              - {name: gpu.intel.com/i915, devices: [card4], rename: example.com/video, replicas: 3}
    """
    assert look(options).ids == {
        "gpu.intel.com/max": ["card1-0", "card1-1", "card3-0", "card3-1"],
        I915: ["card2-0", "card2-1"],
        "example.com/video": ["card4-0", "card4-1", "card4-2"],
    }


@pytest.mark.parametrize("devices", ["0x56a0", "[0x56a0]", "4626", "[4626]", "A770"])
def test_a_device_id_is_never_taken_for_a_count(machine, look, devices):
    add_gpu(machine, "0000:00:02.0", 0, "46a6")
    add_gpu(machine, "0000:03:00.0", 1, "4626" if "4626" in devices else "56a0")
    entry = f"{{name: i915, devices: {devices}, rename: own, replicas: 1}}"
    assert look(f"sharing: {{timeSlicing: {{resources: [{entry}]}}}}").ids["gpu.intel.com/own"] == ["card1-0"]


def test_a_prefix_is_before_what_is_read_and_what_is_granted(machine, look):
    add_both(type(machine)(machine.root / "tmp/fake"))
    edits = look("prefix: /tmp/fake/").devices[ARC_NAME].edits
    assert [node.container_path for node in edits.nodes] == ["/tmp/fake/dev/dri/card1", "/tmp/fake/dev/dri/renderD129"]
    assert edits.mounts[0].host_path == "/tmp/fake/dev/dri/by-path/pci-0000:03:00.0-card"


def test_the_npu_driver_loads_nothing_of_the_gpus():
    script = "import sys; from kubeplug.drivers.intel import IntelNpu; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    own = {name.rpartition(".")[2] for name in loaded if name.startswith("kubeplug.drivers.intel.")}
    assert own == {"npu", "cards", "options"}


def test_the_resources_follow_from_the_options_alone(configure):
    entries = "[{name: i915, devices: [A770], rename: arc, replicas: 1}, {name: xe, replicas: 2}]"
    driver = configure(f"sharing: {{timeSlicing: {{renameByDefault: true, resources: {entries}}}}}")
    assert driver.resources == [f"gpu.intel.com/{name}" for name in ("i915", "xe", "arc", "xe.shared")]
    assert configure(driver=IntelNpu).resources == ["npu.intel.com/accel"]


@pytest.mark.parametrize("flag", ["-enable-monitoring", "health-management"])
def test_a_switch_that_is_copied_with_no_value_is_not_taken_for_off(configure, flag):
    with pytest.raises(ConfigError, match=f"{flag}: is empty; give it a value"):
        configure(f"{flag}:")
