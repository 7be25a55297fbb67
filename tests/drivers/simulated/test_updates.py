"""A change of the overrides builds only the GPUs that it names, and the updates agree with a discovery."""

import random
from functools import partial

import pytest

from kubeplug import write_atomically
from kubeplug.drivers.simulated import Simulated
from tests.drivers.following import following
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

NAMES = "gpu-0", "gpu-1", "gpu-2", "gpu-3", "gpu-01", "gpu-1-full", "gpu-2-partition-1", "gpu-2-partition-2", "x"


@pytest.mark.parametrize("partitions", [0, 2])
async def test_updates_agree_with_a_discovery(tmp_path, partitions):
    rng, path = random.Random(partitions), tmp_path / "overrides"
    make = partial(Simulated, count=3, partitions=partitions, overrides=path)
    async with following(make()) as followed:
        for _ in range(40):
            words = {name: rng.choice(["Healthy", "Unhealthy", "Unknown", "ill"]) for name in rng.sample(NAMES, 3)}
            if rng.random() < 0.1:
                path.unlink(missing_ok=True)
            else:
                path.write_text("".join(f'health.example.com/{name}="{word}"\n' for name, word in words.items()))
            await followed.agrees_with(make().discover)
        assert followed.discoveries == 0


@pytest.mark.parametrize("partitions", [0, 2])
def test_exactly_the_names_that_no_device_has_get_a_note(tmp_path, partitions):
    (path := tmp_path / "overrides").write_text("".join(f"health.example.com/{name}=Unknown\n" for name in NAMES))
    findings = list(Simulated(count=3, partitions=partitions, overrides=path).discover())
    known = {"gpu-0", "gpu-1", "gpu-2", *(each.id for each in findings if hasattr(each, "id"))}
    assert {each.text.split("'")[1] for each in findings if hasattr(each, "text")} == set(NAMES) - known


async def test_only_the_gpu_that_is_named_is_built(tmp_path, monkeypatch):
    built, gpu = [], Simulated._gpu
    async with following(Simulated(count=50, overrides=(path := tmp_path / "overrides"))) as followed:
        monkeypatch.setattr(Simulated, "_gpu", lambda driver, index: built.append(index) or gpu(driver, index))
        write_atomically(path, b"health.example.com/gpu-7=Unhealthy")
        await eventually(lambda: any(device.health != "Healthy" for device in followed.snapshot.devices))
        assert built == [7]
        assert [device.id for item in followed.items for device in item.devices] == ["gpu-7"]
