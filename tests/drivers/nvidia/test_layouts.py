"""NVML, the tools and the CDI spec, wherever a system keeps the driver."""

import os
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.loader import interpreter
from kubeplug.drivers.nvidia.installation.tools import ToolError, find_tool, require_tool
from kubeplug.drivers.nvidia.options import Flags
from tests.drivers.nvidia.installed import VERSION, cdi_names, host_paths, install, install_libraries, link, put, spec
from tests.drivers.nvidia.standin import LIBRARY, gpu_uuid

MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
STORE = f"/nix/store/abc-nvidia-x11-{VERSION}"
SYS_ROOT = "/x86_64-bottlerocket-linux-gnu/sys-root"
GKE, OPERATOR = "/home/kubernetes/bin/nvidia", "/run/nvidia/driver"


def loader_cache(*paths, old_format=False):
    """Returns an ld.so.cache. Each path has the flags of a 64-bit library."""
    start, entries, strings = 48 + 24 * len(paths), b"", b""
    for path in paths:
        place = start + len(strings)
        entries += struct.pack("=iIIIQ", 0x0303, place + path.rindex("/") + 1, place, 0, 0)
        strings += path.encode() + b"\0"
    new = b"glibc-ld.so.cache1.1" + struct.pack("=II20x", len(paths), len(strings)) + entries + strings
    return (b"ld.so-1.7.0\0" + struct.pack("=I", 2) + bytes(24) if old_format else b"") + new


@dataclass
class Layout:
    libraries: str
    smi: str = "/usr/bin/nvidia-smi"
    ctk: str = "/usr/bin/nvidia-ctk"
    links: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    hook: str = ""
    dev: str = "/dev"


LAYOUTS = {
    "debian": Layout(
        f"{MULTIARCH}/nvidia/tesla",
        "/usr/lib/nvidia/tesla/nvidia-smi",
        links={
            f"{MULTIARCH}/{LIBRARY}": f"/etc/alternatives/nvidia--{LIBRARY}",
            f"/etc/alternatives/nvidia--{LIBRARY}": f"{MULTIARCH}/nvidia/tesla/{LIBRARY}",
            "/usr/bin/nvidia-smi": "/etc/alternatives/nvidia--nvidia-smi",
            "/etc/alternatives/nvidia--nvidia-smi": "/usr/lib/nvidia/tesla/nvidia-smi",
        },
    ),
    "debian-with-no-alternative": Layout(f"{MULTIARCH}/nvidia/current", "/usr/lib/nvidia/current/nvidia-smi"),
    "ubuntu": Layout(MULTIARCH, links={"/lib": "usr/lib"}),
    "rhel-and-fedora": Layout("/usr/lib64", links={"/lib64": "usr/lib64"}),
    "fedora-from-rpm-fusion": Layout(
        "/usr/lib64/nvidia",
        files={
            "/etc/ld.so.conf": "include ld.so.conf.d/*.conf\n",
            "/etc/ld.so.conf.d/nvidia.conf": "include /etc/ld.so.conf\r\n  /usr/lib64/nvidia/ # the driver\r\n",
        },
    ),
    "suse": Layout(
        "/usr/X11R6/lib64", files={"/etc/ld.so.cache": loader_cache(f"/usr/X11R6/lib64/{LIBRARY}", old_format=True)}
    ),
    "arch": Layout("/usr/lib", links={"/lib64": "usr/lib"}),
    "nixos": Layout(
        f"{STORE}/lib",
        f"{STORE}/bin/nvidia-smi",
        "/nix/store/def-toolkit/bin/nvidia-ctk",
        links={
            "/run/opengl-driver": "/nix/store/ghi-graphics",
            f"/nix/store/ghi-graphics/lib/{LIBRARY}": f"{STORE}/lib/{LIBRARY}",
            "/run/current-system/sw/bin/nvidia-smi": f"{STORE}/bin/nvidia-smi",
            "/run/current-system/sw/bin/nvidia-ctk": "/nix/store/def-toolkit/bin/nvidia-ctk",
        },
        hook="/run/current-system/sw/bin/nvidia-ctk",
    ),
    "talos": Layout("/usr/local/glibc/usr/lib", "/usr/local/bin/nvidia-smi", "/usr/local/bin/nvidia-ctk"),
    "bottlerocket": Layout(
        f"{SYS_ROOT}/usr/lib/nvidia/tesla",
        f"{SYS_ROOT}/usr/libexec/nvidia/tesla/bin/nvidia-smi",
        f"{SYS_ROOT}/usr/bin/nvidia-ctk",
        links={"/usr": f".{SYS_ROOT}/usr", f"{SYS_ROOT}/usr/lib64": "lib"},
        hook="/usr/bin/nvidia-ctk",
    ),
    "flatcar": Layout(
        f"/opt/nvidia/{VERSION}/usr/lib64",
        "/opt/bin/nvidia-smi",
        links={
            "/opt/nvidia/current": f"/opt/nvidia/{VERSION}",
            f"/opt/nvidia/{VERSION}/usr/bin/nvidia-smi": "/opt/bin/nvidia-smi",
        },
    ),
    "gke": Layout(f"{GKE}/lib64", f"{GKE}/bin/nvidia-smi", f"{GKE}/toolkit/nvidia-ctk"),
    "gpu-operator": Layout(
        f"{OPERATOR}{MULTIARCH}/real",
        f"{OPERATOR}/usr/bin/nvidia-smi",
        "/usr/local/nvidia/toolkit/nvidia-ctk.real",
        links={f"{OPERATOR}{MULTIARCH}/{LIBRARY}": f"{MULTIARCH}/real/{LIBRARY}"},
        files={
            "/usr/local/nvidia/toolkit/nvidia-ctk": '#! /bin/sh\n/usr/local/nvidia/toolkit/nvidia-ctk.real "$@"\n',
            **{f"{OPERATOR}/dev/{name}": "" for name in ("nvidia0", "nvidiactl", "nvidia-uvm")},
        },
        hook="/usr/local/nvidia/toolkit/nvidia-ctk",
        dev=f"{OPERATOR}/dev",
    ),
    "a-cloud-container": Layout(
        "/usr/local/nvidia/lib64",
        "/usr/local/nvidia/bin/nvidia-smi",
        links={f"/usr/lib/{LIBRARY}": f"/usr/local/nvidia/lib64/{LIBRARY}", "/lib": "usr/lib"},
        files={"/etc/ld.so.cache": loader_cache(f"/gone/{LIBRARY}", f"/lib/{LIBRARY}")},
    ),
}


def script(root, path, text):
    put(root, path, f"#!/bin/sh\n{text}\n").chmod(0o755)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
async def test_the_library_the_tools_and_the_spec_come_from_the_installed_driver(machine, serve, layout):
    root = install(machine.add_gpus(1), layout.libraries, layout.ctk).root
    for directory in root / "usr/lib64", root / "usr":
        if not any(directory.iterdir()):
            directory.rmdir()
    script(root, layout.smi, 'echo "$LD_PRELOAD"')
    for path, target in layout.links.items():
        link(root, path, target)
    for path, content in layout.files.items():
        put(root, path, content).chmod(0o755)

    host, library = HostFiles(root, Flags()), f"{layout.libraries}/libnvidia-ml.so.{VERSION}"
    assert str(host.library()) == f"{root}{library}"
    assert require_tool(host, "nvidia-smi").run().decode().strip() == f"{root}{library}"
    async with serve("flags: {plugin: {deviceListStrategy: cdi-cri}}") as served:
        assert await cdi_names(served, gpu_uuid(0)) == [f"nvidia.com/gpu={gpu_uuid(0)}"]
    assert host_paths(machine, "mounts") == {library, f"{layout.libraries}/libcuda.so.{VERSION}"}
    assert f"{layout.dev}/nvidia-uvm" in host_paths(machine, "deviceNodes")
    assert spec(machine)["containerEdits"]["hooks"][0]["path"] == (layout.hook or layout.ctk)


@pytest.mark.parametrize(("on_host", "has_dev"), [(OPERATOR, True), (GKE, False), ("/", True)])
async def test_a_mounted_driver_root_serves_for_the_library_and_the_spec(machine, serve, tmp_path, on_host, has_dev):
    install(machine.add_gpus(1))
    (mounted := tmp_path / "driver-root").mkdir()
    (machine.root / "usr/lib64").rename(mounted / "lib64")
    if has_dev:
        shutil.copytree(machine.root / "dev", mounted / "dev")
    plugin = {"containerDriverRoot": str(mounted), "deviceListStrategy": "cdi-cri"}
    async with serve({"flags": {"nvidiaDriverRoot": on_host, "plugin": plugin}}) as served:
        await cdi_names(served, gpu_uuid(0))
    assert str(Path(on_host, f"lib64/libcuda.so.{VERSION}")) in host_paths(machine, "mounts")
    assert str(Path(on_host if has_dev else "/", "dev/nvidiactl")) in host_paths(machine, "deviceNodes")


def test_a_cache_from_the_real_ldconfig_is_read(machine):
    root = install(machine, "/opt/odd", ctk=None).root
    put(root, "once.conf", "/opt/odd\n")
    (root / "etc").mkdir()
    if subprocess.run(["/sbin/ldconfig", "-X", "-r", root, "-f", "/once.conf"], check=False).returncode:
        pytest.skip("ldconfig cannot make a cache for another root here")
    assert HostFiles(root, Flags()).library() == root / f"opt/odd/libnvidia-ml.so.{VERSION}"


@pytest.mark.parametrize("cache", [b"", b"glibc-ld.so.cache1.1\xff", loader_cache(f"/a/{LIBRARY}")[:-9], bytes(99)])
def test_damaged_files_loops_and_a_32_bit_library_are_passed_over(machine, cache):
    root = install(machine, "/usr/lib", ctk=None).root
    put(root, "etc/ld.so.cache", cache)
    put(root, "etc/ld.so.conf", b"/usr/lib32\n/loop\n\xff\0\ninclude\n")
    put(root, f"usr/lib32/{LIBRARY}", b"\x7fELF\x01\x01" + bytes(12) + b"\x03\0")
    link(root, "loop", "/loop")
    assert HostFiles(root, Flags()).library() == root / f"usr/lib/libnvidia-ml.so.{VERSION}"


def test_of_two_drivers_the_kernel_modules_is_taken(machine):
    root = install(machine, "/usr/lib", ctk=None).root
    install_libraries(root, "/usr/lib64", b"", "535.1.2")
    put(root, "sys/module/nvidia/version", f"{VERSION}\n")
    assert HostFiles(root, Flags()).library() == root / f"usr/lib/libnvidia-ml.so.{VERSION}"


def test_a_tool_that_names_the_hosts_own_loader_runs_through_it(machine):
    program, ours = Path("/bin/echo").read_bytes(), interpreter(Path("/bin/echo"))
    theirs = "/nix/" + "l" * (len(ours) - 5)
    put(machine.root, "usr/bin/nvidia-debugdump", program.replace(ours.encode(), theirs.encode())).chmod(0o755)
    put(machine.root, theirs, Path(ours).read_bytes()).chmod(0o755)
    assert require_tool(HostFiles(machine.root, Flags()), "nvidia-debugdump").run("it", "runs") == b"it runs\n"


@pytest.mark.parametrize(
    ("text", "timeout", "problem", "status"),
    [
        ("echo Insufficient Permissions; echo Terminating; exit 4", 20, "status 4: Insufficient Permissions", 4),
        ("exec /bin/sleep 60", 0.05, "`nvidia-smi -L` did not end within 0.05 s", None),
    ],
)
def test_a_tool_that_fails_or_is_absent_is_named(machine, text, timeout, problem, status):
    host = HostFiles(machine.root, Flags())
    assert find_tool(host, "nvidia-smi") is None
    with pytest.raises(ToolError, match="no nvidia-smi under the driver root /"):
        require_tool(host, "nvidia-smi")
    script(machine.root, "usr/bin/nvidia-smi", text)
    with pytest.raises(ToolError, match=problem) as caught:
        require_tool(host, "nvidia-smi").run("-L", timeout=timeout)
    assert caught.value.status == status
