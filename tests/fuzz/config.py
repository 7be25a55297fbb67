"""The config, from its bytes to the drivers' options, and the copies of it that are stored."""

import re
from unittest.mock import patch

import msgspec

from kubeplug.config import drivers
from kubeplug.config.document import from_stored, parse_document, parse_documents, to_stored
from kubeplug.config.named import NamedConfigs
from kubeplug.config.settings import Flags, load_settings, read_run_defaults
from kubeplug.daemon.chosen_config import ChosenConfig
from kubeplug.daemon.last_good import LastGoodConfig
from kubeplug.errors import KubeplugError
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.dra.memory import DriverMemory
from kubeplug.plugin.paths import KubeletPaths
from tests.fuzz.parser import documented_yaml, files, parser, written

CONFIGS = [
    *(block for block in documented_yaml() if re.search(rb"^(devices|drivers|version):", block, re.MULTILINE)),
    *files("deploy/helm/kubeplug/files/default-devices.yaml"),
    b"drivers: [{use: intel-npu, options: {sharedDevNum: 2, extraIDs: ['0x7d1d']}}]",
    b"x-a: &a {count: 2}\ndevices: [{name: a, groups: [{<<: *a, paths: [{path: /dev/a*, limit: 2, mountPath: /a/}]}]}]",
    b"devices: [{name: a, groups: [{each: true, usb: [{vendor: 0403, product: 6001, serial: A, node: tty}]}]}]",
    b"devices: [{name: a, groups: [{pci: [{vendor: 10ee, class: 12, address: '0000:01:00.0', driver: vfio-pci}]}]}]",
    b"version: v1\nsharing: {timeSlicing: {resources: [{name: gpu, rename: a, replicas: 2, devices: [0, '0:1']}]}}",
]
WORDS = sorted(set(re.findall(r'"([-\w]{1,30})"', files("src/kubeplug/config/schema.json")[0].decode())))
_STORED = [to_stored(parse_document(config, "sample")) for config in CONFIGS]


def only_built_in_drivers():
    """A config may name any module or file to import, and a fuzzer must not run those."""
    find = drivers.find_driver_class

    def find_built_in(use, *arguments):
        if isinstance(use, str) and use not in drivers.BUILT_IN:
            raise drivers.DriverLoadError("it is not built in")
        return find(use, *arguments)

    return patch.object(drivers, "find_driver_class", find_built_in)


def require_no_crash(failure):
    """The loader reports any exception as a mistake in the driver's code, and here that code is ours."""
    assert "fix the driver's code" not in failure, failure


@parser("document.yaml", [*CONFIGS, "a: !!str 1\n? b\n: |\n  c\n---\n- &x [1, {d: ~}]\n- *x\n"], words=["<<"])
def document(content, _):
    documents = list(parse_documents(content, "input"))
    for each in documents:
        assert from_stored(msgspec.json.decode(msgspec.json.encode(to_stored(each))), "stored") == each
    return documents


@parser("config.file", CONFIGS, words=WORDS)
def config(content, directory):
    read_run_defaults(parse_document(content, "input"))
    settings = load_settings(Flags(config=written(directory / "config.yaml", content), host_root=directory))
    with only_built_in_drivers():
        try:
            loaded = drivers.load_drivers(settings, hardware_libraries=False)
        except KubeplugError as error:
            require_no_crash(str(error))
            raise
    require_no_crash("".join(loaded.failures))
    return loaded


@parser("state.last-good", [msgspec.json.encode({"version": 1, "document": each}) for each in _STORED])
def last_good(content, directory):
    paths = KubeletPaths.under(directory)
    written(paths.own_directory / "config" / f"{dns_label('owner')}.json", content)
    kept = LastGoodConfig(paths, "owner")
    with only_built_in_drivers():
        return kept.load(Flags(config=written(directory / "bad.yaml", b"["), host_root=directory))


@parser("state.choice", files("tests/cli/choice-1.json"), words=["<empty>"], refusal=())
def last_choice(content, directory):
    paths = KubeletPaths.under(directory)
    written(paths.own_directory / "choice" / f"{dns_label('owner')}.json", content)
    chosen = ChosenConfig(NamedConfigs(directory), "node", None, paths, "owner")
    name = chosen._last_choice()
    assert "/" not in (name or "")
    chosen.remember(directory / "small")
    return name


def _driver_json(use, options):
    recipe = {
        "use": use,
        "directory": "/",
        "hostRoot": "/none",
        "options": to_stored(parse_document(options, "sample")),
    }
    return msgspec.json.encode({"version": 1, "resources": ["example.com/a"], "recipe": recipe})


@parser("state.driver", [_driver_json("simulated", b"count: 2"), _driver_json("host", CONFIGS[-3])])
def driver_json(content, directory):
    paths = KubeletPaths.under(directory)
    written(paths.driver_recipe("a.example.com"), content)
    memory = DriverMemory(paths, "a.example.com")
    with only_built_in_drivers():
        driver = memory.recreate_driver()
    memory.remember(driver, ["example.com/b"])
    return driver
