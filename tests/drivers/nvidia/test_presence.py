from kubeplug.testing import Machine
from tests.support.waiting import eventually


async def test_an_idle_driver_starts_when_a_gpu_arrives(machine, serve):
    Machine(machine.root).insert("0000:00:1f.6", "8086:15bc", "e1000e")
    (control := machine.root / "dev/nvidiactl").unlink()
    async with serve() as served:
        assert (served.snapshot.failure, served.offers) == (None, {})
        assert "no NVIDIA GPU" in served.snapshot.notes[0]
        machine.add_gpus(1)
        control.touch()
        await eventually(lambda: list(served.offers) == machine.uuids)
        machine.xid(0, 79)
        await served.until_unwell(machine.uuids[0])
