import pytest

from tests.drivers.rdma.cards import add_cards


@pytest.fixture
def cards(machine):
    return add_cards(machine)
