"""The classes that a driver declares."""

import json

import pytest
import yaml
from click.testing import CliRunner

from kubeplug import DeviceClass, KubeplugError
from kubeplug.cli.classes import classes
from kubeplug.node import PodError, Request
from kubeplug.plugin.dra.classes import declared_class, require_distinct
from kubeplug.plugin.dra.declared import declared_classes
from tests.plugin.dra import classy
from tests.plugin.dra.classy import NAME, Classy
from tests.support.cel import needs_cel
from tests.support.drivers import Scripted, card

pytestmark = pytest.mark.usefixtures("_own_logging")


@pytest.fixture
def _own_logging(monkeypatch):
    monkeypatch.setattr("kubeplug.cli.classes.set_up_logging", lambda *_, **__: None)


class NeedsHardware(Classy):
    async def __aenter__(self):
        raise OSError("no hardware")


class BadParameters(Classy):
    def classes(self):
        yield DeviceClass("a.test", parameters={"mood": "calm"})


def command(*arguments, use=f"{classy.__file__}:Classy", **options):
    return CliRunner().invoke(classes, ["--driver", json.dumps({"use": use, "options": options}), *map(str, arguments)])


def declaring(*items):
    return type("Declaring", (Scripted,), {"classes": lambda _: items})(card("a"))


def manifests(class_name, *more, **request):
    requests = [{"name": "a", "exactly": {"deviceClassName": class_name, **request}}]
    spec = {
        "containers": [{"name": "app", "resources": {"claims": [{"name": "a"}]}}],
        "resourceClaims": [{"name": "a", "resourceClaimName": "a"}],
    }
    claim = {"kind": "ResourceClaim", "metadata": {"name": "a"}, "spec": {"devices": {"requests": requests}}}
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec}, claim, *more]


def test_declared_classes_need_no_hardware_and_replace_only_their_drivers():
    printed = list(yaml.safe_load_all(command("--driver=simulated", use=f"{__file__}:NeedsHardware").stdout))
    names = [NAME, "slice.classy.test", "unlike.classy.test", "gpu.example.com"]
    assert [each["metadata"]["name"] for each in printed] == names
    assert printed[0]["spec"]["extendedResourceName"] == "classy.test/whole"
    assert printed[1]["spec"]["config"] == [{"opaque": {"driver": NAME, "parameters": {"mode": "class-fast"}}}]
    assert "extendedResourceName" not in command("--api-version=v1beta1").stdout


def test_parameters_that_the_driver_would_refuse_are_refused_at_once():
    message = str(command(use=f"{__file__}:BadParameters").exception)
    assert all(part in message for part in (NAME, "class a.test", "mood")), message


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_check_names_the_classes_that_have_changed(tmp_path, form):
    (file := tmp_path / "classes").write_text(command("-o", form).stdout)
    assert (command("--check", file).exit_code, command("--check", file).output) == (0, "")
    assert "declare as slice.classy.test; print" in str(command("--check", file, mode="slow").exception)
    file.write_text("- a")
    assert "is not what 'kubeplug classes' prints" in str(command("--check", file).exception)


@pytest.mark.parametrize(
    ("bad", "advice"),
    [
        (DeviceClass("A_b"), "not a DNS name"),
        (DeviceClass("a", resource="npu"), "resource: 'npu' is not a valid resource name"),
        (DeviceClass("a", extended_resource=1), "extended_resource must be a string"),
        (DeviceClass("a", attributes={"a-b": 1}), "not a valid attribute"),
        (DeviceClass("a", attributes={"a": 1.5}), "attributes"),
        (DeviceClass("a", selectors=[""]), "text of a CEL expression"),
        (DeviceClass("a", selectors=["true"] * 32), "at most 31"),
        (DeviceClass("a", selectors="x" * 10_241), "split it"),
        (DeviceClass("a", parameters=[1]), "must be a mapping"),
        (DeviceClass("a", parameters={"a": {1}}), "not JSON data"),
        (DeviceClass("a", parameters={"a": "x" * 10_240}), "keep to 10,240"),
        ("a", "yield DeviceClass objects"),
    ],
)
async def test_a_bad_class_is_named(bad, advice):
    with pytest.raises(KubeplugError, match=advice):
        await declared_classes(declaring(DeviceClass("good"), bad))


@pytest.mark.parametrize(("second", "advice"), [("a", "two classes are named a"), ("b", "both stand for a.test/x")])
def test_two_classes_share_neither_a_name_nor_an_extended_resource(second, advice):
    pair = [DeviceClass(name, extended_resource="a.test/x") for name in ("a", second)]
    with pytest.raises(KubeplugError, match=advice):
        require_distinct([declared_class("d.test", each, version="v1", extended_resources=True) for each in pair])


@pytest.mark.parametrize("own", [("0300",), property(lambda _: 1 / 0), lambda _, bus: [], lambda _: ["0300"]])
async def test_an_older_driver_may_use_the_hooks_name_for_something_else(own):
    assert await declared_classes(type("Older", (Scripted,), {"classes": own})()) is None


def test_a_class_with_a_resources_name_may_have_another_resources_devices(node):
    node.serve(Classy, api="dra")
    assert node.admit(manifests(NAME, count=2)).edits.env["IDS"] == "shared,whole"


@needs_cel
def test_the_fixture_knows_a_class_by_name_and_by_its_extended_resource(node):
    node.serve(Classy, api="dra")
    assert node.admit(Request(device_class="slice.classy.test")).edits.env == {"IDS": "part", "MODE": "class-fast"}
    assert node.admit({"classy.test/whole": 2}).edits.env == {"IDS": "shared,whole", "MODE": "fast"}
    assert node.admit(Request(device_class="unlike.classy.test")).device_ids == ["bare"]
    with pytest.raises(PodError, match=r"asks for 'other', and its class"):
        node.admit(Request(device_class=NAME, attributes={f"{NAME}/type": "other"}))


def test_the_node_reads_a_printed_class_from_a_manifest(node):
    node.serve(Classy, api="dra")
    printed = next(yaml.safe_load_all(command().stdout)) | {"metadata": {"name": "copy.test"}}
    assert node.admit(manifests("copy.test", printed)).edits.env["IDS"] in ("shared", "whole")


def test_a_device_that_has_left_its_declared_classes_resource_is_not_prepared(node):
    driver = declaring(DeviceClass("own.test", resource="example.com/card"))
    served = node.serve(driver, api="dra")
    claim = node.create_claim("a", Request(device_class="own.test"), allocate=True)
    driver.findings = [card("a", "example.com/other")]
    served.rescan()
    node.wait_for_allocatable("example.com/other")
    with pytest.raises(PodError, match=r"was allocated as example\.com/card"):
        node.admit(claim)
