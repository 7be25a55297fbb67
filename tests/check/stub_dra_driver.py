"""A sound DRA driver, but for the faults that it is told to have. It finds the API server in its environment.

Usage: [STUB_DRIVER=NAME] stub_dra_driver.py ROOT [FAULT...]
"""

import asyncio
import http.client
import json
import os
import signal
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from kubeplug.wire import dra_methods, methods
from kubeplug.wire.proto import dra_pb2, drahealth_pb2, registration_pb2
from kubeplug.wire.rpc import RpcError, Status
from kubeplug.wire.server import serve, streaming, unary

ROOT, FAULTS = Path(sys.argv[1]), set(sys.argv[2:])
NAME, NODE = os.environ.get("STUB_DRIVER", "stub.example.com"), os.environ["NODE_NAME"]
SHORT = NAME.partition(".")[0]
ENDPOINT, REGISTRATION = ROOT / "plugins" / f"{SHORT}.sock", ROOT / "plugins_registry" / f"{SHORT}.sock"
CHECKPOINT = ROOT / "plugins" / f"{SHORT}.json"
CDI = Path("/var/run/cdi") if Path("/var/lib/kubelet") == ROOT else ROOT / "cdi"
STEM = f"pid{os.getpid()}" if "unstable-names" in FAULTS else "own" if "takes-all-results" in FAULTS else "dev"
DEVICES = [f"{STEM}-{number}" for number in range(3)]
LEASE = 2

CONFIG = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
SERVER = CONFIG["clusters"][0]["cluster"]
CONNECTION = http.client.HTTPSConnection(
    SERVER["server"].removeprefix("https://"),
    context=ssl.create_default_context(cafile=SERVER["certificate-authority"]),
)
IN_TURN = ThreadPoolExecutor(1)
prepared = json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() and "forgets" not in FAULTS else {}
preparing = []
was_restarted = ENDPOINT.exists()


async def api(path, body=None):
    """None if the server says no."""
    headers = {"Authorization": f"Bearer {CONFIG['users'][0]['user']['token']}", "Content-Type": "application/json"}

    def exchange():
        CONNECTION.request(
            "POST" if body else "GET", f"/apis/resource.k8s.io/v1/{path}", body and json.dumps(body), headers
        )
        return json.load(CONNECTION.getresponse())

    answer = await asyncio.get_running_loop().run_in_executor(IN_TURN, exchange)
    if answer["kind"] != "Status":
        return answer
    if answer["code"] != 404:
        print(answer["message"], flush=True)
    return None


async def publish():
    model = "x" * 67 if "long-attribute" in FAULTS else "stub"
    shared = {"allowMultipleAllocations": True} if "says-shareable" in FAULTS else {}
    spec = {
        "driver": NAME,
        "nodeName": NODE,
        "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 2 if "missing-slice" in FAULTS else 1},
        "devices": [{"name": name, "attributes": {"model": {"string": model}}} | shared for name in DEVICES],
    }
    while True:
        if not await api(f"resourceslices/{NODE}-{SHORT}"):
            await api("resourceslices", {"metadata": {"name": f"{NODE}-{SHORT}"}, "spec": spec})
        if "publishes-once" in FAULTS:
            await asyncio.Event().wait()
        await asyncio.sleep(0.2)


def spec_path(uid):
    return CDI / (f"{SHORT}.json" if "one-spec" in FAULTS else f"{uid}.json")


def write_spec(uid, names):
    def edits(name):
        given = DEVICES[0] if "first-device" in FAULTS else names[0] if "claims-first-device" in FAULTS else name
        nodes = [{"path": "/dev/kubeplug-gone"}] if "spec-lacks-node" in FAULTS else []
        if "first-index" in FAULTS:
            return {"env": [f"CLAIM={uid}", "VISIBLE=0"]}
        return {
            "env": ["STUB=1" if name == "common" else f"STUB_{given.replace('-', '_')}={given}"],
            "deviceNodes": nodes,
        }

    devices = [{"name": f"c{uid}-{name}", "containerEdits": edits(name)} for name in [*names, "common"]]
    CDI.mkdir(exist_ok=True)
    spec = {"cdiVersion": "0.5.0", "kind": "example.com/stub", "devices": devices}
    spec_path(uid).write_text(json.dumps(spec | ({"comment": "hello"} if "invalid-spec" in FAULTS else {})))


async def prepare_one(claim):
    if "prepare-fails" in FAULTS:
        raise ValueError("cannot reset the device")
    if claim.uid in prepared and "prepares-once" in FAULTS:
        raise ValueError("already prepared")
    body = await api(f"namespaces/{claim.namespace}/resourceclaims/{claim.name}")
    if not body or (body["metadata"]["uid"] != claim.uid and "ignores-uid" not in FAULTS):
        raise ValueError("no such claim")
    allocation = body["status"]["allocation"]["devices"]
    results = [result for result in allocation["results"] if result["driver"] == NAME or "takes-all-results" in FAULTS]
    if "one-for-a-request" in FAULTS:
        results = {result["request"]: result for result in results}.values()
    requests = {result["device"]: result["request"] for result in results}
    names = list(requests)
    parameters = [entry["opaque"]["parameters"] for entry in allocation.get("config", ())]
    if "reads-all-configs" in FAULTS and parameters:
        raise ValueError("unknown kind of parameters")
    if "needs-parameters" in FAULTS and {"image": "a", "lanes": 2} not in parameters:  # This is sound.
        raise ValueError("image is required")
    if "one-bad-device" in FAULTS and DEVICES[-1] in names:
        raise ValueError("it has no node")
    if "deaf-when-back" in FAULTS and was_restarted:
        raise ValueError("the lock is held")
    if set(names) - set(DEVICES) and "prepares-anything" not in FAULTS:
        if "fails-the-batch" in FAULTS:
            raise RpcError(Status.INTERNAL, "no such device")
        raise ValueError("no such device")
    if "double-books" not in FAULTS and any({*held} & {*names} for uid, held in prepared.items() if uid != claim.uid):
        raise ValueError("in use")
    if claim.uid not in prepared or "trusts-checkpoint" not in FAULTS:
        write_spec(claim.uid, names)
    prepared[claim.uid] = names
    CHECKPOINT.write_text(json.dumps(prepared))

    def parts(name):
        return () if "no-cdi-ids" in FAULTS else (name, "common")[:: -1 if "common-id-first" in FAULTS else 1]

    return [
        {
            "pool_name": NODE,
            "device_name": name,
            "request_names": [requests[names[0] if "first-request" in FAULTS else name]],
            "cdi_device_ids": [f"example.com/stub=c{claim.uid}-{part}" for part in parts(name)],
        }
        for name in names
    ]


async def prepare(request):
    if "one-at-a-time" in FAULTS:
        if preparing:
            raise RpcError(Status.ABORTED, "another prepare is running")
        preparing.append(request)
        await asyncio.sleep(0.3)
        preparing.clear()
    answers = {}
    for claim in request.claims[: 1 if "prepares-first-claim" in FAULTS else None]:
        try:
            answers[claim.uid] = {"devices": await prepare_one(claim)}
        except ValueError as error:
            answers[claim.uid] = {"error": str(error)}
    return dra_pb2.PrepareResponse(claims=answers)


async def unprepare(request):
    answers = {}
    for claim in request.claims[: 1 if "unprepares-first-claim" in FAULTS else None]:
        answers[claim.uid] = {}
        if "unprepare-reads-claim" in FAULTS and not await api(f"namespaces/default/resourceclaims/{claim.name}"):
            answers[claim.uid] = {"error": "claim not found"}
        if prepared.pop(claim.uid, None) is None and "unprepares-once" in FAULTS:
            answers[claim.uid] = {"error": "not prepared"}
        for path in CDI.glob("*.json") if "deletes-all-specs" in FAULTS else [spec_path(claim.uid)]:
            path.unlink(missing_ok=True)
    CHECKPOINT.write_text(json.dumps(prepared))
    return dra_pb2.UnprepareResponse(claims=answers)


async def watch_health(_, send):
    lease = LEASE if "reports-once" in FAULTS else LEASE * 3
    health = 0 if "health-unset" in FAULTS else 1
    entries = [
        {"device": {"pool_name": NODE, "device_name": name}, "health": health, "health_check_timeout_seconds": lease}
        | {"message": "é" * (513 if "long-message" in FAULTS else 512)}
        for name in DEVICES
    ]
    while True:
        await send(drahealth_pb2.Report(devices=entries))
        await asyncio.sleep(3600 if "reports-once" in FAULTS else 0.2)


async def get_info(_):
    if "slow-get-info" in FAULTS or ("registers-once" in FAULTS and registered.is_set()):
        await asyncio.sleep(5)
    return registration_pb2.PluginInfo(
        type="DRAPlugin",
        name=NAME,
        endpoint=str(ENDPOINT.with_name("other.sock") if "wrong-endpoint" in FAULTS else ENDPOINT),
        supported_versions=["1.0.0"] if "old-versions" in FAULTS else [*dra_methods.PREPARE, *dra_methods.WATCH_HEALTH],
    )


async def notify(_):
    registered.set()
    print("registered", flush=True)
    return registration_pb2.Empty()


def routes():
    plugin = list(dra_methods.PREPARE)[: 1 if "v1-only" in FAULTS else None]
    health = list(dra_methods.WATCH_HEALTH)[: 1 if "health-v1-only" in FAULTS else None]
    return [
        *(unary(dra_methods.PREPARE[version], prepare) for version in plugin),
        *(unary(dra_methods.UNPREPARE[version], unprepare) for version in plugin),
        *(streaming(dra_methods.WATCH_HEALTH[version], watch_health) for version in health),
    ]


async def run():
    deaf = "keeps-stale-endpoint" in FAULTS and ENDPOINT.exists()
    for path in () if "keeps-stale-sockets" in FAULTS else (ENDPOINT, REGISTRATION):
        path.unlink(missing_ok=True)
    for uid in prepared if "clears-specs" in FAULTS else ():
        spec_path(uid).unlink(missing_ok=True)
    registration = [unary(methods.GET_INFO, get_info), unary(methods.NOTIFY_REGISTRATION_STATUS, notify)]
    async with AsyncExitStack() as stack:
        if not deaf:
            await stack.enter_async_context(serve(ENDPOINT, routes()))
        await stack.enter_async_context(serve(REGISTRATION, registration, keep_file="leaves-socket" in FAULTS))
        await publish()


async def main():
    task = asyncio.ensure_future(run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


registered = asyncio.Event()
asyncio.run(main())
