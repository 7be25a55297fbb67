"""`lab/install` with a directory of Kubernetes binaries, which are stand-ins here, in a home of the test's own."""

import os
import subprocess

import pytest

from tests.cluster.harness import LAB

PROGRAMS = "kubelet", "kube-apiserver", "kube-controller-manager", "kube-scheduler"


def install(home, directory, **printed):
    """A keyword is what that program prints as its version, or None if it is missing."""
    base = home / ".cache/k8s-lab/1.34.3"
    (base / "bin").mkdir(parents=True, exist_ok=True)
    for name in ".complete", "bin/etcd", "bin/kubectl", "bin/kubelet":
        (base / name).touch()
    (own := home / "own binaries").mkdir(exist_ok=True)
    for name in PROGRAMS:
        if (text := printed.get(name.replace("-", "_"), "Kubernetes v1.36.2+abc")) is not None:
            (own / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (own / name).chmod(0o755)
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    command = [LAB / "install", directory]
    return subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, check=False)


def test_the_binaries_are_linked_beside_the_labs_other_programs(tmp_path):
    for _ in "first", "again":
        result = install(tmp_path, "own binaries")
        assert (result.returncode, result.stdout) == (0, "LAB_RELEASE=1.36.2-own\n"), result.stderr
    links = {link.name: link.readlink().parent for link in (tmp_path / ".cache/k8s-lab/1.36.2-own/bin").iterdir()}
    kept = dict.fromkeys(["etcd", "kubectl"], tmp_path / ".cache/k8s-lab/1.34.3/bin")
    assert links == kept | dict.fromkeys(PROGRAMS, tmp_path / "own binaries")


@pytest.mark.parametrize(
    ("directory", "printed", "error"),
    [
        ("absent", {}, "absent is neither a version, such as 1.34.3, nor a directory"),
        ("own binaries", {"kube_scheduler": None}, "own binaries has no executable kube-scheduler"),
        ("own binaries", {"kubelet": "Kubernetes v0.0.0-master"}, "with its version stamped"),
        ("own binaries", {"kubelet": "Kubernetes v1.35.0"}, "has kubelet 1.35.0 and kube-apiserver 1.36.2"),
    ],
)
def test_a_bad_directory_is_refused_with_the_reason(tmp_path, directory, printed, error):
    result = install(tmp_path, directory, **printed)
    assert result.returncode == 1
    assert error in result.stderr
    assert os.listdir(tmp_path / ".cache/k8s-lab") == ["1.34.3"]
