"""What `kubeplug check` holds against a plugin is what happens to real pods, with the same faulty stubs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.check.running import DEVICE_STUB, DRA_STUB
from tests.cluster import claims
from tests.cluster.harness import NODE

ROOT = "/var/lib/kubelet"


def start_stub(cluster, name, *faults):
    return cluster.start(*DEVICE_STUB[:2], ROOT, *faults, env={"STUB_RESOURCE": f"verdicts.test/{name}"})


@contextmanager
def device_plugins(cluster, faults):
    with ExitStack() as stack:
        stubs = {fault: stack.enter_context(start_stub(cluster, fault, fault)) for fault in faults}
        for fault in faults:
            cluster.wait_for_resource(f"verdicts.test/{fault}", 3)
        yield stubs
        for stub in stubs.values():
            if stub.running:
                stub.terminate()


def running(script, **container):
    return {"command": ["sh", "-c", f"({script}) >/dev/termination-log 2>&1; true"], **container}


def ending(cluster, pod):
    """What the pod's script wrote, or why it did not run."""

    def message():
        state = cluster.container_status(pod).get("state", {})
        stuck = state.get("waiting", {}).get("reason", "").endswith("Error")
        return state["waiting"] if stuck else state.get("terminated")

    return cluster.wait(message, lambda: cluster.kubectl("describe", "pod", pod)).get("message", "")


def answers_that_fail_the_check_fail_real_pods(cluster):
    expected = {
        "numbered-node": "opened",  # This one passes the check.
        "no-permissions": "field cannot be empty",
        "mknod-only": "Operation not permitted",
        "no-container-path": "no such file",
        "socket-as-device": "not a device node",
        "spec-lacks-node": "/dev/kubeplug-gone",
        "spec-lacks-mount": "/kubeplug-gone",
        "spec-lacks-hook": "/kubeplug-gone",
    }
    with device_plugins(cluster, expected):
        for fault in expected:
            script = running("true < $(echo /dev/dev-*) && echo opened")
            cluster.create_pod(fault, {f"verdicts.test/{fault}": 1}, script, restartPolicy="Never")
        endings = {fault: ending(cluster, fault) for fault in expected}
    assert {fault: text for fault, text in endings.items() if expected[fault] not in text} == {}


def two_pods_share_the_first_device_and_a_container_cannot_start_again(cluster):
    with device_plugins(cluster, ["first-device", "pre-start-remembers"]) as stubs:
        for pod in "one", "two":
            cluster.create_pod(pod, {"verdicts.test/first-device": 1})
        waiter = {"command": ["sh", "-c", "until [ -e /tmp/end ]; do sleep 0.1; done"]}
        cluster.run_pod("again", {"verdicts.test/pre-start-remembers": 1}, waiter)
        stubs["pre-start-remembers"].terminate()
        with start_stub(cluster, "pre-start-remembers", "pre-start-remembers") as stub:
            cluster.wait(lambda: "registered" in stub.log)
            cluster.in_pod("again", "mkdir -p /tmp; touch /tmp/end")
            cluster.wait(lambda: "never allocated" in str(cluster.container_status("again")))
            stub.terminate()
        for pod in "one", "two":
            cluster.wait_for_running(pod)
            assert cluster.in_pod(pod, "stat -c %t:%T /dev/dev-*").stdout == "1:3\n"


def a_first_process_without_a_handler_uses_its_whole_grace_period(cluster):
    plugin = "trap 'exit 0' TERM; touch /dev/shm/ready; while true; do sleep 0.1; done"
    scripts = {"wrapped": 'sh -c "$0"; true', "replaced": 'exec sh -c "$0"'}
    for pod, script in scripts.items():
        cluster.create_pod(pod, container={"command": ["sh", "-c", script, plugin]}, terminationGracePeriodSeconds=3)
    codes = {}
    for pod in scripts:
        path = f"/api/v1/namespaces/default/pods/{pod}"
        cluster.wait(lambda: cluster.in_pod(pod, "test -e /dev/shm/ready").returncode == 0)  # noqa: B023
        cluster.api("PATCH", path, {"metadata": {"finalizers": ["verdicts.test/keep"]}})
        try:
            cluster.api("DELETE", path)
            codes[pod] = cluster.wait(lambda: cluster.container_status(pod)["state"].get("terminated"))["exitCode"]  # noqa: B023
        finally:
            cluster.api("PATCH", path, {"metadata": {"finalizers": None}})
    assert codes == {"wrapped": 137, "replaced": 0}


def start_driver(cluster, fault):
    return cluster.start(*DRA_STUB[:2], ROOT, fault, env={"STUB_DRIVER": f"{fault}.verdicts.test", "NODE_NAME": NODE})


@contextmanager
def dra_drivers(cluster, faults):
    with ExitStack() as stack:
        stubs = {fault: stack.enter_context(start_driver(cluster, fault)) for fault in faults}
        for fault, stub in stubs.items():
            stack.callback(lambda fault=fault: claims.clean_up(cluster, stubs[fault]))
            spec = {"selectors": [{"cel": {"expression": f"device.driver == '{fault}.verdicts.test'"}}]}
            cluster.api("POST", claims.dra_path(cluster, "deviceclasses"), {"metadata": {"name": fault}, "spec": spec})
            cluster.wait(lambda stub=stub: "registered" in stub.log, lambda stub=stub: stub.log)
        yield stubs


def claim(cluster, name, fault, requests=("card",)):
    claims.create_claim(cluster, name, *({"name": each, "exactly": {"deviceClassName": fault}} for each in requests))


def create_pod(cluster, name, container, **use):
    """It uses the claim of its own name."""
    container = container | {"resources": {"claims": [{"name": name, **use}]}}
    entries = [{"name": name, "resourceClaimName": name}]
    cluster.create_pod(name, container=container, resourceClaims=entries, restartPolicy="Never")


def prepared_claims_that_fail_the_check_fail_real_pods(cluster):
    claim(cluster, "narrow", "first-request", ["first", "second"])
    create_pod(cluster, "narrow", running("env | grep STUB_ || echo none"), request="second")
    for name in "left", "right":
        claim(cluster, name, "first-device")
        create_pod(cluster, name, {})
    for name in "left", "right":
        cluster.wait_for_running(name)
        assert claims.environment(cluster, name)["STUB_dev_0"] == "dev-0"
    assert claims.allocated(cluster, "left") != claims.allocated(cluster, "right")
    assert ending(cluster, "narrow") == "none\n"


def more_than_one_of_a_thing_fails_real_pods(cluster):
    def warned(pod, text):
        cluster.wait(lambda: text in cluster.kubectl("describe", "pod", pod))

    claims.create_claim(cluster, "pair", {"name": "a", "exactly": {"deviceClassName": "one-for-a-request", "count": 2}})
    create_pod(cluster, "pair", running("env | grep -c STUB_dev"))
    classes = "takes-all-results", "one-for-a-request"
    claims.create_claim(cluster, "mixed", *({"name": each, "exactly": {"deviceClassName": each}} for each in classes))
    create_pod(cluster, "mixed", {})
    for name in "this", "that":
        claim(cluster, name, "prepares-first-claim")
    claims.create_pod(cluster, "two-claims", "this", "that")
    assert ending(cluster, "pair") == "1\n"
    warned("mixed", "no such device")
    warned("two-claims", "skipped 1 ResourceClaims")


def test_each_verdict_holds_for_real_pods(cluster):
    """The cases mostly wait, so they run at once."""
    cases = (
        two_pods_share_the_first_device_and_a_container_cannot_start_again,
        answers_that_fail_the_check_fail_real_pods,
        a_first_process_without_a_handler_uses_its_whole_grace_period,
        prepared_claims_that_fail_the_check_fail_real_pods,
        more_than_one_of_a_thing_fails_real_pods,
    )
    faults = "first-request", "first-device", "one-for-a-request", "takes-all-results", "prepares-first-claim"
    with dra_drivers(cluster, faults), ThreadPoolExecutor(len(cases)) as pool:
        futures = [pool.submit(case, cluster) for case in cases]
    if errors := [error for future in futures if (error := future.exception())]:
        raise BaseExceptionGroup("not as the check says", errors)
