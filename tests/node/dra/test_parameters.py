"""A claim's parameters have the types that kubectl would send."""

import json

import pytest

from kubeplug.check.inputs import read_parameters
from kubeplug.errors import ConfigError
from kubeplug.node.manifests.files import parse_manifests
from kubeplug.node.manifests.pod_like import as_manifests

# What kubectl 1.34.3 makes of each word.
SENT = {
    True: "true True TRUE yes Yes y Y on ON",
    False: "false False no n N off Off",
    16: "16 +16 0x10 0X10 0o20 020 0b10000 1_6 16. 16.0 1.6e1 +.16E2",
    9: "09",
    -1: "-1 -0x1",
    0.5: "0.5 .5 00.5 0.50 5e-1",
    1e100: "1e100",
    2**63 - 1: "9223372036854775807",
    1.2345678901234567e19: "12345678901234567890",
}
STILL_TEXT = "tRUE yEs 1:30 2020-01-01 1e400 _1 1.2.3 0x 2Gi inf nan"


def device_class(parameters):
    return f"kind: DeviceClass\nmetadata: {{name: a}}\nspec:\n  config: [{{opaque: {{driver: a.io, {parameters}}}}}]\n"


def in_a_manifest(text):
    (found,) = parse_manifests(device_class(f"parameters: {text}").encode(), "a.yaml").classes
    return found.selector.class_config[0].parameters


@pytest.mark.parametrize("read", [in_a_manifest, read_parameters])
def test_bare_words_are_typed_and_quoted_ones_are_not(read):
    expected = {word: value for value, words in SENT.items() for word in words.split()}
    expected |= {word: word for word in STILL_TEXT.split()} | {"'0.5'": "0.5", '"yes"': "yes", "~": None}
    found = read("{more: {words: [" + ", ".join(expected) + "]}}")["more"]["words"]
    assert dict(zip(expected, map(repr, found), strict=True)) == {word: repr(each) for word, each in expected.items()}


def test_a_manifest_from_python_keeps_its_types():
    parameters = {"ratio": 0.5, "tiny": 1e-7, "fast": True, "id": 2**62, "text": "0.5"}
    spec = {"config": [{"opaque": {"driver": "a.io", "parameters": parameters}}]}
    (found,) = as_manifests({"kind": "DeviceClass", "metadata": {"name": "a"}, "spec": spec}).classes
    assert json.dumps(found.selector.class_config[0].parameters) == json.dumps(parameters)


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [("parameters: {a: [.inf]}", r"parameters\.a\[0\]: JSON has no such number"), ("", "parameters: missing")],
)
def test_what_cannot_be_sent_is_refused(parameters, problem):
    with pytest.raises(ConfigError, match=rf"a\.yaml:4: .*{problem}"):
        parse_manifests(device_class(parameters).encode(), "a.yaml")
