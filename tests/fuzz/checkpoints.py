"""The files in which grants and faults are kept. Each is read, and then used as its owner would use it."""

import asyncio
import zlib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from kubeplug import Label
from kubeplug.drivers.nvidia.hardware import ProbeResult
from kubeplug.drivers.nvidia.health.policy import HealthPolicy
from kubeplug.drivers.nvidia.health.records import FaultRecords
from kubeplug.drivers.nvidia.options import HealthOptions
from kubeplug.model.labels import format_labels, label_problem, parse_labels
from kubeplug.node.kubelet.devicemanager import checkpoint as device_checkpoint
from kubeplug.node.kubelet.dramanager import checkpoint as dra_checkpoint
from kubeplug.plugin.deviceplugin.grant_records import read_record
from kubeplug.plugin.dra.claims import checkpoint as claim_files
from kubeplug.plugin.holdings.cordons import Cordon, Cordons
from kubeplug.plugin.holdings.journal import Journal
from kubeplug.plugin.holdings.kubelet_checkpoint import FILE_NAME, KubeletCheckpoint
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from tests.fuzz.parser import PROJECT, emptied, files, parser, written

_RECORD, _OUTCOME = files("tests/plugin/dra/format-1/u1.json", "tests/plugin/dra/format-1/u1.outcome")
_RECORD_WITH_STATE, _OUTCOME_WITH_STATUS = files("tests/plugin/dra/format-1-state/u1.*")
_FULL_RECORD = b"""{"version":1,"claim":{"namespace":"a","name":"c","uid":"u1"},"pod":"p",\
"requests":[{"name":"main","results":[{"name":"a","share_id":"s","consumed":{"memory":"1Gi"}}]}],\
"devices":{"a":{"replica_id":"x","replica_index":3,"hardware":["h"],"common_nodes":["/dev/c"],"device":{"id":"a",\
"resource":"a.io/b","replicas":20,"shareable":true,"counters":{"set":{"units":"1"}},"taints":[{"key":"k"}],\
"capacity":{"memory":{"value":"8Gi","default":"1Gi","valid_values":["1Gi"]}}}}},\
"counter_sets":[{"name":"set","counters":{"units":2}}]}"""
_CLAIM_WORDS = [
    *("replica_index", "hardware", "common_nodes", "admin_access", "share_id", "consumed", "pod", "hotplug", "value"),
    *("tails", "extra_entries", "moved_at", "has_conflict"),
]
(_JOURNAL,) = PROJECT.glob("tests/plugin/holdings/format-1/*.jsonl")
_SAMPLE_BOOT = b"6f1c2a1e-0b7d-4c55-9d0e-3f8a7b6c5d4e"
_BOOT = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
_REPLY = pb.ContainerEdits(envs={"A": "b"}, devices=[{"host_path": "/dev/a", "container_path": "/dev/b"}])
_KUBELETS = device_checkpoint.encode(
    device_checkpoint.DeviceCheckpoint(
        [device_checkpoint.Allocation("u1", "app", "example.com/a", {-1: ["a"], 0: ["b"]}, _REPLY)],
        {"example.com/a": ["a", "b"]},
    )
)
(_DRA_STATE,) = files("tests/node/dra/dra_manager_state")


def _claim(record, outcome, directory):
    paths = KubeletPaths.under(directory)
    claims = emptied(paths.claims_directory("a.example.com"))
    written(claims / "u1.json", record), written(claims / "u1.outcome", outcome)
    # Closing an inotify descriptor takes the kernel ten times as long as all the rest.
    with patch.object(claim_files, "ChangedFiles", lambda _: SimpleNamespace(take=lambda: None)):
        checkpoint = claim_files.Checkpoint(paths, "a.example.com")
        checkpoint.read()
        checkpoint.holdings()
        for each in checkpoint.records():
            each.restored_counter_sets()
            for name in each.devices:
                each.restored_device(name)
        return checkpoint.result("u1").restored and checkpoint.is_prepared("u1")


@parser("claims.record", [_RECORD, _FULL_RECORD, _RECORD_WITH_STATE], words=_CLAIM_WORDS, refusal=())
def claim_record(content, directory):
    return _claim(content, _OUTCOME, directory)


@parser("claims.outcome", [_OUTCOME, _OUTCOME_WITH_STATUS], words=_CLAIM_WORDS, refusal=())
def claim_outcome(content, directory):
    return _claim(_RECORD, content, directory)


@parser("holdings.journal", [_JOURNAL.read_bytes()], words=["links", "real_nodes", "common_nodes", "0a-1"], refusal=())
def journal(content, directory):
    kept = Journal(written(emptied(directory / "holdings") / _JOURNAL.name, content).parent)
    kept.read()
    kept.remove((holdings := list(kept))[:1])
    return holdings


@parser("holdings.kubelet", [_KUBELETS], refusal=())
def kubelets_checkpoint(content, directory):
    checkpoint = KubeletCheckpoint(written(directory / FILE_NAME, content).parent)
    checkpoint.read()
    return [(checkpoint.pod_uid(key), checkpoint.holding(key)) for key in checkpoint.entries or ()]


@parser("holdings.cordons", ['{"version":1,"cordons":[{"resource":"a.io/b","id":"a","hardware":["/a"],"reason":"b"}]}'])
def cordons(content, directory):
    kept = Cordons(written(directory / "cordons.json", content))
    kept.read()
    asyncio.run(kept.change(remove=[*kept.all, Cordon("a.io/b", "b")]))
    return kept


@parser("holdings.grant", files("tests/plugin/holdings/grants-format-1/*.json"))
def grant_record(content, directory):
    return read_record(written(directory / "grant.json", content))


@parser("state.labels", files("tests/plugin/labels/format-1"), refusal=())
def label_file(content, _):
    """What is taken from the file is published again, so it must be valid, and the same when it is read back."""
    by_driver = {name: labels for name, labels in parse_labels(content.decode(errors="replace")).items() if labels}
    assert not any(label_problem(Label(*pair)) for labels in by_driver.values() for pair in labels.items())
    assert sorted(map(sorted, parse_labels(format_labels(by_driver)).values())) == sorted(
        map(sorted, by_driver.values())
    )
    return by_driver


@parser("state.nvidia", files("tests/drivers/nvidia/*format-1.json"), refusal=())
def gpu_faults(content, directory):
    async def load():
        records = FaultRecords(directory / "records", directory)
        histories = records.load()
        records.flush()
        return histories

    for place in "records", "faults":
        written(emptied(directory / place) / "GPU-a.json", content.replace(_SAMPLE_BOOT, _BOOT))
    policy = HealthPolicy.read(HealthOptions(), {})
    histories = asyncio.run(load()).values()
    return [history.after_probe(ProbeResult(), 2000, policy).xid_problem(1, policy) for history in histories]


@parser("node.devices", [_KUBELETS])
def nodes_device_checkpoint(content, _):
    """A fuzzer cannot guess a checksum, so a file that is right but for that gets the right one."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        data = msgspec.json.decode(content, type=device_checkpoint._File).Data
        content = msgspec.json.encode(device_checkpoint._File(data, device_checkpoint._checksum(data)))
    checkpoint = device_checkpoint.decode(content)
    assert device_checkpoint.decode(device_checkpoint.encode(checkpoint)) == checkpoint
    return checkpoint


@parser("node.claims-file", [_DRA_STATE])
def nodes_dra_checkpoint(content, _):
    claims = dra_checkpoint.decode(content)
    assert dra_checkpoint.decode(dra_checkpoint.encode(claims)) == claims
    return claims


@parser("node.claims", [msgspec.json.decode(_DRA_STATE)["Data"]], words=["ShareID"])
def nodes_claims(content, directory):
    data = content.decode(errors="replace")
    return nodes_dra_checkpoint(msgspec.json.encode({"Data": data, "Checksum": zlib.crc32(data.encode())}), directory)
