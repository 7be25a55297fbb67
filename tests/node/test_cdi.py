import json

import pytest
import yaml

from kubeplug import DeviceNode, Edits, Mount
from kubeplug.node.runtime.cdi import CdiError, resolve_cdi

A, B = "vendor.com/card=a", "vendor.com/card=b"


def spec(edits=None, name="a", **fields):
    devices = [{"name": name, "containerEdits": {"env": ["X=1"]} if edits is None else edits}]
    return {"cdiVersion": "0.3.0", "kind": "vendor.com/card", "devices": devices} | fields


def test_the_specs_own_edits_apply_once_and_later_edits_win(tmp_path):
    first = {"env": ["X=a=1"], "deviceNodes": [{"path": "/dev/card", "hostPath": "/dev/card0", "permissions": "r"}]}
    second = {"mounts": [{"hostPath": "/h", "containerPath": "/c", "options": ["ro"]}], "additionalGids": [0, 44]}
    content = spec(first, cdiVersion="0.7.0", containerEdits={"env": ["X=common", "Y=common"]})
    content["devices"].append({"name": "b", "containerEdits": second})
    (tmp_path / "card.yaml").write_text(yaml.safe_dump(content))
    assert resolve_cdi([A, B, A], tmp_path) == Edits(
        nodes=[DeviceNode("/dev/card0", "/dev/card", "r")],
        mounts=[Mount("/h", "/c", read_only=True)],
        env={"X": "a=1", "Y": "common"},
        groups=[44],
        cdi_devices=[A, B],
    )


def test_a_later_directory_wins_and_two_files_in_one_conflict(tmp_path):
    for name in "static", "generated":
        (tmp_path / name).mkdir()
        (tmp_path / name / "one.json").write_text(json.dumps(spec({"env": [f"FROM={name}"]})))
    (tmp_path / "generated/ignored.yml").write_text(json.dumps(spec()))
    assert resolve_cdi([A], tmp_path / "static", tmp_path / "generated").env == {"FROM": "generated"}
    (tmp_path / "static/two.json").write_text(json.dumps(spec()))
    with pytest.raises(CdiError, match=r"both .*one\.json and .*two\.json"):
        resolve_cdi([A], tmp_path / "static")
    with pytest.raises(CdiError, match="not a CDI name"):
        resolve_cdi(["card=a"], tmp_path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "truncated"),
        (spec(cdiVersion="2.0.0"), "'2.0.0' is unknown"),
        (spec(extra=1), "unknown field `extra`"),
        (spec(kind="vendor.com/c"), "a part of one letter"),
        (spec(kind="1vendor.com/card"), "starting with a letter"),
        (spec(devices=[]), "no devices"),
        (spec(devices=spec()["devices"] * 2), "there twice"),
        (spec({}), "no containerEdits"),
        (spec(name="a-"), "the device name 'a-'"),
        (spec(name="0a"), "starts with a digit needs cdiVersion 0.5.0"),
        (spec({"env": ["=1"]}), "not NAME=value"),
        (spec({"deviceNodes": [{"path": "/a", "permissions": "x"}]}), "deviceNodes[0].permissions"),
        (spec({"deviceNodes": [{"path": "/a", "hostPath": "/b"}]}), "hostPath needs cdiVersion 0.5.0"),
        (spec({"mounts": [{"hostPath": "/a"}]}), "containerPath"),
        (spec({"additionalGids": [1]}, cdiVersion="0.6.0"), "needs cdiVersion 0.7.0"),
    ],
)
def test_a_file_that_a_runtime_ignores_is_named_with_its_fault(tmp_path, content, complaint):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(CdiError) as failure:
        resolve_cdi([A], tmp_path)
    assert complaint in str(failure.value).partition(f"ignored {tmp_path}/bad.json: ")[2]


def doubling(first, template):
    lines = (f"k{n}: &k{n} {template.format(f'*k{n - 1}')}" for n in range(1, 30))
    return "\n".join([f"k0: &k0 {first}", *lines])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a: " + "[" * 100_000, "nested deeper than the limit"),
        (doubling("{a: 1}", "{{<<: [{0}, {0}]}}"), "the limit of"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
        ("a: &a [*a]", "no finished anchor"),
        ("a: !!bool maybe", "does not fit its YAML type"),
    ],
    ids=["deep", "merges", "large", "cycle", "tag"],
)
def test_yaml_that_would_hold_up_the_node_is_ignored_and_costs_no_other_spec(tmp_path, content, complaint):
    (tmp_path / "bad.yaml").write_text(content)
    (tmp_path / "good.json").write_text(json.dumps(spec()))
    assert resolve_cdi([A], tmp_path).env == {"X": "1"}
    with pytest.raises(CdiError, match=complaint):
        resolve_cdi([B], tmp_path)


def test_a_mig_name_is_text_and_no_number_in_base_60(tmp_path):
    content = yaml.safe_dump(spec({"deviceNodes": [{"path": "/a", "fileMode": "MODE"}]}, "NAME", cdiVersion="0.5.0"))
    (tmp_path / "card.yaml").write_text(content.replace("NAME", "1:0").replace("MODE", "0660"))
    assert resolve_cdi(["vendor.com/card=1:0"], tmp_path).nodes[0].file_mode == 0o660
