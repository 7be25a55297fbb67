import pytest

from kubeplug.check.sharing import Answers, Contents


def given(text):
    """Words with `=` are variables, and the others device nodes."""
    words = set(text.split())
    return Contents(frozenset(f"/dev/{w}" for w in words if "=" not in w), frozenset(w for w in words if "=" in w))


def verdict(by_id, subject="example.com/card", together=None, **known):
    answers = Answers(
        subject, {id: given(text) for id, text in by_id.items()}, together=together and given(together), **known
    )
    return "fail" if list(answers.mistakes()) else "warn" if list(answers.doubts()) else "pass"


def alike(ids, text):
    return dict.fromkeys(ids.split(), text)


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
}


@pytest.mark.parametrize(("by_id", "known"), SOUND.values(), ids=SOUND)
def test_sharing_on_purpose_passes(by_id, known):
    assert verdict(by_id, **known) == "pass"


@pytest.mark.parametrize(("by_id", "known"), WRONG.values(), ids=WRONG)
def test_the_wrong_device_fails(by_id, known):
    assert verdict(by_id, **known) == "fail"


@pytest.mark.parametrize(
    "by_id", [alike("card-0 card-1", "card0"), alike("0 1", "VISIBLE=0"), alike("SN1 SN2", "null")]
)
def test_what_could_be_either_is_no_pass(by_id):
    assert verdict(by_id) == "warn"
