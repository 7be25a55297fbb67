"""kubeplug in a pod of the real cluster, from the chart or from a manifest."""

import json
from contextlib import contextmanager

import yaml

from tests.deploy.image import DEPLOY, assemble

CHART = DEPLOY / "helm/kubeplug"
IMAGE = f"localhost/kubeplug:{yaml.safe_load((CHART / 'Chart.yaml').read_text())['appVersion']}"
NAMESPACE = "kube-system"


def load_image(cluster, directory):
    """Under the name that the chart has by default."""
    cluster.lab("exec", "ctr", "--namespace=k8s.io", "images", "import", assemble(directory, IMAGE))


class Release:
    """The DaemonSet `kubeplug`, however it was made."""

    def __init__(self, cluster):
        self.cluster = cluster

    def try_helm(self, *arguments, stdin=None):
        home = [f"HELM_{kind}_HOME={self.cluster.directory}/helm" for kind in ("CACHE", "CONFIG", "DATA")]
        return self.cluster.lab("exec", "env", *home, "helm", "-n", NAMESPACE, *arguments, stdin=stdin, check=False)

    def helm(self, *arguments, stdin=None):
        result = self.try_helm(*arguments, stdin=stdin)
        assert result.returncode == 0, f"{arguments}: {result.stdout}{result.stderr}"
        return result.stdout

    def apply(self, command, values, *arguments, chart=CHART):
        self.helm(command, "kubeplug", chart, "--values=-", *arguments, stdin=json.dumps(values, ensure_ascii=False))
        return self.settled()

    def daemon_sets(self):
        found = self.cluster.api("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets")["items"]
        return {item["metadata"]["name"]: item for item in found}

    def kubeplug(self, daemon_set, *arguments):
        return self.cluster.kubectl("-n", NAMESPACE, "exec", f"ds/{daemon_set}", "--", "kubeplug", *arguments)

    def pods(self):
        return self.cluster.api("GET", f"/api/v1/namespaces/{NAMESPACE}/pods")["items"]

    def settled(self):
        """Waits until one pod is left, current and ready, and returns it."""

        def only_pod():
            daemons = self.cluster.api("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/kubeplug")
            status, pods = daemons["status"], self.pods()
            current = status.get("observedGeneration") == daemons["metadata"]["generation"]
            done = current and status.get("updatedNumberScheduled") == status["numberReady"] == len(pods) == 1
            return done and not pods[0]["metadata"].get("deletionTimestamp") and pods[0]

        return self.cluster.wait(only_pod, self.explain)

    def explain(self):
        commands = [("describe", "daemonsets,pods"), *(("logs", pod["metadata"]["name"]) for pod in self.pods())]
        results = [self.cluster.lab("exec", "kubectl", "-n", NAMESPACE, *words, check=False) for words in commands]
        return "\n".join(result.stdout + result.stderr for result in results)

    def on_pod(self, verb, *arguments):
        """kubectl, on the one pod."""
        (pod,) = self.pods()
        return self.cluster.kubectl("-n", NAMESPACE, verb, f"pod/{pod['metadata']['name']}", *arguments)

    def get(self, path, port=8080):
        (pod,) = self.pods()
        proxy = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}:{port}/proxy"
        return self.cluster.kubectl("get", "--raw", proxy + path)

    def wait_until_gone(self):
        self.cluster.wait(lambda: not self.pods(), self.explain)

    @contextmanager
    def lifetime(self, remove):
        """The workloads go first: under DRA they cannot end without the driver."""
        try:
            yield self
        except BaseException:
            print(self.explain())
            raise
        finally:
            try:
                self.cluster.delete_pods()
            finally:
                remove()
                self.cluster.api("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/kubeplug-validate")  # A failed hook's.
                self.wait_until_gone()


@contextmanager
def installed(cluster, values, chart=CHART):
    release = Release(cluster)
    with release.lifetime(lambda: release.helm("uninstall", "kubeplug", "--ignore-not-found")):
        release.apply("install", values, chart=chart)
        yield release


@contextmanager
def applied(cluster, manifest):
    release = Release(cluster)
    with release.lifetime(lambda: cluster.kubectl("delete", "--ignore-not-found", "-f-", stdin=manifest)):
        cluster.kubectl("apply", "-f-", stdin=manifest)
        release.settled()
        yield release
