"""A sound device plugin, but for the faults that it is told to have.

Usage: [STUB_RESOURCE=NAME] stub_device_plugin.py ROOT [FAULT...]
"""

import asyncio
import itertools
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
RESOURCE = os.environ.get("STUB_RESOURCE", "example.com/stub")
KUBELET = DIRECTORY / "kubelet.sock"
PREFIX = f"pid{os.getpid()}" if {"unstable-ids", "stores-ids"} & FAULTS else "dev"
if "stores-ids" in FAULTS:  # This is sound.
    with suppress(FileExistsError), open(ROOT / "plugins/prefix", "x") as file:
        file.write(PREFIX)
    PREFIX = (ROOT / "plugins/prefix").read_text()
NODES = {f"{PREFIX}-{number}": f"/dev/{name}" for number, name in enumerate(["null", "zero", "full"])}
if "ids-by-order" in FAULTS:  # The kernel finds the devices in another order each time.
    with open(ROOT / f"plugins/{RESOURCE.replace('/', '-')}.starts", "ab") as file:
        NODES = dict(zip(NODES, [*NODES.values(), *NODES.values()][file.tell() % 3 :], strict=False))
        file.write(b".")
if "many-devices" in FAULTS:
    NODES |= {f"{PREFIX}-{number}": "/dev/null" for number in range(3, 40)}
POLL = 0.01
CDI = Path("/var/run/cdi") if Path("/var/lib/kubelet") == ROOT else ROOT / "cdi"
CLASS = RESOURCE.partition("/")[2] or RESOURCE
SCRATCH = ROOT / f"plugins/{CLASS}.scratch"

taken, hoard, turns, registrations = set(), [], itertools.count(), []


def devices():
    ids = [*NODES, *NODES][: len(NODES) + ("repeated-id" in FAULTS)]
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
    if "one-bad-device" in FAULTS and ids == ["dev-21"]:
        raise RpcError(Status.INTERNAL, "it has no node")
    if "deaf-when-back" in FAULTS and len(registrations) > 1:
        raise RpcError(Status.INTERNAL, "the table of devices is gone")
    if "crashes-later" in FAULTS and ids == ["dev-2"]:
        asyncio.get_running_loop().call_later(0.7, lambda: (print("panic: later", flush=True), os._exit(2)))
    if "empty-answer" in FAULTS or ("nothing-for-several" in FAULTS and len(ids) > 1):
        return pb.AllocateResponse(containers=[{}])
    if "no-container" in FAULTS:
        return pb.AllocateResponse()
    if "keeps-books" in FAULTS and taken & set(ids):
        raise RpcError(Status.FAILED_PRECONDITION, "already taken")
    taken.update(ids)
    if "first-variable-only" in FAULTS:
        return pb.AllocateResponse(containers=[{"envs": {"VISIBLE": ids[0]}}])
    ids = ids[: 1 if "first-id-only" in FAULTS else 2 if "two-ids-only" in FAULTS else None]
    write_spec(ids)
    nodes = [
        {
            "host_path": "/dev/kubeplug-gone" if "missing-node" in FAULTS else host_path(given),
            "container_path": "/dev/stub" if "one-container-path" in FAULTS else f"/dev/{id}",
            "permissions": "rw",
        }
        | pick(NODE_FAULTS)
        for id, given in zip(ids, chosen(ids), strict=True)
    ]
    edits = {"devices": [] if "one-spec" in FAULTS else nodes, "cdi_devices": [{"name": f"example.com/{CLASS}=all"}]}
    if "first-device" in FAULTS:
        edits["envs"] = {"VISIBLE": next(iter(NODES))}
    if "last-variable" in FAULTS:
        edits["envs"] = {"VISIBLE": ids[-1]}
    if "clears-scratch" in FAULTS:
        SCRATCH.touch()
        edits["mounts"] = [{"host_path": str(SCRATCH), "container_path": "/scratch"}]
    return pb.AllocateResponse(containers=[edits | pick(ANSWER_FAULTS)])


NODE_FAULTS = {
    "no-permissions": {"permissions": ""},
    "mknod-only": {"host_path": "/dev/fuse", "permissions": "m"},
    "no-container-path": {"container_path": ""},
    "socket-as-device": {"host_path": str(KUBELET)},
}
ANSWER_FAULTS = {
    "mounts-device": {"mounts": [{"host_path": "/dev/fuse", "container_path": "/dev/mounted"}]},
}
SPEC_FAULTS = {
    "spec-lacks-node": {"deviceNodes": [{"path": "/dev/kubeplug-gone"}]},
    "spec-lacks-mount": {"mounts": [{"hostPath": "/kubeplug-gone", "containerPath": "/x", "options": ["bind"]}]},
    "spec-lacks-hook": {"hooks": [{"hookName": "createContainer", "path": "/kubeplug-gone"}]},
    "numbered-node": {"deviceNodes": [{"path": "/dev/made", "type": "c", "major": 1, "minor": 3}]},  # This is sound.
}


def pick(changes):
    return {key: value for fault in FAULTS for key, value in changes.get(fault, {}).items()}


def chosen(ids):
    """The devices that are given for these IDs."""
    if {"first-device", "one-node"} & FAULTS:
        return list(NODES)[:1] * len(ids)
    if "counts-only" in FAULTS:
        return list(NODES)[: len(ids)]
    if "takes-turns" in FAULTS:
        return [list(NODES)[next(turns) % len(NODES)] for _ in ids]
    return ids


def host_path(id):
    if "own-links" not in FAULTS:  # They are sound.
        return NODES[id]
    link = DIRECTORY / ".kubeplug/links" / os.urandom(4).hex()
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(NODES[id])
    return str(link)


def write_spec(ids=()):
    edits = {"env": ["STUB=1"]} | pick(SPEC_FAULTS)
    if "one-spec" in FAULTS:
        edits = {"env": [f"VISIBLE={','.join(ids)}"]}
    device = {"name": "other" if "unknown-cdi-name" in FAULTS else "all", "containerEdits": edits}
    CDI.mkdir(exist_ok=True)
    new = CDI / f"{CLASS}.{os.getpid()}"
    new.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": f"example.com/{CLASS}", "devices": [device]}))
    new.replace(CDI / f"{CLASS}.json")


async def prefer(request):
    if "preference-fails" in FAULTS:
        raise RpcError(Status.INTERNAL, "a GPU is lost")
    (question,) = request.containers
    required = [] if "forgets-required" in FAULTS else question.must_include_ids
    return pb.IdsByContainer(
        containers=[{"ids": list(dict.fromkeys([*required, *question.available_ids]))[: question.size]}]
    )


async def pre_start(request):
    if "pre-start-remembers" in FAULTS and not taken.issuperset(request.ids):
        raise RpcError(Status.FAILED_PRECONDITION, "it was never allocated")
    if "pre-start-missing" in FAULTS:
        raise RpcError(Status.UNIMPLEMENTED, "not implemented")
    return pb.Empty()


def identity(path):
    with suppress(FileNotFoundError):
        return path.stat().st_ino, path.stat().st_ctime_ns
    return None


was_registered = []


async def register_once():
    """Returns when it is time to register again."""
    stream_ended = asyncio.Event()

    async def list_and_watch(_, send):
        try:
            if "empty-first" in FAULTS:
                await send(pb.DeviceList())
            if "late-list" in FAULTS:
                await asyncio.sleep(0.5)
            if "piecemeal" in FAULTS:
                for device in devices().devices:
                    await send(pb.DeviceList(devices=[device]))
            else:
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
        resource_name="stub" if "no-domain" in FAULTS else RESOURCE,
        options={"pre_start_required": True},
    )
    async with AsyncExitStack() as stack:
        kubelet_file = identity(KUBELET)
        kubelet = await stack.enter_async_context(dial(KUBELET))
        listening = serve(path, routes, keep_file="leaves-socket" in FAULTS)
        registrations.append(path)
        if "registers-first" in FAULTS:
            call = asyncio.ensure_future(kubelet.call(methods.REGISTER, request))
            await asyncio.sleep(3)
            await stack.enter_async_context(listening)
            await call
        else:
            await stack.enter_async_context(listening)
            await kubelet.call(methods.REGISTER, request)
        print("registered", flush=True)
        leak()
        if "returns-briefly" in FAULTS and was_registered:
            await asyncio.sleep(0.3)
            await stack.aclose()
            await asyncio.Event().wait()
        was_registered.append(path)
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
            if time.monotonic() - last_restart < 60:
                await asyncio.Event().wait()
            last_restart = time.monotonic()
        if "slow" in FAULTS:
            await asyncio.sleep(1.5)


async def main():
    if "spec-at-allocate" not in FAULTS:
        write_spec()
    SCRATCH.unlink(missing_ok=True)
    task = asyncio.ensure_future(keep_registered())
    stop = time.time if "ignores-sigterm" in FAULTS else task.cancel
    if "no-handler" not in FAULTS:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
    with suppress(asyncio.CancelledError):
        await task


asyncio.run(main())
