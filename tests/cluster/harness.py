"""Drives the sealed one-node cluster of `lab/cluster`."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import until

LAB = Path(__file__).parent / "lab"
INSTALLED = Path.home() / ".cache/k8s-lab"
RELEASE = os.environ.get("LAB_RELEASE") or "1.34.3"
"""Of Kubernetes, as `lab/install` has named it."""
if not (_numbered := re.fullmatch(r"1\.(\d+)\.\d+(-own)?", RELEASE)):
    raise SystemExit(f"LAB_RELEASE is {RELEASE!r}; use a version, or what `{LAB / 'install'} DIRECTORY` prints")
MINOR = int(_numbered[1])
PROGRAMS = INSTALLED / RELEASE / "bin"
ASSETS = {"KUBEBUILDER_ASSETS": str(PROGRAMS)}
"""The environment in which kubeplug starts a private API server of that release."""
IMAGE = "lab.test/busybox:1"
NODE = "lab"
TIMEOUT = 90


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("localhost")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(str(path))


class NodeProcess(Process):
    """A program in the node's namespaces. Signals go to it, not to the `nsenter` that waits for it."""

    _pid = None

    @property
    def pid(self):
        parent = self._popen.pid

        def program():
            if Path(f"/proc/{parent}/comm").read_text() == "nsenter\n":
                return subprocess.run(["pgrep", "-P", str(parent)], capture_output=True, check=False).stdout
            return None

        if self._pid is None:
            self._pid = int(until(lambda: program() or (not self.running and parent)))
        return self._pid


class Cluster:
    def __init__(self, directory, environment):
        self.directory = directory
        self.kubelet_root = directory / "kubelet"
        """The node's /var/lib/kubelet, as the tests see it."""
        self._environment = environment

    @classmethod
    @contextmanager
    def started(cls, version=RELEASE, gates=None):
        """`gates` replaces the lab's feature gates, as in `"A=true,B=false"`."""
        prefix = INSTALLED / version
        assert os.geteuid() == 0, "the cluster tests need root"
        assert (prefix / ".complete").exists(), f"the lab is missing; run {LAB / 'install'} for {version}"
        directory = Path(tempfile.mkdtemp(prefix="lab"))
        environment = {"LAB_PREFIX": str(prefix), "LAB_DIR": str(directory)}
        cluster = cls(directory, environment | ({"LAB_GATES": gates} if gates else {}))
        try:
            cluster.lab("up")
            yield cluster
        finally:
            cluster.lab("down")
            shutil.rmtree(directory, ignore_errors=True)

    def lab(self, *words, stdin=None, check=True):
        result = subprocess.run(
            [LAB / "cluster", *map(str, words)],
            input=stdin,
            env=os.environ | self._environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not check or result.returncode == 0, f"{words}: {result.stdout}{result.stderr}"
        return result

    def start(self, *command, env=None):
        """Starts a program on the node. Use it in a `with` block."""
        return NodeProcess(LAB / "cluster", "exec", *command, env=self._environment | (env or {}))

    def kubeplug(self, *arguments, env=None):
        return self.start(*KUBEPLUG, *arguments, env=env)

    def kubectl(self, *arguments, stdin=None):
        return self.lab("exec", "kubectl", *arguments, stdin=stdin).stdout

    def api(self, method, path, body=None):
        """One request to the API server, at a hundredth of kubectl's cost. None for a missing object."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with closing(_UnixConnection(self.directory / "api.sock")) as connection:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": content_type})
            response = connection.getresponse()
            text = response.read()
        if response.status == 404 and method != "POST":
            return None
        assert response.status < 300, f"{method} {path}: {text.decode()}"
        return json.loads(text)

    def wait(self, condition, explain=None, timeout=TIMEOUT):
        return until(condition, timeout, explain, interval=0.05)

    def resource(self, name):
        """Capacity and allocatable, or Nones."""
        status = self.api("GET", f"/api/v1/nodes/{NODE}")["status"]
        counts = [status[key].get(name) for key in ("capacity", "allocatable")]
        return tuple(count and int(count.replace("k", "000")) for count in counts)

    def wait_for_resource(self, name, capacity, allocatable=None):
        expected = (capacity, capacity if allocatable is None else allocatable)
        self.wait(lambda: self.resource(name) == expected, lambda: f"{name} is {self.resource(name)}")

    def create_pod(self, name, limits=None, container=None, **spec):
        """`container` adds to the pod's one container, and the other keywords to its spec."""
        app = {"name": "app", "image": IMAGE, "resources": {"limits": limits or {}}} | (container or {})
        spec = {"containers": [app], "terminationGracePeriodSeconds": 1} | spec
        self.api("POST", "/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": spec})

    def pod(self, name):
        return self.api("GET", f"/api/v1/namespaces/default/pods/{name}")

    def container_status(self, pod):
        return (self.pod(pod)["status"].get("containerStatuses") or [{}])[0]

    def wait_for_running(self, pod, restarts=0, timeout=TIMEOUT):
        def running():
            assert self.pod(pod)["status"]["phase"] != "Failed", self.pod(pod)["status"]
            status = self.container_status(pod)
            return "running" in status.get("state", {}) and status["restartCount"] >= restarts and status

        return self.wait(running, lambda: self.kubectl("describe", "pod", pod), timeout)

    def run_pod(self, name, limits=None, container=None, **spec):
        self.create_pod(name, limits, container, **spec)
        return self.wait_for_running(name)

    def in_pod(self, pod, script):
        """Runs a shell script in the pod's first container, and returns the finished process."""
        return self.lab("exec", "kubectl", "exec", pod, "--", "sh", "-c", script, check=False)

    def device_health(self, pod):
        """What the pod's status says of each of its devices."""
        entries = self.container_status(pod).get("allocatedResourcesStatus", [])
        return {item["resourceID"]: item["health"] for entry in entries for item in entry["resources"]}

    def wait_for_health(self, pod, expected):
        self.wait(lambda: self.device_health(pod) == expected, lambda: str(self.device_health(pod)))

    def delete_pods(self, *names, timeout=TIMEOUT):
        """Deletes the named pods, or all, and waits until they are gone."""
        path = "/api/v1/namespaces/default/pods"
        names = names or [pod["metadata"]["name"] for pod in self.api("GET", path)["items"]]
        for name in names:
            self.api("DELETE", f"{path}/{name}")
        self.wait(lambda: not any(map(self.pod, names)), lambda: self.kubectl("describe", "pods"), timeout)

    def restart_kubelet(self):
        self.lab("restart-kubelet")

    def reboot(self):
        self.lab("reboot")

    def log(self, program):
        return (self.directory / "log" / program).read_text(errors="replace")
