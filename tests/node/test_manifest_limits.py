"""What is past a limit, Kubernetes' or ours, is refused before it can hold up the node."""

import json

import pytest

from kubeplug.errors import ConfigError
from tests.support.manifests import parse_pod


def named(count, **fields):
    return [{"name": f"n{number}", **fields} for number in range(count)]


def requests(count, **fields):
    return named(count, deviceClassName="a", **fields)


def selectors(*terms, count=1):
    return [{"cel": {"expression": " && ".join(terms)}}] * count


def config(count=1, parameters=None):
    return [{"opaque": {"driver": "a.io", "parameters": parameters or {}}}] * count


def read(devices=None, claims=1, **pod):
    spec = {"spec": {"devices": {"requests": requests(1)} | (devices or {})}}
    template = {"kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": spec}
    pod = {"containers": named(1), "resourceClaims": named(claims, resourceClaimTemplateName="t")} | pod
    return parse_pod(json.dumps({"kind": "List", "items": [template, {"spec": pod}]}).encode(), "pod.json")


def with_request(**fields):
    return read({"requests": requests(1, **fields)})


LIMITS = {
    "containers": (1000, lambda n: read(containers=named(n))),
    "initContainers": (1000, lambda n: read(initContainers=[{"name": f"i{number}"} for number in range(n)])),
    "resourceClaims": (256, lambda n: read(claims=n)),
    "all claims": (1024, lambda n: read({"requests": requests(25 if n % 2 else 32)}, claims=41 if n % 2 else 32)),
    "requests": (32, lambda n: read({"requests": requests(n)})),
    "firstAvailable": (8, lambda n: read({"requests": named(1, firstAvailable=requests(n))})),
    "selectors": (32, lambda n: with_request(selectors=selectors("device.driver == 'a'", count=n))),
    "tolerations": (16, lambda n: with_request(tolerations=[{"key": "k"}] * n)),
    "config": (32, lambda n: read({"config": config(n)})),
    "parameters": (10240, lambda n: read({"config": config(parameters={"a": "b" * (n - len('{"a":""}'))})})),
    "expression": (10240, lambda n: with_request(selectors=selectors("device.driver == 'a'".ljust(n)))),
    "constraints": (32, lambda n: read({"constraints": [{"matchAttribute": "a.io/b"}] * n})),
}


@pytest.mark.parametrize("what", LIMITS)
def test_the_limit_is_taken_and_one_more_is_refused(what):
    limit, read_with = LIMITS[what]
    assert read_with(limit).claims
    with pytest.raises(ConfigError, match=f"pod.json:1: .*limit of {limit:,} ") as refusal:
        read_with(limit + 1)
    assert what in str(refusal.value)


def test_the_limit_of_values_holds_for_all_documents_together():
    aliases = "a: &a [" + "1," * 200 + "]\nb: [" + "*a," * 200 + "]\n"
    with pytest.raises(ConfigError, match=r"pod.yaml:7: .*limit of 100,000 values"):
        parse_pod("---\n".join([aliases] * 60).encode(), "pod.yaml")


@pytest.mark.parametrize("key", ["a.io/b\nerror: forged\x1b[2J", "a" * 100_000], ids=["controls", "long"])
def test_a_key_and_the_name_of_the_file_stay_one_short_line(key):
    manifest = f"spec:\n containers:\n - name: a\n   resources:\n    limits:\n     ? {json.dumps(key)}\n     : 1"
    with pytest.raises(ConfigError, match="is not a valid resource name") as refusal:
        parse_pod(manifest.encode(), "caf\udce9\n.yaml")
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 1000
