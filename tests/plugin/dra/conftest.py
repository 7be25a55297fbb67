import pytest

from tests.plugin.dra.rig import Rig


@pytest.fixture
async def rig(root):
    rig = Rig(root)
    await rig.scheduler.register_node()
    return rig
