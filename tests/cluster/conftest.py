from pathlib import Path

import pytest

from tests.cluster.harness import Cluster

LONGEST_FIRST = "helm", "soak", "dra", "check_dra", "holdings", "dra_releases", "rdma", "prepared", "why", "parity_dra"
"""Each process takes whole files in this order, so that none is left with a long one at the end."""


def pytest_collection_modifyitems(items):
    ranks = {Path(__file__).with_name(f"test_{name}.py"): rank for rank, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_itemcollected(item):
    if item.path.is_relative_to(Path(__file__).parent):
        item.add_marker(pytest.mark.cluster)
        item.add_marker(pytest.mark.timeout(300))


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster.started() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """This process's cluster. The kubelet remembers resources, so give each test its own names."""
    yield shared_cluster
    shared_cluster.delete_pods()
