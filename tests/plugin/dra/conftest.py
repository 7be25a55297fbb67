import pytest

from kubeplug.plugin.dra.slices import publisher
from tests.plugin.dra.rig import Rig


@pytest.fixture
async def rig(root, monkeypatch):
    monkeypatch.setattr(publisher, "SPREAD", (0.1, 0.1))
    rig = Rig(root)
    await rig.scheduler.register_node()
    return rig
