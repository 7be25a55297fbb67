"""`status --cluster`, and what it shares with `why`: kubeconfigs, errors, completion and `kubectl plug`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from rich.cells import cell_len

from kubeplug.cli.kubectl import plug
from kubeplug.cli.main import main
from kubeplug.model.dra_names import dns_label
from tests.cluster_api.test_http import write_kubeconfig
from tests.fleet.objects import DRIVER, GPU, device, devices, event, held, node, plugin, pod, through_dra, told
from tests.support.processes import KUBEPLUG

STATUS = """\
example.com/gpu (device plugin)
NODE     TOTAL   HELD   FREE    OUT
b            4      2      1      1
  held by ml/train (2)
  g3 is unhealthy: hot\\x1b
c            2      0      0      2
  the plugin is not running: the pod system/vendor-plugin-c is in Error
2 nodes      6      2      1      3

gpu.example.com (DRA)
NODE    TOTAL   HELD   FREE    OUT
a           3      1      1      1
  held by default/other
  gpu-2 is cordoned
note: c: a plugin is not running: the pod system/vendor-plugin-c is in Error
note: b: no such key (at 2030-01-01T01:00:00Z)
"""


@pytest.fixture
def fleet(server):
    server.objects = [
        *(node("a", None), devices(device(), device("gpu-1"), device("gpu-2", f"{DRIVER}/cordoned")), held()),
        *(node("b", 4, 3), pod("train", {GPU: 2}, on="b", namespace="ml"), pod("web"), pod("worker-1")),
        *(told("DeviceUnhealthy", "g3 (hot\x1b)", about="b"), event("ConfigRefused", "no such key", about="b")),
        *(node("c", 2, 0), plugin("c", "Error")),
    ]
    return server


def test_status_shows_both_apis_with_holders_and_outages(fleet, run):
    assert run("status", "--cluster") == run("status", command=plug) == STATUS


def test_status_as_json_names_only_the_holders_of_a_given_namespace(fleet, run):
    b, _, a = json.loads(run("status", "--cluster", "-n", "ml", "-o", "json"))["resources"]
    assert b == {
        "name": GPU,
        "api": "device-plugin",
        "node": "b",
        "nodeReady": True,
        "total": 4,
        "held": 2,
        "free": 1,
        "out": 1,
        "holders": [{"namespace": "ml", "pod": "train", "count": 2, "device": None}],
        "outages": [{"state": "unhealthy", "device": "g3", "reason": "hot\x1b", "uncertain": False}],
    }
    assert (a["held"], a["holders"]) == (1, [])


def counts(run):
    rows = json.loads(run("status", "--cluster", "-o", "json"))["resources"]
    return [
        (row["api"], row["node"], *(row[key] for key in ("total", "held", "free", "out")), len(row["holders"]))
        for row in rows
    ]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([devices(device("gpu-1")), held(), told("DeviceCordoned", "gpu-0")], (2, 1, 1, 1, 1)),
        ([devices(device("gpu-1")), held()], (2, 1, 1, 1, 1)),
        ([held()], (1, 1, 0, 1, 1)),
        ([devices(device()), told("DeviceLost", "gpu-1")], (1, 0, 1, 0, 0)),
        ([devices(device(dns_label("usb-A1"), f"{DRIVER}/health")), told("DeviceLost", "usb-A1")], (1, 0, 0, 1, 0)),
        ([devices(device()), held(), pod("other", {GPU: 1}, on="a", status=through_dra(GPU))], (1, 1, 0, 0, 1)),
    ],
    ids=["withdrawn", "withdrawn long ago", "the driver is away", "lost", "named otherwise", "an extended resource"],
)
def test_status_counts_each_dra_device_once_and_keeps_its_holder(server, run, objects, expected):
    server.objects = [node(total=0), *objects]
    assert counts(run) == [("dra", "a", *expected)]


@pytest.mark.parametrize("code", [410, 429])
def test_a_list_outlasts_an_expired_token_and_a_busy_server(fleet, run, code):
    fleet.later_pages = code
    assert run("status", "--cluster") == STATUS
    assert fleet.interrupted


def test_wide_characters_fit_and_those_that_the_locale_lacks_are_spelt_out(server, run):
    server.objects = [node("a", 1, 0), told("DeviceUnhealthy", f"g0 (\u202e[red]{'熱' * 101})")]
    printed = run("status", "--cluster")
    assert (printed.count("熱"), max(map(cell_len, printed.split("\n"))) <= 80) == (101, True)
    command, ascii_only = [*KUBEPLUG, "status", "--cluster"], os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"\\u202e[red]\\u71b1" in subprocess.check_output(command, env=ascii_only)


def test_it_does_without_the_socket_option_that_macos_lacks(fleet):
    script = "import socket; del socket.TCP_KEEPIDLE; from kubeplug.cli.kubectl import plug; plug(['status'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == STATUS


def test_a_long_name_stays_within_80_columns(server, run):
    server.objects = [node("n" * 100, resource="x" * 70 + ".io/" + "y" * 60)]
    assert "n" * 100 in "".join(run("status", "--cluster").split())


def test_status_goes_on_with_the_own_namespace(fleet, run):
    fleet.refusals = {"all resourceclaims": 403, "all pods": 403}
    printed = run("status", "--cluster")
    assert "held by default/other" in printed
    assert "you may not list pods in all namespaces, so more may be held" in printed


def test_kubectls_options_need_the_flag(run):
    assert "--context needs --cluster" in run("status", "--context", "c", status=2)


@pytest.mark.parametrize(
    ("words", "refusals", "status", "text"),
    [
        ("why train", {}, 1, "no pod 'train' in the namespace default; did you mean ml/train?"),
        ("why worker", {}, 1, "did you mean worker-1?"),
        ("why wbe", {}, 1, "did you mean web?"),
        ("why ..", {}, 1, "no pod '..'"),
        ("why a/b/c", {}, 2, "neither NAME nor"),
        ("why ml/train -n other", {}, 2, "leave out -n"),
        ("why web", {"pods": 403}, 1, "you may not get pods in the namespace default"),
        ("why web", {"pods": 401}, 1, "credentials"),
        ("why web", {"nodes": 503}, 1, "is the cluster up"),
        ("why web --context d", {}, 2, "no context 'd'; pass --context with one of c"),
        ("why web --kubeconfig ~/absent", {}, 2, "there is no kubeconfig at"),
        ("status --cluster", {"nodes": 403, "resourceslices": 403}, 1, "you may not list nodes"),
        ("status --cluster", {"nodes": 404}, 1, "no API server"),
    ],
)
def test_errors_say_what_to_do(fleet, run, words, refusals, status, text):
    fleet.refusals = refusals
    assert text in run(*words.split(), status=status)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "no context is current"),
        ("token: [secret", "not valid YAML"),
        ("- a", "not a usable kubeconfig"),
        ("{current-context: c, contexts: [{name: c, context: {cluster: x}}]}", "the cluster 'x', which is missing"),
        ("{current-context: c, contexts: [{name: c, context: {cluster: x}}], clusters: [{name: x}]}", "has no server"),
    ],
)
def test_a_bad_kubeconfig_is_named_and_not_quoted(run, tmp_path, content, text):
    (tmp_path / "config").write_text(content)
    printed = run("why", "web", status=2)
    assert (text in printed, str(tmp_path / "config") in printed, "secret" in printed) == (True, True, False)


def completions(*words):
    return [item.value for item in ShellComplete(main, {}, "kubeplug", "").get_completions([*words[:-1]], words[-1])]


def test_a_cluster_that_is_down_is_an_error_and_completes_nothing(run, tmp_path, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        write_kubeconfig(tmp_path / "config", f"http://127.0.0.1:{deaf.getsockname()[1]}", {})
        assert "is the cluster up, and is 'c' the right context?" in run("why", "web", status=1, command=plug)
        assert completions("why", "") == []
    assert tuple(capsys.readouterr()) == ("", "")


def test_completion(fleet):
    assert completions("why", "w") == ["web", "worker-1"]
    assert completions("why", "-n", "ml", "") == ["train"]
    assert completions("why", "ml/") == ["ml/train"]
    assert completions("why", "--context", "") == ["c"]
    script = Path(sys.executable).with_name("kubectl_complete-plug")
    assert subprocess.check_output([script, "why", "we"], text=True) == "web\n:4\n"


@pytest.mark.parametrize("words", ["ml/train", "train -n ml", "pod/train -n ml"])
def test_ways_to_name_a_pod(fleet, run, words):
    assert run("why", *words.split()).startswith("ml/train is Running on b.")


def test_the_files_of_a_list_are_merged_and_the_first_wins(fleet, run, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/token").write_text("from-file")
    first = {
        "current-context": "ml",
        "contexts": [{"name": "ml", "context": {"cluster": "c", "user": "u", "namespace": "ml"}}],
        "users": [{"name": "u", "user": {"tokenFile": "token"}}],
    }
    (tmp_path / "other/first").write_text(json.dumps(first))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{tmp_path}/other/first::{tmp_path}/config")
    assert run("why", "train").startswith("ml/train")
    assert run("why", "web", "--context", "c").startswith("default/web")
    assert set(fleet.tokens) == {"Bearer from-file"}


def test_the_home_directory_is_last_and_its_credential_helper_runs_once(fleet, run, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    assert f"no kubeconfig at {tmp_path}/.kube/config" in run("why", "web", status=2)
    script = f"""echo "$KUBERNETES_EXEC_INFO" >> {tmp_path}/asked; echo '{{"status": {{"token": "helped"}}}}'"""
    helper = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube/config", fleet.url, {"exec": helper})
    assert run("status", "--cluster") == STATUS
    assert set(fleet.tokens) == {"Bearer helped"}
    assert json.loads((tmp_path / "asked").read_text())["apiVersion"] == helper["apiVersion"]
