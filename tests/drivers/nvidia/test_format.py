import json
import os
from pathlib import Path

import msgspec
import pytest

from kubeplug.drivers.nvidia.hardware import Gpu, Xid
from kubeplug.drivers.nvidia.health.policy import Fault, History
from kubeplug.drivers.nvidia.health.records import FaultRecords
from tests.support.trouble import failing_disk, umask


def holds(read, stored):
    """Whether all that was stored is there. Fields that have been added since are no difference."""
    if isinstance(stored, dict):
        return all(holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(read, stored, strict=True))
    return read == stored


@pytest.mark.parametrize(("sample", "directory"), [("format-1.json", "run"), ("copy-format-1.json", "state/faults")])
async def test_a_record_of_format_1_opens_whole(tmp_path, sample, directory):
    stored = json.loads(Path(__file__).with_name(sample).read_text())
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    (tmp_path / directory).mkdir(parents=True)
    (tmp_path / directory / "GPU-a.json").write_text(json.dumps(stored | {"boot": boot}))
    records = FaultRecords(tmp_path / "run", tmp_path / "state")
    history = records.load()["GPU-a"]
    records.flush()
    assert history.faults == (Fault(Xid(94, gpu_instance=1), 1234.5), Fault(Xid(79), 1240.25))
    assert history.recoveries == 2
    assert holds(json.loads(msgspec.json.encode(history)), stored["history"])


async def test_a_record_with_the_facts_for_labels_and_dra_opens_whole(tmp_path):
    stored = json.loads(Path(__file__).with_name("facts-format-1.json").read_text())
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    (tmp_path / "GPU-a.json").write_text(json.dumps(stored | {"boot": boot}))
    assert holds(json.loads(msgspec.json.encode(FaultRecords(tmp_path).load()["GPU-a"])), stored["history"])


async def test_a_record_that_cannot_be_read_is_not_replaced_and_a_fifo_blocks_nothing(tmp_path):
    sound = History(Gpu(uuid="GPU-a", index=0))
    with umask(0):
        (earlier := FaultRecords(tmp_path / "run/nvidia")).save_soon(sound.after_xid(Xid(79), 1.0))
        earlier.flush()
    assert not any(path.stat().st_mode & 0o022 for path in tmp_path.rglob("*"))
    os.mkfifo(tmp_path / "run/nvidia/GPU-b.json")
    records = FaultRecords(tmp_path / "run/nvidia")
    with failing_disk(tmp_path / "run/nvidia/GPU-a.json"):
        assert records.load() == {}
        records.save_soon(sound)
        records.flush()
    assert records.catch_up(sound).faults == (Fault(Xid(79), 1.0),)
