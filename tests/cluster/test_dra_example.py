"""examples/simulated-gpus, with the driver in a pod under its own RBAC rules."""

import shutil
import sys
from pathlib import Path

import yaml

import kubeplug
from tests.cluster import claims
from tests.cluster.harness import IMAGE

EXAMPLE = Path(__file__).parents[2] / "examples/simulated-gpus"


def use_this_machines_python(pod):
    """The lab pulls no images, so busybox with our interpreter mounted stands in for kubeplug's."""
    paths = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(Path(kubeplug.__file__).parents[1])}
    container = pod["containers"][0]
    container["image"] = IMAGE
    container["env"].append({"name": "PATH", "value": f"{Path(sys.executable).parent}:/bin"})
    for number, path in enumerate(sorted(path for path in paths if Path(path).exists())):
        pod["volumes"].append({"name": f"host-{number}", "hostPath": {"path": path}})
        container["volumeMounts"].append({"name": f"host-{number}", "mountPath": path, "readOnly": True})


def test_the_demo(cluster, tmp_path):
    example = shutil.copytree(EXAMPLE, tmp_path / "example")
    driver = list(yaml.safe_load_all((example / "driver.yaml").read_text()))
    use_this_machines_python(driver[-1]["spec"]["template"]["spec"])
    (example / "driver.yaml").write_text(yaml.safe_dump_all(driver))
    (example / "pod.yaml").write_text((example / "pod.yaml").read_text().replace("busybox:1", IMAGE))

    output = cluster.lab("exec", example / "demo").stdout

    cluster.api("DELETE", claims.dra_path(cluster, "resourceslices"))
    assert "GPU_DEVICE_3=gpu-3\n" in output
    assert "GPU_DEVICE_3_TIMESLICE_INTERVAL=Long\n" in output
    assert '"model":{"string":"LATEST-GPU-MODEL"}' in output
    statuses = [line.split()[-1] for line in output.splitlines() if line.startswith("the pod's status says")]
    assert statuses == ["Healthy", "Unhealthy", "Healthy"]
