import subprocess

import pytest

from kubeplug.check.deployed.view import SCRIPT, ContainerView


def view(nodes=(), variables=(), mounts=(), links=()):
    return ContainerView(dict(variables), dict(nodes), dict(mounts), dict(links))


def test_the_script_works_with_this_machines_programs_too():
    script = SCRIPT.replace("find /dev / -xdev", "find /dev/null")
    environment = {"PATH": "/usr/bin:/bin", "CARD": "of pod-1"}
    log = subprocess.run(
        ["sh", "-c", script, "sh", "0"], env=environment, capture_output=True, text=True, check=True
    ).stdout
    seen = ContainerView.parse(log, ["pod-1"])
    assert (seen.variables["CARD"], seen.nodes, "/proc" in seen.mounts) == ("of *", {"/dev/null": "c 1:3"}, True)
    assert seen.is_plausible
    assert ContainerView.parse(log.removesuffix("#end\n")) is None


KFD, TUN = {"/dev/kfd": "c 240:0"}, {"/dev/net/tun": "c 10:200"}


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (view(KFD | {"/dev/dri/renderD128": "c 226:128"}), view(KFD | {"/dev/dri/renderD129": "c 226:129"}), False),
        (view({"/dev/card": "c 1:5"}), view({"/dev/card": "c 1:7"}), False),
        (view({"/dev/a": "c 1:5"}, {"ID": "a"}), view({"/dev/b": "c 1:5"}, {"ID": "b"}), True),
        (view(TUN, {"PCI": "0000:01:00.1"}), view(TUN, {"PCI": "0000:01:00.2"}), False),
        (view(variables={"GPU": "0"}), view(variables={"GPU": "0"}), True),
        (view(mounts={"/data": "8:1 /a"}), view(mounts={"/data": "8:1 /b"}), False),
        (view(links={"net1": "02:01"}), view(links={"net1": "02:02"}), False),
    ],
)
def test_whether_two_pods_have_one_device(first, second, is_same):
    assert first.is_same_device(second) is is_same
