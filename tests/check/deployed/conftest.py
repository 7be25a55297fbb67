import json
from contextlib import asynccontextmanager

import pytest
from click.testing import CliRunner

from kubeplug.cli.main import main
from kubeplug.system.tasks import background
from tests.check.deployed.world import World
from tests.cluster_api.test_http import write_kubeconfig
from tests.support.clock import HOUR, pass_time


@pytest.fixture
def world(monkeypatch, tmp_path):
    """What the command connects to, on a clock that skips its waits."""
    world = World()

    @asynccontextmanager
    async def browse(_):
        async with background(pass_time(24 * HOUR)):
            yield world

    write_kubeconfig(tmp_path / "config", "https://cluster.invalid", {"token": "secret"})
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setattr("kubeplug.cluster.http.browse", browse)
    return world


@pytest.fixture
def run(world):
    def invoke(*words, status=0, place=("--deployed", "--context", "c", "--node", "a")):
        result = CliRunner().invoke(main, ["check", *place, *map(str, words)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def check(run):
    """Each scenario's result and detail, and under `inconclusive` why the run is."""

    def invoke(*words, status=0):
        report = json.loads(run("-o", "json", *words, status=status).stdout)
        found = {each["id"].removeprefix("deployed."): each for each in report["scenarios"]}
        told = {id: f"{each['result']}: {each['detail']}" for id, each in found.items()}
        return told | {"inconclusive": report["inconclusive"]}

    return invoke
