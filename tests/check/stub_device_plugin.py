"""A sound device plugin, but for the faults that it is told to have.

Usage: stub_device_plugin.py ROOT [FAULT...]
"""

import asyncio
import json
import math
import os
import signal
import sys
import threading
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status
from kubeplug.wire.server import serve, streaming, unary

ROOT, FAULTS = Path(sys.argv[1]), set(sys.argv[2:])
DIRECTORY = ROOT / "device-plugins"
KUBELET = DIRECTORY / "kubelet.sock"
PREFIX = f"pid{os.getpid()}" if {"unstable-ids", "stores-ids"} & FAULTS else "dev"
if "stores-ids" in FAULTS:  # This is sound.
    with suppress(FileExistsError), open(ROOT / "plugins/prefix", "x") as file:
        file.write(PREFIX)
    PREFIX = (ROOT / "plugins/prefix").read_text()
NODES = {f"{PREFIX}-{number}": f"/dev/{name}" for number, name in enumerate(["null", "zero", "full"])}
POLL = 0.01

taken, hoard = set(), []


def devices():
    ids = [*NODES, *NODES][: 4 if "repeated-id" in FAULTS else 3]
    if "huge-list" in FAULTS:
        ids = [f"{number:01000}" for number in range(4200)]
    return pb.DeviceList(
        devices=[{"id": id, "health": "healthy" if "lower-case" in FAULTS else "Healthy"} for id in ids]
    )


async def options(_):
    return pb.Options(pre_start_required="pre-start-ignored" not in FAULTS, get_preferred_allocation_available=True)


async def allocate(request):
    ids = list(request.containers[0].ids)
    if "allocate-hangs" in FAULTS:
        await asyncio.Event().wait()
    if set(ids) - NODES.keys():
        if "crashes-on-unknown" in FAULTS:
            print("panic: nil pointer", flush=True)
            os._exit(2)
        if "grants-unknown" in FAULTS:
            return pb.AllocateResponse(containers=[{}])
        raise RpcError(Status.INVALID_ARGUMENT, "no such device")
    if "no-container" in FAULTS:
        return pb.AllocateResponse()
    if "keeps-books" in FAULTS and taken & set(ids):
        raise RpcError(Status.FAILED_PRECONDITION, "already taken")
    taken.update(ids)
    if "first-variable-only" in FAULTS:
        return pb.AllocateResponse(containers=[{"envs": {"VISIBLE": ids[0]}}])
    ids = ids[: 1 if "first-id-only" in FAULTS else 2 if "two-ids-only" in FAULTS else None]
    write_spec()
    nodes = [
        {
            "host_path": "/dev/kubeplug-gone" if "missing-node" in FAULTS else host_path(id),
            "container_path": "/dev/stub" if "one-container-path" in FAULTS else f"/dev/{id}",
            "permissions": "rw",
        }
        for id in ids
    ]
    return pb.AllocateResponse(containers=[{"devices": nodes, "cdi_devices": [{"name": "example.com/stub=all"}]}])


def host_path(id):
    if "own-links" not in FAULTS:  # They are sound.
        return NODES[id]
    link = DIRECTORY / ".kubeplug/links" / os.urandom(4).hex()
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(NODES[id])
    return str(link)


def write_spec():
    device = {"name": "other" if "unknown-cdi-name" in FAULTS else "all", "containerEdits": {"env": ["STUB=1"]}}
    directory = Path("/var/run/cdi") if Path("/var/lib/kubelet") == ROOT else ROOT / "cdi"
    (directory / "stub.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "example.com/stub", "devices": [device]})
    )


async def prefer(request):
    if "preference-fails" in FAULTS:
        raise RpcError(Status.INTERNAL, "a GPU is lost")
    (question,) = request.containers
    required = [] if "forgets-required" in FAULTS else question.must_include_ids
    return pb.IdsByContainer(
        containers=[{"ids": list(dict.fromkeys([*required, *question.available_ids]))[: question.size]}]
    )


async def pre_start(_):
    if "pre-start-missing" in FAULTS:
        raise RpcError(Status.UNIMPLEMENTED, "not implemented")
    return pb.Empty()


def identity(path):
    with suppress(FileNotFoundError):
        return path.stat().st_ino, path.stat().st_ctime_ns
    return None


async def register_once():
    """Returns when it is time to register again."""
    stream_ended = asyncio.Event()

    async def list_and_watch(_, send):
        try:
            if "empty-first" in FAULTS:
                await send(pb.DeviceList())
            if "late-list" in FAULTS:
                await asyncio.sleep(0.5)
            await send(devices())
            if "ends-stream" not in FAULTS:
                await asyncio.Event().wait()
        finally:
            if not {"ignores-stream", "ends-stream", "huge-list"} & FAULTS:
                stream_ended.set()

    routes = [
        unary(methods.GET_OPTIONS, options),
        streaming(methods.LIST_AND_WATCH, list_and_watch),
        unary(methods.ALLOCATE, allocate),
        unary(methods.GET_PREFERRED_ALLOCATION, prefer),
        unary(methods.PRE_START_CONTAINER, pre_start),
    ]
    path = DIRECTORY / ("stub.sock" if "fixed-socket" in FAULTS else f"stub-{os.urandom(4).hex()}.sock")
    request = pb.RegisterRequest(
        version="v1alpha" if "old-version" in FAULTS else "v1beta1",
        endpoint=path.name,
        resource_name="stub" if "no-domain" in FAULTS else "example.com/stub",
        options={"pre_start_required": True},
    )
    async with AsyncExitStack() as stack:
        kubelet_file = identity(KUBELET)
        kubelet = await stack.enter_async_context(dial(KUBELET))
        listening = serve(path, routes, keep_file="leaves-socket" in FAULTS)
        if "registers-first" in FAULTS:
            call = asyncio.ensure_future(kubelet.call(methods.REGISTER, request))
            await asyncio.sleep(1)
            await stack.enter_async_context(listening)
            await call
        else:
            await stack.enter_async_context(listening)
            await kubelet.call(methods.REGISTER, request)
        print("registered", flush=True)
        leak()
        while identity(KUBELET) == kubelet_file and not stream_ended.is_set():
            if "ignores-socket" not in FAULTS and not path.exists():
                return
            await asyncio.sleep(POLL)
        if "never-returns" in FAULTS:
            await asyncio.Event().wait()


def leak():
    if "leaks-descriptors" in FAULTS:
        hoard.append(os.open(os.devnull, os.O_RDONLY))
    if "leaks-threads" in FAULTS:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if "leaks-memory" in FAULTS:
        hoard.append(b"x" * 2**20)


async def keep_registered():
    if "needs-kubelet" in FAULTS and not KUBELET.exists():
        await asyncio.Event().wait()
    last_restart = -math.inf
    while True:
        try:
            await register_once()
        except RpcError as error:
            print(error, flush=True)
            await asyncio.sleep(POLL if error.status is Status.UNAVAILABLE else 0.2)
            continue
        if "exits-at-restart" in FAULTS:
            sys.exit(1)
        if "gives-up" in FAULTS:  # It takes a restart that soon follows another for an echo.
            kubelet_file = identity(KUBELET)
            await asyncio.sleep(0.1)
            if time.monotonic() - last_restart < 5 or kubelet_file != identity(KUBELET):
                await asyncio.Event().wait()
            last_restart = time.monotonic()
        if "slow" in FAULTS:
            await asyncio.sleep(1.5)


async def main():
    task = asyncio.ensure_future(keep_registered())
    stop = time.time if "ignores-sigterm" in FAULTS else task.cancel
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
    with suppress(asyncio.CancelledError):
        await task


asyncio.run(main())
