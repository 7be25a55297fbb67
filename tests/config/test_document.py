import json
from pathlib import Path

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeplug import ConfigError
from kubeplug.config.convert import convert
from kubeplug.config.document import MAX_BYTES, MAX_DEPTH, parse_document, read_document
from kubeplug.drivers.host.options import HostOptions

CLEAN = """\
devices:
  - name: zigbee
    groups:
      - count: 2
        usb:
          - vendor: "0403"
            product: "1e10"
            serial: "00000001"
            node: [tty]
      - paths:
          - path: /dev/ttyUSB*
            type: Mount
            readOnly: true
          - path: /dev/fuse
"""

ANCHORS = """\
x-stick: &stick {vendor: "0403", product: "ffff"}
devices:
  - name: zigbee
    groups:
      - count: 2
        usb: [{product: 1e10, <<: [*stick, {serial: 00000001, vendor: 1}], node: tty}]
      - paths: [{path: /dev/ttyUSB*, type: Mount, readOnly: true}, {path: /dev/fuse}]
"""


def load(content):
    return convert(parse_document(content if isinstance(content, bytes) else content.encode(), "f.yaml"), HostOptions)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.replace('"', ""), id="unquoted"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(f"---\n{CLEAN}---\n# end\n", id="document marks"),
        pytest.param(json.dumps(yaml.safe_load(CLEAN), indent="\t"), id="json with tabs"),
        pytest.param(json.dumps(yaml.safe_load(CLEAN), separators=",:").replace("/", "\\/"), id="dense json"),
        pytest.param(ANCHORS, id="anchors and merge keys"),
        pytest.param(CLEAN.replace("path: /dev/fuse", "/dev/fuse"), id="bare path"),
        pytest.param(CLEAN.replace("[tty]", "TTY"), id="one value for a list"),
        pytest.param(CLEAN.replace("readOnly: true", "read_only: Yes").replace(": 2", ': "2"'), id="spellings"),
        pytest.param(CLEAN + "          - # path: /dev/kvm\n", id="item commented out"),
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(content, caplog):
    stick = load(content).devices[0].groups[0].usb[0]
    assert (stick.vendor, stick.product, stick.serial) == ("0403", "1e10", "00000001")
    assert load(content) == load(CLEAN)
    assert not caplog.records


def bomb(seed):
    return f"a0: &a0 {seed}\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("domain: a\n\ndomain: b", "f.yaml:3: the key 'domain' is already on line 1"),
        ('{"domain": "a", "domain": "b"}', "the key 'domain' is already on line 1"),
        ("domain: a\nDomain: b", "f.yaml:2: Domain: is the same key as 'domain'"),
        ("devices:\n\t- name: a", "f.yaml:2: not valid YAML or JSON: "),
        ("devices:\n\t- name: a", "indent with spaces, not tabs"),
        (json.dumps({"domain": "\N{ROCKET}"}, indent="\t"), "write the character itself"),
        ("devices:\n\u00a0\u00a0- name: a", "f.yaml:2: it has no-break spaces"),
        ("```yaml\ndomain: a\n```", "remove the ``` lines"),
        ('{\n  // mine\n  "domain": "a"\n}', "start comments with '#', not '//'"),
        ("devices: [{name: a}", "check the indentation, quotes and brackets"),
        ("domain: a\n---\ndomain: b", "f.yaml:3: a second document starts"),
        ("domain: {{ .Values.domain }}", "left unfilled"),
        ("devices: &a [*a]", "*a refers to no finished anchor"),
        ("<<: text", "'<<' merges mappings"),
        ("- name: a", "expected a mapping of 'key: value' lines, found a list"),
        ("domain: [a]", "f.yaml:1: domain: expected a single value, found a list"),
        ("devices: [{groups: []}]", "devices[0]: the key 'name' is missing"),
        ("devices: {name: a, groups: {count: 1.000}}", "no thousands separator"),
        (b"domain: caf\xe9.", "save it as UTF-8"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB", id="size"),
        pytest.param("[" * 500_000, f"deeper than the limit of {MAX_DEPTH} levels", id="depth"),
        pytest.param(
            "".join(f"- &a{n + 1} [{f'*a{n}' if n else ''}]\n" for n in range(40)), "deeper", id="alias depth"
        ),
        pytest.param(bomb("x"), "more than the limit of 100,000 values", id="aliases"),
        pytest.param(f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 100}]", "100,000 values", id="aliases of long text"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(5000)), "more than 100 unknown keys", id="unknown keys"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(content, message):
    with pytest.raises(ConfigError, match=r"^f\.yaml") as caught:
        load(content)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("path", "message"), [("none.yaml", "No such file"), (".", "Is a directory"), ("/dev/zero", "limit of 1 MiB")]
)
def test_what_is_no_config_file_is_refused(path, message):
    with pytest.raises(ConfigError, match=message):
        read_document(Path(path))


def test_a_tag_builds_no_object():
    assert load("domain: !!python/name:os.getcwd a.b").domain == "a.b"


hex_ids = st.text("0123456789abcdefABCDEF", min_size=4, max_size=4)
serials = st.text("0123456789eEx_.", min_size=1, max_size=12) | st.sampled_from(["no", "true", "1:30", "2024-01-01"])


@given(hex_ids, hex_ids, serials, st.sampled_from(["{}", "'{}'", '"{}"']), st.sampled_from(["", "0x"]))
def test_ids_and_serials_are_what_was_typed(vendor, product, serial, quotes, prefix):
    keys = {"vendor": prefix + vendor, "product": product, "serial": serial}
    lines = "".join(f"      {key}: {quotes.format(value)}\n" for key, value in keys.items())
    selector = load(f"devices:\n  name: a\n  groups:\n    usb:\n{lines}").devices[0].groups[0].usb[0]
    assert selector.criteria == {"vendor": vendor.lower(), "product": product.lower(), "serial": serial}


paths = st.fixed_dictionaries(
    {"path": st.text("ab/*é #:'", max_size=8).map("/{}z".format)},
    optional={"limit": st.integers(0, 9), "optional": st.booleans(), "type": st.sampled_from(["Device", "Mount"])},
)
groups = st.fixed_dictionaries({"paths": st.lists(paths, max_size=3)}, optional={"count": st.integers(0, 999)})
sections = st.fixed_dictionaries({"name": st.sampled_from(["a", "no", "007"]), "groups": st.lists(groups, max_size=2)})


@given(st.lists(sections, max_size=2), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_every_way_to_write_a_config_gives_its_values(devices, encoding, flow):
    expected = msgspec.convert({"devices": devices}, HostOptions)
    as_yaml = yaml.safe_dump({"devices": devices}, default_flow_style=flow, allow_unicode=True, line_break="\r\n")
    assert load(as_yaml.encode(encoding)) == expected
    assert load(json.dumps({"devices": devices}).encode(encoding)) == expected


fragments = st.sampled_from(
    [*"{}[]:,-#&*!|>?'\"\n\t %@\0", "<<: ", "&a ", "*a", "---\n", "null", "9" * 5000, "\\ud800"]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(ANCHORS)), st.integers(0, 8), fragments), max_size=4))
def test_damage_gives_a_result_or_a_message_that_names_the_file(changes):
    text = ANCHORS
    for start, length, fragment in changes:
        text = text[:start] + fragment + text[start + length :]
    try:
        outcome = load(text)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, HostOptions) or outcome.startswith("f.yaml")
