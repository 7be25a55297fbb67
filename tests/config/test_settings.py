import os
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from kubeplug import Api, ConfigError
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from kubeplug.terminal.options import PATH, config_options, log_level_option, option

FUSE = "{name: fuse, groups: [{paths: [/dev/fuse]}]}"
KVM = "name: kvm\ngroups:\n  - paths:\n      - path: /dev/kvm\n"


def write(text, path="given.yaml"):
    Path(path).write_text(text)
    return Path(path)


def served(flags):
    """Host resources by name, and other drivers by theirs."""
    loaded = load_drivers(load_settings(flags))
    assert not loaded.failures
    return [name for driver, _ in loaded.drivers for name in getattr(driver, "resources", [driver.name])]


def parse(*arguments, env=None):
    """What a command that serves would be called with."""
    seen = {}

    @click.command("run")
    @config_options
    @option("--plugin-directory", also="PLUGIN_DIRECTORY", type=PATH, default="/default")
    @option("--listen", also="LISTEN")
    @log_level_option("info")
    def command(**values):
        seen.update(values)

    result = CliRunner().invoke(command, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return seen


@pytest.mark.parametrize(
    ("arguments", "env", "domain"),
    [
        ([], {}, "file.io"),
        ([], {"DOMAIN": ""}, "file.io"),
        ([], {"DOMAIN": "theirs.io"}, "theirs.io"),
        ([], {"DOMAIN": "theirs.io", "KUBEPLUG_DOMAIN": "ours.io"}, "ours.io"),
        (["--domain=firecracker"], {"KUBEPLUG_DOMAIN": "ours.io"}, "firecracker"),
    ],
)
def test_flags_beat_variables_which_beat_the_file(arguments, env, domain):
    write(f"domain: file.io\ndevices: [{FUSE}]")
    assert served(parse("--config", "given.yaml", *arguments, env=env)["flags"]) == [f"{domain}/fuse"]


def test_the_files_keys_stand_in_for_flags_that_are_not_given(caplog):
    write(f"plugin-directory: /file\nlog-level: WARN\nlisten: ':8080'\nstray: 1\ndevice: [{FUSE}]", "config.yaml")
    values = parse()
    assert (values["plugin_directory"], values["log_level"], values["listen"]) == (Path("/file"), "warn", ":8080")
    assert load_settings(values["flags"]).listen == ":8080"
    assert caplog.text.count("stray: unknown key") == 1
    values = parse("--log-level", "info", env={"PLUGIN_DIRECTORY": "/variable", "LISTEN": ":1"})
    assert (values["plugin_directory"], values["log_level"], values["listen"]) == (Path("/variable"), "info", ":1")


def test_a_bad_log_level_in_the_file_is_a_config_error():
    write(f"devices: [{FUSE}]\nlog-level: loud")
    with pytest.raises(ConfigError, match=r"given\.yaml:2: log-level: expected one of "):
        load_settings(parse("-c", "given.yaml")["flags"])


def test_a_pipe_gives_both_the_flags_and_the_devices():
    reader, writer = os.pipe()
    with open(reader) as keep_open:
        with open(writer, "w") as pipe:
            pipe.write(f"log-level: none\ndevices: [{FUSE}]")
        values = parse("-c", f"/dev/fd/{keep_open.fileno()}")
        assert (values["log_level"], served(values["flags"])) == ("none", ["devic.es/fuse"])


def test_variables_name_the_config_file_and_devices():
    assert parse(env={"CONFIG_FILE": "b"})["flags"].config == Path("b")
    assert parse(env={"CONFIG_FILE": "b", "KUBEPLUG_CONFIG": "a"})["flags"].config == Path("a")
    assert served(parse(env={"KUBEPLUG_DEVICE": KVM})["flags"]) == ["devic.es/kvm"]
    both = f"[{FUSE}, {FUSE.replace('fuse', 'tun')}]"
    assert served(parse(env={"KUBEPLUG_DEVICE": both})["flags"]) == ["devic.es/fuse", "devic.es/tun"]


def test_default_places_are_tried_in_order(etc):
    for name, path in [
        ("here", Path("config.yaml")),
        ("theirs", etc / "generic-device-plugin/config.yml"),
        ("ours", etc / "kubeplug/config.yaml"),
    ]:
        write(f"devices: [{{name: {name}}}]", path)
        assert served(Flags()) == [f"devic.es/{name}"]


@pytest.mark.parametrize("unrelated", ["{{ broken", "version: 3", f"domain: wrong.io\ndevices: [{FUSE}]"])
def test_a_file_in_the_working_directory_does_not_ambush_flags(unrelated):
    write(unrelated, "config.yaml")
    assert served(parse("--device", KVM)["flags"]) == ["devic.es/kvm"]
    assert served(parse("--driver", "simulated")["flags"]) == ["gpu.example.com"]


@pytest.mark.parametrize("unrelated", ["version: 3", "drivers: [./code.py:Class]", "- a"])
def test_another_programs_file_in_the_working_directory_is_left_alone(unrelated):
    write(unrelated, "config.yaml")
    assert load_settings(Flags()).config is None


def test_the_system_file_adds_to_device_flags_but_not_to_driver_flags(etc, caplog):
    write(f"domain: squat.ai\ndevices: [{FUSE}]", etc / "generic-device-plugin/config.yaml")
    assert served(Flags(devices=[KVM])) == ["squat.ai/kvm"]
    assert "--device replaces the devices of " in caplog.text
    assert served(Flags(drivers=["simulated"])) == ["gpu.example.com"]


def test_each_driver_has_its_options_and_may_have_its_own_api():
    config = write(
        f"api: dra\ndevices: {FUSE}\ndrivers: [{{use: simulated, api: device-plugin, options: {{count: 3}}}}]"
    )
    (_, host_api), (simulated, api) = load_drivers(load_settings(Flags(config=config))).drivers
    assert (host_api, api, simulated.options.count) == (Api.DRA, Api.DEVICE_PLUGIN, 3)
    assert load_settings(Flags(config=config, api=Api.DEVICE_PLUGIN)).drivers[0].api is Api.DEVICE_PLUGIN


def test_a_driver_flag_picks_from_the_file_or_brings_its_own_options(caplog):
    config = write("drivers: [{use: simulated, options: {count: 3}}, missing]")
    for flag, count in ("simulated", 3), ("{use: simulated, options: {count: 5}}", 5):
        ((driver, _),) = load_drivers(load_settings(Flags(config=config, drivers=[flag]))).drivers
        assert driver.options.count == count
    assert "missing will not run" in caplog.text


def test_naming_the_host_driver_beside_its_devices_runs_it_once():
    (entry,) = load_settings(Flags(config=write(f"devices: {FUSE}\ndrivers: {{use: host, api: dra}}"))).drivers
    assert entry.api is Api.DRA
    assert served(Flags(drivers=["host"], devices=[FUSE])) == ["devic.es/fuse"]


def test_nvidias_file_goes_whole_to_its_driver():
    (entry,) = load_settings(Flags(config=write("version: v1\nflags: {migStrategy: none}"))).drivers
    assert (entry.use, list(entry.options.value)) == ("nvidia", ["version", "flags"])


def test_settings_compare_by_what_they_say():
    def entries(text):
        return load_settings(Flags(config=write(text))).drivers

    host, simulated = entries(f"devices: {FUSE}\ndrivers: [{{use: simulated, options: {{count: 1}}}}]")
    moved = entries(f"# note\n\ndrivers:\n- nvidia\n- use: simulated\n  options:\n    count: 1\ndevices: {FUSE}")
    assert (moved[0], moved[2]) == (host, simulated)
    assert entries("drivers: [{use: simulated, options: {count: 2}}]") != (simulated,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devices:\n  # - name: a\n", "given.yaml: nothing to serve, as it lists no `devices` and no `drivers`"),
        (f"devices: {FUSE}\ndomain: Example.COM", "given.yaml:2: domain: 'Example.COM' is not a DNS name"),
        (f"devices: {FUSE}\ndomain: kubernetes.io", "Kubernetes reserves"),
        (f"devices: {FUSE}\napi: cdi", "given.yaml:2: api: expected one of device-plugin, dra"),
        (f"devices: {FUSE}\ndevice: {FUSE}", "given.yaml:2: device: is the same key as 'devices'"),
        (f"devices: {FUSE}\nreadOnly: true", "did you mean devices[].groups[].paths[].readOnly?"),
        (f"version: v1\ndevices: {FUSE}", "given.yaml:1: version: marks NVIDIA's format, which has no `devices`"),
        ("drivers: [simulated]\noptions: {count: 1}", "did you mean drivers[].options?"),
        ("drivers: [{use: simulated, count: 1}]", "given.yaml:1: drivers[0].count: unknown key"),
        (
            "drivers: [{use: simulated, options: {cuont: 1}}]",
            "drivers[0].options.cuont: unknown key; did you mean 'count'",
        ),
    ],
)
def test_a_broken_config_is_named_with_its_fix(text, message):
    with pytest.raises(ConfigError) as caught:
        served(Flags(config=write(text)))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (Flags(), "nothing to serve; list `devices`"),
        (Flags(devices=[FUSE, "{name: a"]), "--device #2:2: not valid YAML or JSON"),
        (Flags(devices=[""]), "--device: is empty"),
        (Flags(devices=[FUSE], domain="a_b"), "--domain: domain: 'a_b' is not a DNS name"),
        (Flags(devices=[FUSE], host_root=Path("none")), "--host-root: none is not a directory"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError) as caught:
        served(flags)
    assert message in str(caught.value)


@pytest.mark.parametrize(("key", "use"), [("resourceList", "sriov"), ("ResourceList", "sriov"), ("configList", "rdma")])
def test_another_tools_list_sends_the_whole_file_to_its_driver(tmp_path, key, use):
    (config := tmp_path / "config.json").write_text(f'{{"{key}": [], "version": "1"}}')
    (entry,) = load_settings(Flags(config=config)).drivers
    assert (entry.use, list(entry.options.entries)) == (use, [key, "version"])
    for other in "devices", "api", "configList" if use == "sriov" else "drivers":
        config.write_text(f'{{"{key}": [], "{other}": []}}')
        with pytest.raises(ConfigError, match=f"config.json:1: {key}: .* has no `{other}`; .*use: {use}, options"):
            load_settings(Flags(config=config))


@pytest.mark.parametrize(
    ("text", "resource"),
    [
        ("{resourceList: [{resourceName: a, selectors: {}}]}", "openshift.io/a"),
        ("{resourceList: [{resourceName: a, selectors: {}}], resource-prefix: b.test}", "b.test/a"),
        ("{resourceList: [{resourceName: a, selectors: {}}], ResourcePrefix: null}", "openshift.io/a"),
        ("{resourceList: [{resourceName: a, selectors: {}}], resourcePrefix: ''}", "openshift.io/a"),
        ("drivers: [{use: sriov, options: {resourceList: [{resourceName: a, selectors: {}}]}}]", "intel.com/a"),
    ],
)
def test_the_domain_flag_is_the_prefix_of_a_file_of_the_sriov_plugin(tmp_path, text, resource):
    (config := tmp_path / "config.json").write_text(text)
    ((driver, _),) = load_drivers(load_settings(Flags(config=config, domain="openshift.io"))).drivers
    assert list(driver.resources) == [resource]
