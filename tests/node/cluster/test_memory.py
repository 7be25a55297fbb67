from contextlib import aclosing

import pytest

from kubeplug.cluster.api import NODES, Expired, Unavailable
from kubeplug.node.controlplane.apiserver import MemoryCluster
from kubeplug.node.controlplane.validation import Features
from tests.cluster_api.contract import Contract


class TestContract(Contract):
    @pytest.fixture(params=[Features(), Features.of_release(34), Features(counters_apart=False)])
    def features(self, request):
        return request.param

    @pytest.fixture
    def api(self, features):
        return MemoryCluster(features)


async def test_a_watch_that_missed_forgotten_changes_expires():
    api = MemoryCluster()
    version = (await api.list(NODES)).version
    await api.create(NODES, {"metadata": {"name": "a"}})
    api.compact()
    with pytest.raises(Expired):
        await anext(api.watch(NODES, version))


async def test_stopping_cuts_watches_even_if_it_starts_again_at_once():
    api = MemoryCluster()
    version = (await api.list(NODES)).version
    await api.create(NODES, {"metadata": {"name": "a"}})
    async with aclosing(api.watch(NODES, version)) as watch:
        await anext(watch)
        api.stop()
        with pytest.raises(Unavailable):
            await api.get(NODES, "a")
        api.start()
        with pytest.raises(Unavailable):
            await anext(watch)
    assert api.writes == 1
