"""DRA with the real scheduler, kubelet and container runtime."""

import json
import time
from pathlib import Path

import pytest

from tests.cluster import claims
from tests.cluster.claims import create_claim, environment, request, run_pod
from tests.cluster.harness import IMAGE, MINOR, NODE

GPU, CARD = "example.com/gpu", "example.com/card"


def simulated(**options):
    return "--driver", json.dumps({"use": "simulated", "options": options}, default=str)


def cards(directory, **options):
    if not (directory / "link").is_symlink():
        (directory / "link").symlink_to("/dev/zero")
    use = f"{Path(__file__).with_name('dra_driver.py')}:Cards"
    return "--driver", json.dumps({"use": use, "options": {"directory": str(directory), **options}})


def trace(directory):
    return (directory / "trace").read_text().splitlines() if (directory / "trace").exists() else []


def index_is(driver, index):
    return f'device.attributes["{driver}.example.com"].index == {index}'


def opaque(parameters, **more):
    return {"opaque": {"driver": "gpu.example.com", "parameters": parameters}, **more}


def health(cluster, pod):
    return list(cluster.device_health(pod).values())


def seconds_until(cluster, condition):
    started = time.monotonic()
    cluster.wait(condition)
    return time.monotonic() - started


def has_card(cluster, pod, index):
    return cluster.in_pod(pod, f"head -c 4 /dev/card{index} | wc -c").stdout.strip() == "4"


def events(cluster):
    return "\n".join(event["message"] for event in cluster.api("GET", "/api/v1/namespaces/default/events")["items"])


def test_a_selector_picks_the_device_and_the_container_gets_all_its_edits(cluster, tmp_path):
    with claims.serving(cluster, *cards(tmp_path)):
        create_claim(cluster, "card", request(CARD, cel=index_is("card", 2)))
        run_pod(cluster, "app", "card")

        seen = environment(cluster, "app")
        assert (seen["CARDS"], seen["LABEL"]) == ("c2", 'ü \U0001f600 "\\\u2028\x7f\n: #')
        assert has_card(cluster, "app", 2)
        assert "card.example.com" in cluster.lab("exec", "ls", "-A", "/var/run/cdi").stdout
        script = (
            "ls /dev/card*; stat -c '%t:%T %g %a' /dev/card2; grep Groups /proc/1/status; ls /cards; touch /cards/x"
        )
        result = cluster.in_pod("app", script)
        assert result.stdout.splitlines()[:2] == ["/dev/card2", "1:5 44 660"]
        assert {"44", "trace"} <= set(result.stdout.split()[4:])
        assert "Read-only" in result.stderr
        owner = claims.slices(cluster)[0]["metadata"]["ownerReferences"][0]
        assert owner["uid"] == cluster.api("GET", f"/api/v1/nodes/{NODE}")["metadata"]["uid"]

        cluster.delete_pods()
        assert trace(tmp_path) == ["prepare c2", "release c2"]
        assert cluster.lab("exec", "ls", "-A", "/var/run/cdi").stdout == ""


def test_health_reaches_the_pod_and_steers_new_pods(cluster, tmp_path):
    overrides = tmp_path / "overrides"
    with claims.serving(cluster, *simulated(count=3, overrides=overrides)):
        create_claim(cluster, "two", request(GPU, count=2))
        run_pod(cluster, "app", "two")
        cluster.wait(lambda: health(cluster, "app") == ["Healthy", "Healthy"])

        def step(word):
            overrides.write_text(f'health.example.com/gpu-0="{word}"\nhealth.example.com/gpu-2="{word}"\n')
            return seconds_until(cluster, lambda: health(cluster, "app") == [word, "Healthy"])

        steps = [step("Unhealthy")]
        cluster.wait(lambda: "taints" in claims.published(cluster)["gpu-2"])
        create_claim(cluster, "third", request(GPU))
        claims.create_pod(cluster, "late", "third")
        claims.wait_for_unschedulable(cluster, "late")
        steps += [step("Unknown"), step("Healthy")]
        cluster.wait_for_running("late")

        assert claims.allocated(cluster, "third") == ["gpu-2"]
        print("seconds until the pod's status changed:", steps)
        assert min(steps) < 2  # A step that waited for the kubelet's resync would take a minute.
        assert max(steps) < 10


def shown(cluster, pod):
    """The health and the message of each device in the pod's status."""
    entries = cluster.container_status(pod).get("allocatedResourcesStatus", [])
    return [(item["health"], item.get("message")) for entry in entries for item in entry["resources"]]


def test_the_reason_for_a_devices_health_reaches_the_pod_from_1_36(cluster, tmp_path):
    overrides = tmp_path / "overrides"

    def wait_for(word, message):
        expected = [(word, message if MINOR >= 36 else None)]
        cluster.wait(lambda: shown(cluster, "app") == expected, lambda: str(shown(cluster, "app")))

    with claims.serving(cluster, *simulated(count=1, overrides=overrides)):
        create_claim(cluster, "gpu", request(GPU))
        run_pod(cluster, "app", "gpu")
        wait_for("Healthy", None)
        overrides.write_text("health.example.com/gpu-0=Unhealthy")
        wait_for("Unhealthy", "set to Unhealthy by health.example.com/gpu-0")
        overrides.unlink()
        wait_for("Healthy", None)


def test_a_long_health_message_is_cut_between_characters(cluster, tmp_path):
    """The kubelet would cut inside one, and the API server would then refuse the pod's whole status as too long."""
    with claims.serving(cluster, *cards(tmp_path, message="é" * 600)):
        create_claim(cluster, "card", request(CARD))
        run_pod(cluster, "app", "card")
        cluster.wait(lambda: health(cluster, "app") == ["Healthy"])
        assert shown(cluster, "app") == [("Healthy", "é" * 510 + "..." if MINOR >= 36 else None)]


def test_a_shared_claim_is_prepared_once_and_released_after_its_last_pod(cluster, tmp_path):
    with claims.serving(cluster, *cards(tmp_path)):
        create_claim(cluster, "shared", request(CARD))
        for pod in "first", "second":
            claims.create_pod(cluster, pod, "shared")
        for pod in "first", "second":
            cluster.wait_for_running(pod)
            assert has_card(cluster, pod, 0)
            assert health(cluster, pod) == ["Healthy"]
        cluster.delete_pods("first")
        assert trace(tmp_path) == ["prepare c0"]
        cluster.delete_pods("second")
        assert trace(tmp_path) == ["prepare c0", "release c0"]


def test_each_container_sees_the_devices_of_all_its_requests_and_no_others(cluster, tmp_path):
    uses = {
        "app": [{"name": "three"}],
        "one": [{"name": "three", "request": "a"}],
        "mixed": [{"name": "three", "request": "b"}, {"name": "three", "request": "c"}, {"name": "other"}],
    }
    with claims.serving(cluster, *cards(tmp_path)):
        create_claim(cluster, "three", *(request(CARD, name, cel=index_is("card", i)) for i, name in enumerate("abc")))
        create_claim(cluster, "other", request(CARD, cel=index_is("card", 3)))
        cluster.create_pod(
            "pod",
            containers=[{"name": name, "image": IMAGE, "resources": {"claims": used}} for name, used in uses.items()],
            resourceClaims=[{"name": name, "resourceClaimName": name} for name in ("three", "other")],
        )
        cluster.kubectl("wait", "pod/pod", "--for=condition=Ready", "--timeout=90s")

        seen = {name: sorted(environment(cluster, "pod", name)["CARDS"].split(",")) for name in uses}
        assert seen == {"app": ["c0", "c1", "c2"], "one": ["c0"], "mixed": ["c1", "c2", "c3"]}
        assert set(health(cluster, "pod")) == {"Healthy"}

        run_pod(cluster, "later", "other")
        assert environment(cluster, "later")["CARDS"] == "c3"


def test_parameters_subrequests_and_admin_access(cluster):
    with claims.serving(cluster, *simulated(count=2)):
        in_class = opaque({"sharing": {"timeSlicingConfig": {"interval": "Short"}}})
        cluster.api(
            "PATCH", claims.dra_path(cluster, "deviceclasses/gpu.example.com"), {"spec": {"config": [in_class]}}
        )
        cluster.api(
            "PATCH",
            "/api/v1/namespaces/default",
            {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}},
        )
        choices = [
            {"name": name, **request(GPU, cel=index_is("gpu", i))["exactly"]} for name, i in (("no", 9), ("yes", 1))
        ]
        parameters = {
            "apiVersion": "gpu.resource.example.com/v1alpha1",
            "kind": "GpuConfig",
            "sharing": {"strategy": "SpacePartitioning", "spacePartitioningConfig": {"partitionCount": 10}},
        }
        create_claim(
            cluster,
            "both",
            request(GPU, "plain", cel=index_is("gpu", 0)),
            {"name": "either", "firstAvailable": choices},
            config=[opaque(parameters, requests=["either"])],
        )
        run_pod(cluster, "app", "both")
        create_claim(cluster, "monitor", request(GPU, adminAccess=True, allocationMode="All"))
        run_pod(cluster, "monitor", "monitor")

        def gpu_variables(pod):
            return {
                k.removeprefix("GPU_DEVICE_"): v
                for k, v in environment(cluster, pod).items()
                if k[:3] in ("GPU", "DRA")
            }

        assert gpu_variables("app") == {
            "0": "gpu-0",
            "0_SHARING_STRATEGY": "TimeSlicing",
            "0_TIMESLICE_INTERVAL": "Short",
            "1": "gpu-1",
            "1_SHARING_STRATEGY": "SpacePartitioning",
            "1_PARTITION_COUNT": "10",
        }
        assert gpu_variables("monitor") == {"0": "gpu-0", "1": "gpu-1", "DRA_ADMIN_ACCESS": "true"}


def test_bad_parameters_show_in_the_pods_events(cluster):
    with claims.serving(cluster, *simulated(count=1)):
        create_claim(cluster, "typo", request(GPU), config=[opaque({"sharing": {"stratgy": "TimeSlicing"}})])
        claims.create_pod(cluster, "app", "typo")
        cluster.wait(lambda: "parameters.sharing.stratgy: unknown key; did you mean 'strategy'?" in events(cluster))


def test_a_partition_keeps_the_whole_gpu_from_other_pods(cluster):
    def kind(name):
        return request(GPU, cel=f'device.attributes["gpu.example.com"].type == "{name}"')

    with claims.serving(cluster, *simulated(count=1, partitions=2)):
        create_claim(cluster, "half", kind("partition"))
        create_claim(cluster, "whole", kind("full"))
        run_pod(cluster, "half", "half")
        assert environment(cluster, "half")["GPU_DEVICE_0_PARTITION_0"] == "gpu-0-partition-0"
        claims.create_pod(cluster, "whole", "whole")
        claims.wait_for_unschedulable(cluster, "whole")


def test_claims_share_a_device_until_its_capacity_is_used(cluster):
    with claims.serving(cluster, *simulated(count=1, shareable=True)):
        for name, memory in ("a", "40Gi"), ("b", "30000Mi"), ("c", "11Gi"):
            create_claim(cluster, name, request(GPU, capacity={"requests": {"memory": memory}}))
        run_pod(cluster, "a", "a")
        run_pod(cluster, "b", "b")
        claims.create_pod(cluster, "c", "c")
        claims.wait_for_unschedulable(cluster, "c")
        assert [environment(cluster, pod)["GPU_DEVICE_0_MEMORY"] for pod in "ab"] == ["40Gi", "30Gi"]


@pytest.mark.parametrize("options", [{"count": 500, "replicas": 2}, {"count": 20, "partitions": 7, "shareable": True}])
def test_large_pools_are_accepted_and_a_restart_writes_nothing(cluster, options):
    def versions():
        return {found["metadata"]["resourceVersion"] for found in claims.slices(cluster)}

    with claims.serving(cluster, *simulated(**options)) as first:
        assert len(claims.published(cluster)) == (1000 if "replicas" in options else 160)
        before = versions()
        first.terminate()
        with claims.start_driver(cluster, *simulated(**options), "--log-level", "debug") as second:
            second.wait_for_log("the slices are up to date")
            second.terminate()
            assert versions() == before
            assert "WARNING" not in first.log + second.log


def test_a_device_that_this_release_refuses_is_left_out_alone(cluster, tmp_path):
    is_refused = MINOR < 35  # That release brought the effect None.
    with claims.serving(cluster, *cards(tmp_path, taint_effect="None")) as plugin:
        assert list(claims.published(cluster)) == (["c0", "c2", "c3"] if is_refused else ["c0", "c1", "c2", "c3"])
        assert ("device 'c1' is left out: the API server refuses taints[0].effect" in plugin.log) == is_refused


def test_a_pod_survives_a_kubelet_restart_and_a_reboot(cluster, tmp_path):
    with claims.serving(cluster, *cards(tmp_path)) as plugin:
        create_claim(cluster, "card", request(CARD))
        container = run_pod(cluster, "app", "card")["containerID"]
        (old,) = claims.slices(cluster)

        cluster.restart_kubelet()
        cluster.wait(lambda: old not in claims.slices(cluster))
        gap = seconds_until(cluster, lambda: claims.slices(cluster))
        print("seconds without slices:", gap)
        assert gap < 2
        plugin.wait_for_log("card.example.com: registered on", 2)
        cluster.wait(lambda: health(cluster, "app") == ["Healthy"])
        assert cluster.container_status("app")["containerID"] == container

        cluster.reboot()
        cluster.wait_for_running("app", restarts=1)
        assert has_card(cluster, "app", 0)
        cluster.wait(lambda: health(cluster, "app") == ["Healthy"])
        assert trace(tmp_path) == ["prepare c0"]  # The lab's reboot keeps the boot ID.


def test_a_killed_driver_restores_its_specs_and_releases_what_it_had_begun(cluster, tmp_path):
    with claims.serving(cluster, *cards(tmp_path)) as first:
        for index, name in enumerate(["running", "begun"]):
            create_claim(cluster, name, request(CARD, cel=index_is("card", index)))
        run_pod(cluster, "running", "running")
        (tmp_path / "hold").touch()
        claims.create_pod(cluster, "begun", "begun")
        cluster.wait(lambda: "prepare c1" in trace(tmp_path))

        first.kill()
        cluster.lab("exec", "sh", "-c", "rm /var/run/cdi/k8s.card.example.com-*")
        with claims.start_driver(cluster, *cards(tmp_path)) as second:
            assert len(list((cluster.kubelet_root / "plugins_registry").glob("card*"))) == 1
            cluster.in_pod("running", "kill 1")
            cluster.wait_for_running("running", restarts=1)
            assert has_card(cluster, "running", 0)
            claims.clean_up(cluster, second)
        assert sorted(trace(tmp_path)) == ["prepare c0", "prepare c1", "release c0", "release c1"]


def test_a_rolling_update_has_no_gap(cluster, tmp_path):
    with claims.serving(cluster, *cards(tmp_path)) as old:
        for name in "before", "during", "after":
            create_claim(cluster, name, request(CARD))
        run_pod(cluster, "before", "before")
        slices = claims.slices(cluster)
        with claims.start_driver(cluster, *cards(tmp_path)) as new:
            run_pod(cluster, "during", "during")
            assert old.running
            assert "during: prepared" in new.log
            claims.create_pod(cluster, "after", "after")
            assert old.terminate() == 0
            cluster.wait_for_running("after")
            new.wait_for_log("taking over")
            cluster.wait(lambda: all(health(cluster, pod) == ["Healthy"] for pod in ("before", "during", "after")))
            assert "default/after" not in "".join(line for line in events(cluster).splitlines() if "Failed" in line)
            assert claims.slices(cluster) == slices
            claims.clean_up(cluster, new)
        assert sorted(trace(tmp_path)) == [f"{hook} c{index}" for hook in ("prepare", "release") for index in range(3)]


def test_a_device_held_through_the_device_plugin_is_withheld(cluster):
    config = simulated(count=2, resource="example.com/migrating")
    with cluster.kubeplug("run", *config) as plugin:
        cluster.wait_for_resource("example.com/migrating", 2)
        cluster.run_pod("old", {"example.com/migrating": 1})
        plugin.terminate()
    (held,) = (value for name, value in environment(cluster, "old").items() if name.startswith("GPU_DEVICE"))
    with claims.serving(cluster, *config) as plugin:
        assert set(claims.published(cluster)) == {"gpu-0", "gpu-1"} - {held}
        assert f"withholding {held} while pods hold them through the device plugin API" in plugin.log
        assert "waiting for the end of the pod default/old" in plugin.log
        cluster.delete_pods("old")
        cluster.wait(lambda: len(claims.published(cluster)) == 2)


def test_missing_permissions_are_named_and_a_rotated_token_is_picked_up(cluster, tmp_path):
    def new_account():
        cluster.kubectl("delete", "serviceaccount", "limited", "--ignore-not-found")
        cluster.kubectl("create", "serviceaccount", "limited")
        (tmp_path / "token").write_text(cluster.kubectl("create", "token", "limited"))

    kubeconfig = json.loads((cluster.directory / "kubeconfig").read_text())
    kubeconfig["users"][0]["user"] = {"tokenFile": "token"}
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    (tmp_path / "token").write_text("expired")
    with claims.start_driver(cluster, *simulated(count=1), "--kubeconfig", tmp_path / "kubeconfig") as plugin:
        plugin.wait_for_log("does not accept our credentials")
        new_account()
        plugin.wait_for_log("needs the verb 'list' on 'resourceslices' in the API group 'resource.k8s.io'")
        cluster.kubectl(
            "create", "clusterrolebinding", "limited", "--clusterrole=cluster-admin", "--serviceaccount=default:limited"
        )
        cluster.wait(lambda: claims.published(cluster))
        assert "Traceback" not in plugin.log
        claims.clean_up(cluster, plugin)
