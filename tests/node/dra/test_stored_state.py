"""`dra_manager_state` beside this file is what kubelet 1.34.3 wrote for one pod with one simulated GPU."""

from pathlib import Path

from kubeplug.node.kubelet.dramanager.checkpoint import decode, encode

SAMPLE = Path(__file__).with_name("dra_manager_state").read_bytes()


def test_a_stored_state_opens_whole():
    (claim,) = decode(SAMPLE)
    assert (claim.Namespace, claim.ClaimName, len(claim.PodUIDs)) == ("default", "gpu", 1)
    (device,) = claim.DriverState["gpu.example.com"].Devices
    assert (device.PoolName, device.DeviceName, device.RequestNames) == ("lab", "gpu-0", ["device"])
    assert device.CDIDeviceIDs[0].startswith("k8s.gpu.example.com/")
    assert decode(encode([claim])) == [claim]
