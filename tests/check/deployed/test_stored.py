"""What a killed run leaves is removed by a later release. Never change a sample; add one for a new version."""

import json
from pathlib import Path

import pytest

from tests.check.deployed.test_probing import PROBES

VERSION = "check.kubeplug/version"


def sample():
    return json.loads(Path(__file__).with_name("leftover-v1.json").read_text())


@pytest.mark.parametrize("words", [["--clean-up"], PROBES])
def test_version_1_is_removed(world, run, words):
    world.serve()
    world.objects += sample()
    assert f"remove the namespace {sample()[0]['metadata']['name']}" in run(*words).stderr
    assert world.made_by_checker() == []


def test_a_run_writes_what_the_sample_has(world, run):
    def marks(body):
        metadata = body["metadata"]
        annotations = metadata.get("annotations", {})
        return metadata["name"], metadata["labels"], sorted(annotations), annotations.get(VERSION)

    world.serve()
    seen = []
    world.before_write = lambda *write: seen.append(list(map(marks, world.made_by_checker())))
    run(*PROBES)
    assert list(map(marks, sample())) in seen


@pytest.mark.parametrize("words", [["--clean-up"], PROBES])
def test_a_later_version_is_left_alone(world, run, words):
    world.serve()
    world.objects += (left := sample())
    left[0]["metadata"]["annotations"][VERSION] = "2"
    assert "a newer kubeplug" in run(*words, status=2).output
    assert "a newer kubeplug" in run().stderr
    assert world.writes == []
