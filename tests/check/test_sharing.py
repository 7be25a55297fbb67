import pytest

from kubeplug.check.runtime import Runtime
from kubeplug.check.settings import CheckSettings
from kubeplug.check.sharing import Answers, Contents
from kubeplug.node.layout import Layout


def given(text):
    """Words with `=` are variables, those that start with `/` mounts, and the others device nodes."""
    words = set(text.split())
    rest = frozenset(word for word in words if "=" in word or word.startswith("/"))
    return Contents(frozenset(f"/dev/{word}" for word in words - rest), rest)


def verdict(by_id, subject="example.com/card", together=None, **known):
    answers = Answers(
        subject, {id: given(text) for id, text in by_id.items()}, together=together and given(together), **known
    )
    return "fail" if list(answers.mistakes()) else "warn" if list(answers.doubts()) else "pass"


def alike(ids, text):
    return dict.fromkeys(ids.split(), text)


def echoed(ids, text):
    return {id: f"{text} ASKED={id}" for id in ids.split()}


def host(*paths):
    return {"like": lambda path: set(paths) - {path} if path in paths else set()}


HASHES = f"{'3f1a' * 10} {'9c02' * 10}"
UUIDS = "GPU-5f1c2a9e-0b7d-4c1e-9a55-000000000001 GPU-5f1c2a9e-0b7d-4c1e-9a55-000000000002"
APART = {"a": frozenset([0]), "b": frozenset([1])}
SOUND = {
    "fuse under hashes": (alike("3f1a 9c02 77be", "fuse"), {}),
    "time-slicing of one GPU": (alike("GPU-a::0 GPU-a::1", "VISIBLE=GPU-a"), {"together": "VISIBLE=GPU-a"}),
    "time-slicing of two": (alike("a-0 a-1", "gpu0") | alike("b-0 b-1", "gpu1"), {}),
    "replicas that are named after the node": (alike("card0-0 card0-1", "dri/card0 dri/renderD128"), {}),
    "the first replica has no suffix": (alike("tty0 tty0-1", "tty0"), {}),
    "shared RDMA": (alike("0 1 2", "infiniband/uverbs0 infiniband/rdma_cm HCA=0"), {}),
    "a control node in each answer": ({"a": "kfd dri/renderD128", "b": "kfd dri/renderD129"}, {"shared": False}),
    "only variables": ({"0000:3b:02.0": "PCI=0000:3b:02.0", "0000:3b:02.1": "PCI=0000:3b:02.1"}, {"shared": False}),
    "variables beside vhost": ({"a": "vhost-net P=a", "b": "vhost-net P=b"}, {"numa_nodes": APART, "shared": False}),
    "slots that count themselves": (alike("slot-0 slot-1", "null N=1"), {"together": "null N=2"}),
    "a resource that says so": (alike("a b", "null"), {"subject": "example.com/shared-card"}),
    "too many to be cards": (alike(" ".join(map(str, range(17))), "null"), {}),
    "the user says so": (alike("card0 card1", "card0"), {"shared": True}),
    "a resource that is named after the node": (alike(HASHES, "ttyUSB0"), {"subject": "example.com/ttyusb0"}),
    "replicas with the node's whole path": (alike("dev-dri-card0-0 dev-dri-card0-1", "dri/card0"), {}),
    "replicas of a UUID": (alike("GPU-5f1c-0 GPU-5f1c-1", "nvidia0 VISIBLE=GPU-5f1c"), {}),
    "replicas of a numbered device": (alike("gpu0-0 gpu0-1", "null"), {}),
    "licences": (alike("seat-0 seat-1", "SERVER=host0"), {}),
    "a list of all beside each one's own": (echoed("a b", "ALL=a,b"), {}),
    "slots on one of three cards": (alike("slot-0 slot-1", "foo0"), host("/dev/foo0", "/dev/foo1", "/dev/foo2")),
    "a UUID and a counter": (alike(" ".join(f"{UUIDS.split()[0]}-{n}" for n in "01"), "nvidia0 nvidiactl"), {}),
    "an address and a counter": (alike("0000:03:00.0-0 0000:03:00.0-1", "dri/renderD128"), {}),
    "a bus beside each one's node": ({"a": "i2c0 foo0", "b": "i2c0 foo1"}, host("/dev/i2c0", "/dev/i2c1")),
    "one of two libraries": (echoed("a b", "/opt/cuda12"), host("/opt/cuda11", "/opt/cuda12")),
}
WRONG = {
    "the first node": (alike("card0 card1", "card0"), {}),
    "the first ID in a variable": (alike("GPU-a GPU-b", "VISIBLE=GPU-a"), {}),
    "the first GPU for every replica": (alike("a::0 a::1 b::0 b::1", "VISIBLE=a"), {}),
    "every device": (alike("card0 card1", "card0 card1"), {}),
    "the right variable and the first node": ({"card0": "card0 ID=card0", "card1": "card0 ID=card1"}, {}),
    "two of three": (alike("card0 card1", "card0") | {"card2": "card2"}, {}),
    "as many as are asked for": (alike("0 1", "VISIBLE=0"), {"together": "VISIBLE=0,1"}),
    "on two NUMA nodes": (alike("a b", "kfd dri/renderD128"), {"numa_nodes": APART}),
    "the user says so": (alike("a b", "fuse"), {"shared": False}),
    "opaque IDs": (alike("a b", "foo0"), {}),
    "serials": (alike("SN-2024-001 SN-2024-002", "sda"), {}),
    "a stand-in node": (alike("dev-0 dev-1", "null"), {}),
    "a node with the IDs' stem": (alike("fpga-0 fpga-1", "fpga_0"), {}),
    "a variable with the IDs' stem": (alike("gpu-0 gpu-1", "KIND=gpu VISIBLE=0"), {}),
    "a vendor with a telling name": (alike("a b", "foo0"), {"subject": "sharetech.example/diffuser"}),
    "the first index for each UUID": (alike(UUIDS, "VISIBLE=0"), {}),
    "another UUID": (alike("0 1", f"VISIBLE={UUIDS.split()[0]}"), {}),
    "the first mount": (alike("a b", "/mnt/disk0"), {}),
    "the first CDI name": (alike("a b", "example.com/card=card0"), {}),
    "the right variable and the first mount": (echoed("disk0 disk1", "/mnt/disk0"), {}),
    "the right node and the first variable": ({"d-0": "foo0 VISIBLE=d-0", "d-1": "foo1 VISIBLE=d-0"}, {}),
    "one node for the replicas of two": (alike("a::0 a::1 b::0 b::1", "foo0"), {"subject": "a.test/gpu.shared"}),
    "many PCI functions": (alike(" ".join(f"0000:3b:{n:02x}.0" for n in range(32)), "vfio/7 vfio/vfio"), {}),
    "as many serials as cards": (
        alike(" ".join(f"SN{n}X" for n in range(32)), "foo0"),
        host(*(f"/dev/foo{n}" for n in range(32))),
    ),
    "functions of one card": (alike("0000:3b:02.0 0000:3b:02.1", "vfio/7"), {}),
    "a node that nobody gets": (echoed("a b", "foo0"), host("/dev/foo0", "/dev/foo1")),
    "a mount that nobody gets": (echoed("a b", "/mnt/disk0"), host("/mnt/disk0", "/mnt/disk1")),
    "hashes, and a node that nobody gets": (alike(HASHES, "foo0"), host("/dev/foo0", "/dev/foo1")),
}
EITHER = {
    "as many slots as cards": (alike("slot-0 slot-1", "foo0"), host("/dev/foo0", "/dev/foo1")),
    "hashes": (alike(HASHES, "ttyS0"), host("/dev/ttyS0", "/dev/ttyS1", "/dev/ttyS2")),
    "channels of one node": (echoed("a b", "dma0"), {}),
    "a node that is one of a kind": (alike("0 1", "gpiomem"), {}),
    "a variable that names no device": (alike("a b", "ENABLED=1 VERSION=1.0"), {}),
}


@pytest.mark.parametrize(("by_id", "known"), SOUND.values(), ids=SOUND)
def test_sharing_on_purpose_passes(by_id, known):
    assert verdict(by_id, **known) == "pass"


@pytest.mark.parametrize(("by_id", "known"), WRONG.values(), ids=WRONG)
def test_the_wrong_device_fails(by_id, known):
    assert verdict(by_id, **known) == "fail"


@pytest.mark.parametrize(("by_id", "known"), EITHER.values(), ids=EITHER)
def test_what_could_be_either_is_no_pass(by_id, known):
    assert verdict(by_id, **known) == "warn"


def test_what_is_like_a_path_differs_only_in_its_number(tmp_path):
    (tmp_path / "dev").mkdir()
    for name in "foo0", "foo1", "foo12", "foo1p1", "fooctl", "bar1", "lib.so.1", "lib.so.2":
        (tmp_path / "dev" / name).touch()
    like = Runtime(CheckSettings(command=["true"], host_root=tmp_path), Layout(tmp_path / "node")).like
    assert like("/dev/foo0") == {"/dev/foo1", "/dev/foo12"}
    assert like("/dev/fooctl") == like("/dev/lib.so.1") == like("/gone/foo0") == set()
