import json
from pathlib import Path

import msgspec
import pytest

from kubeplug.drivers.nvidia.hardware import Xid
from kubeplug.drivers.nvidia.health import Fault
from kubeplug.drivers.nvidia.records import FaultRecords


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
    gpu = json.loads(msgspec.json.encode(history.gpu))
    assert {key: gpu[key] for key in stored["history"]["gpu"]} == stored["history"]["gpu"]
