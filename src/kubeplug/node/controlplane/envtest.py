"""A private etcd and kube-apiserver, for DRA drivers in other processes."""

import asyncio
import json
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kubeplug.cluster.api import NAMESPACES, RESOURCE_SLICES
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.text import excerpt
from kubeplug.node.releases import api_server_gates
from kubeplug.system.files import write_atomically
from kubeplug.system.tasks import first_of, move_on_after, to_the_end

HOW_TO_GET = (
    "pass --kubeconfig, or put etcd and kube-apiserver on PATH or in the directory KUBEBUILDER_ASSETS; "
    "'setup-envtest use -p path' downloads both and prints that directory"
)
CONTEXT = "kubeplug-private"
_START_TIMEOUT = 90.0
_POLL = 0.1
_PORT_ATTEMPTS = 3

# Has the kernel kill the program when its parent dies, even of SIGKILL. A preexec_fn would be unsafe with threads.
_DIE_WITH_PARENT = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@dataclass(frozen=True)
class Programs:
    etcd: Path
    api_server: Path


def find_programs() -> Programs:
    """Looks in KUBEBUILDER_ASSETS, then on PATH. Raises a `ConfigError` that says how to get them."""
    places = os.pathsep.join(filter(None, [os.environ.get("KUBEBUILDER_ASSETS"), os.environ.get("PATH")]))
    found = {name: shutil.which(name, path=places) for name in ("etcd", "kube-apiserver")}
    if missing := [name for name, path in found.items() if not path]:
        raise ConfigError(f"DRA needs an API server, and there is no {' and no '.join(missing)}; {HOW_TO_GET}")
    return Programs(*(Path(str(path)).absolute() for path in found.values()))


@asynccontextmanager
async def private_api_server(programs: Programs | None = None, kubeconfig: Path | None = None) -> AsyncIterator[Path]:
    """Gives an administrator's kubeconfig once the server answers, at `kubeconfig` if that is given.

    The server listens on loopback and wants a random token; etcd has only unix sockets, in a private directory.
    Leaving ends both, and removes their data and the kubeconfig.
    """
    programs = programs or find_programs()
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kubeplug-api-")))
        token = secrets.token_hex(16)
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        etcd = await stack.enter_async_context(_run(programs.etcd, _ETCD_FLAGS, directory))
        gates = api_server_gates(await _version(programs.api_server, directory))
        own = directory / "kubeconfig"
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            port = _free_port()
            own.write_text(_kubeconfig(directory, port, token))
            server = await stack.enter_async_context(_run(programs.api_server, _server_flags(port, gates), directory))
            try:
                await first_of(_ready(own), etcd.fail_at_exit(), server.fail_at_exit())
                break
            except KubeplugError as error:  # Another process can take the port before the server binds it.
                if not attempts_left or "address already in use" not in str(error):
                    raise
        if kubeconfig:
            write_atomically(kubeconfig, own.read_bytes(), durable=False)
            stack.callback(kubeconfig.unlink, missing_ok=True)
        yield kubeconfig or own


@dataclass(frozen=True)
class _Running:
    program: Path
    process: asyncio.subprocess.Process
    log: Path

    async def fail_at_exit(self) -> None:
        status = await self.process.wait()
        last_lines = " ".join(self.log.read_text(errors="replace").strip().splitlines()[-2:])
        raise KubeplugError(f"{self.program} ended with status {status}: {excerpt(last_lines)}")


@asynccontextmanager
async def _run(program: Path, flags: Sequence[str], directory: Path) -> AsyncIterator[_Running]:
    log = directory / f"{program.name}.log"
    command = [sys.executable, "-ISc", _DIE_WITH_PARENT, str(os.getpid()), str(program), *flags]
    with log.open("wb") as output:
        # No ETCD_* or proxy variable may steer it, and Ctrl-C is ours to handle.
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=directory,
            env={name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield _Running(program, process, log)
    finally:
        with suppress(ProcessLookupError):
            process.kill()  # Its data is about to be deleted, so there is nothing to end gracefully.
        await to_the_end(process.wait())


async def _version(api_server: Path, directory: Path) -> str:
    async with _run(api_server, ["--version"], directory) as running, move_on_after(_START_TIMEOUT):
        await running.process.wait()
    if found := re.search(r"Kubernetes (v\d+\.\d+)", printed := running.log.read_text(errors="replace").strip()):
        return found[1]
    last_line = excerpt(printed.rpartition("\n")[2])
    raise ConfigError(f"{api_server} does not tell its version ({last_line or 'it prints nothing'}); {HOW_TO_GET}")


async def _ready(kubeconfig: Path) -> None:
    from kubeplug.cluster.http import connect

    loop = asyncio.get_running_loop()
    deadline = loop.time() + _START_TIMEOUT
    while True:
        try:
            async with connect(kubeconfig) as cluster:  # Anew each time: the server has yet to write its certificate.
                await cluster.get(NAMESPACES, "default")
                await cluster.list(RESOURCE_SLICES)
                return
        except KubeplugError as error:
            if loop.time() > deadline:
                raise KubeplugError(
                    f"the private API server is not ready after {_START_TIMEOUT:g} s: {error}"
                ) from error
        await asyncio.sleep(_POLL)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


# To etcd these are socket files in the working directory. It insists on the form HOST:PORT.
_CLIENT_URL, _PEER_URL = "unix://client:0", "unix://peer:0"
_ETCD_FLAGS = (
    "--data-dir=data",
    "--unsafe-no-fsync",
    f"--listen-client-urls={_CLIENT_URL}",
    f"--advertise-client-urls={_CLIENT_URL}",
    f"--listen-peer-urls={_PEER_URL}",
    f"--initial-advertise-peer-urls={_PEER_URL}",
    f"--initial-cluster=default={_PEER_URL}",
)


def _server_flags(port: int, gates: Sequence[str]) -> list[str]:
    return [
        f"--etcd-servers={_CLIENT_URL}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--cert-dir=pki",
        "--token-auth-file=tokens.csv",
        "--anonymous-auth=false",
        "--authorization-mode=RBAC",
        # It writes this key before it reads these two flags, which spares us a tool for making keys.
        "--service-account-key-file=pki/apiserver.key",
        "--service-account-signing-key-file=pki/apiserver.key",
        "--service-account-issuer=https://kubeplug.test",
        "--service-cluster-ip-range=203.0.113.0/24",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",
        "--enable-priority-and-fairness=false",
        "--runtime-config=api/all=true",
        "--feature-gates=" + ",".join(f"{gate}=true" for gate in gates),
    ]


def _kubeconfig(directory: Path, port: int, token: str) -> str:
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(directory / "pki/apiserver.crt")}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": CONTEXT,
            "clusters": [{"name": "kubeplug", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": "kubeplug", "user": "admin"}}],
        }
    )
