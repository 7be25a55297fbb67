import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kubeplug.check import keeper
from kubeplug.check.catalog import BY_ID
from kubeplug.check.settings import STANDARD
from kubeplug.cli.main import main
from tests.check.running import DEVICE_STUB
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import until

SHELL = "/bin/sh"
NO_API_SERVER = {"PATH": "/nonexistent", "KUBEBUILDER_ASSETS": ""}


def check(*arguments):
    command = [*KUBEPLUG, "check", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | NO_API_SERVER, capture_output=True, text=True, check=False)


def test_a_failure_is_explained_in_the_table_and_in_junit(tmp_path):
    junit = tmp_path / "reports/check.xml"
    chosen = "--only", "dp.unique-ids,dp.allocate-unknown,dp.kubelet-restart,dp.sigterm", "--skip", "dp.sigterm"
    run = check(*chosen, "--timeout", 60, "--junit", junit, "--", *DEVICE_STUB, "crashes-on-unknown")
    assert run.returncode == 1
    for expected in "FAIL dp.allocate-unknown", "How to fix it", "Allocate(containers", "panic: nil pointer", " ms ":
        assert expected in run.stdout
    assert "2 pass, 1 fail, 1 skip in " in run.stdout
    assert "[2/4] dp.allocate-unknown" in run.stderr
    (suite,) = ElementTree.parse(junit).getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "0", "1"]
    assert "panic: nil pointer" in suite.find("testcase[@name='dp.allocate-unknown']/failure").text


@pytest.mark.parametrize(
    ("flags", "fault", "result", "status"),
    [(["--accept", "dp.first-*,dp.unique-ids"], "repeated-id", "fail", 0), (["--strict"], "empty-first", "warn", 1)],
)
def test_accepted_failures_pass_and_strict_warnings_do_not(flags, fault, result, status):
    run = check("--only", "dp.unique-ids,dp.first-list", *flags, "-o", "json", "--", *DEVICE_STUB, fault)
    report = json.loads(run.stdout)
    (found,) = [scenario for scenario in report["scenarios"] if scenario["result"] != "pass"]
    assert (run.returncode, found["result"], found["accepted"]) == (status, result, status == 0)
    assert {"id", "result", "seconds", "detail"} <= found.keys()
    assert (report["complete"], report["resources"]) == (True, ["example.com/stub"])


@pytest.mark.parametrize(
    ("flags", "faults", "reason"),
    [
        (["--only", "dra.*"], [], "nothing was tried: the plugin is not a DRA driver"),
        (["--skip", "dp.*,plugin.pods"], [], "nothing was tried: left out by --skip"),
        (["--accept", "*", "--only", "dp.reboot", "--timeout", 3], ["old-version"], "nothing was tried: plugin.start"),
        (["--only", "dp.unique-ids,dp.allocate-one", "--timeout", 3], ["lower-case"], "no device was handed out"),
    ],
)
def test_a_run_in_which_nothing_was_tried_is_no_success(flags, faults, reason, tmp_path):
    run = check(*flags, "--junit", tmp_path / "check.xml", "--", *DEVICE_STUB, *faults)
    assert (run.returncode, f"INCONCLUSIVE: {reason}" in run.stdout) == (1, True), run.stdout
    assert reason in ElementTree.parse(tmp_path / "check.xml").find(".//error").get("message")


def test_a_command_that_exits_is_reported_with_its_words_as_text(tmp_path):
    script = r"printf '\033]0;title\007[bold]<&>\377\000 no config\n'; exit 3"
    run = check("--junit", tmp_path / "check.xml", "--", SHELL, "-c", script, "{root}")
    assert run.returncode == 1
    assert "it exited with status 3 without registering" in run.stdout
    assert r"\x1b]0;title\x07[bold]<&>" in run.stdout
    assert f"1 fail, {len(BY_ID) - 1} skip" in run.stdout
    assert "[bold]<&>" in ElementTree.parse(tmp_path / "check.xml").find(".//failure").text


@pytest.mark.skipif(os.path.exists(STANDARD.kubelet_socket), reason="beside a kubelet, this command is refused")
def test_a_command_that_never_registers_is_told_how_to_find_the_node():
    run = check("--timeout", 0.2, "-o", "json", "--", sys.executable, "-Sc", "import signal; signal.pause()")
    start, *rest = json.loads(run.stdout)["scenarios"]
    assert (run.returncode, start["result"], {scenario["result"] for scenario in rest}) == (1, "fail", {"skip"})
    for advice in "did not register in 0.4 s", "--standard-paths", "KUBEBUILDER_ASSETS":
        assert advice in start["detail"]


def test_a_script_whose_interpreter_is_missing_is_told_from_a_missing_script(tmp_path):
    (script := tmp_path / "plugin").write_bytes(b"#!/bin/sh\r\n")
    script.chmod(0o755)
    run = check("--", script, "{root}")
    assert run.returncode == 2
    assert "first line end in CR" in run.stderr


def test_a_missing_command_leaves_no_older_verdict_in_junit(tmp_path):
    (junit := tmp_path / "check.xml").write_text("<testsuites/>")
    assert CliRunner().invoke(main, ["check", "--junit", str(junit), "--", "./no-such-plugin"]).exit_code == 2
    assert ElementTree.parse(junit).find("testsuite").get("errors") == "1"


def test_dra_without_an_api_server_says_how_to_get_one():
    run = check("--", *DEVICE_STUB, "{kubeconfig}")
    assert (run.returncode, run.stdout) == (2, "")
    assert "KUBEBUILDER_ASSETS" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "give the plugin's command"),
        (["--", "./no-such-plugin"], "no such file"),
        (["--", "no-such-plugin"], "no such program on PATH"),
        (["--", "/bin/sh -c true"], "as separate words"),
        (["--", "A=1", SHELL], "put `env` before"),
        (["--", __file__], "chmod +x"),
        (["--", "/"], "it is a directory"),
        (["--", SHELL, "--dir={plugin-dir}"], "write {plugin_dir}"),
        (["--only", "dp.rebot", "--", SHELL], "did you mean dp.reboot?"),
        (["--only", "", "--", SHELL], "--only is empty"),
        (["--accept", "nothing*", "--", SHELL], "matches no scenario"),
        (["--skip", "*", "--", SHELL], "leaves no scenario"),
        (["--parameters", "{a: [}", "--", SHELL], "--parameters"),
        (["--parameters", "image=a", "--", SHELL], "image=a"),
        (["--parameters", "{kind: ResourceClaim}", "--", SHELL], "use --manifest"),
        (["--parameters", "/dev/null", "--", SHELL], "it is empty"),
        (["--parameters", f"{{a: {'x' * 11000}}}", "--", SHELL], "limit of 10,240 bytes"),
        (["--manifest", "no-such.yaml", "--", SHELL], "no-such.yaml"),
        (["--timeout", "nan", "--", SHELL], "from 0.1 to 3600"),
        (["--kubelet-version", "1.2", "--", SHELL], "use one of 1.32"),
        (["--junit", "/dev/null/check.xml", "--", SHELL, "{root}"], "cannot write the --junit report"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(arguments, advice):
    result = CliRunner().invoke(main, ["check", *arguments])
    assert result.exit_code == 2
    assert advice in result.output


@pytest.mark.parametrize(
    ("limits", "flags", "status", "text"),
    [
        ("{example.com/stub: 2}", ["--only", "plugin.pods"], 0, "1 pod started and ended"),
        ("{example.com/stub: 4}", ["--only", "plugin.pods"], 1, "pod.yaml: the pod mine: "),
        ("{cpu: 1}", [], 2, "no Pod in it asks for a device"),
        ("{example.com/stub: 1}", ["--skip", "plugin.*"], 2, "--manifest is run by plugin.pods"),
    ],
)
def test_the_users_pods_are_run(limits, flags, status, text, tmp_path):
    spec = f"{{containers: [{{name: app, resources: {{limits: {limits}}}}}]}}"
    (pod := tmp_path / "pod.yaml").write_text(f"kind: Pod\nmetadata: {{name: mine}}\nspec: {spec}\n")
    run = check("--manifest", pod, *flags, "-o", "json", "--", *DEVICE_STUB)
    assert (run.returncode, text in run.stdout + run.stderr) == (status, True), run


def test_the_list_and_the_manual_have_every_scenario():
    listed = json.loads(CliRunner().invoke(main, ["check", "--list", "-o", "json"]).output)["scenarios"]
    assert [scenario["id"] for scenario in listed] == list(BY_ID)
    assert all(scenario["why"].endswith(".") and scenario["fix"].endswith(".") for scenario in listed)
    manual = (Path(__file__).parents[2] / "docs/check.md").read_text()
    table = re.search(r"\| They check that .*?\n\n", manual, re.DOTALL)[0]
    assert sorted(re.findall(r"`(.*?)`", table)) == sorted(BY_ID)
    assert CliRunner().invoke(main, ["check", "--list", "--only", "dp.leak-*"]).output.count("Fix: ") == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_check_ends_all_that_it_started_and_nothing_else(number, tmp_path):
    # The child leaves its session, outlives its parent, and ignores SIGTERM.
    daemon = (
        "import os, signal, sys\n"
        "if os.fork() == 0:\n"
        "    os.setsid(); os.fork() and os._exit(0); signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "    open(sys.argv[1] + '.new', 'w').write(sys.argv[2]); os.rename(sys.argv[1] + '.new', sys.argv[1])\n"
        "signal.pause()"
    )
    plugin = sys.executable, "-Sc", daemon, tmp_path / "root", "{root}"
    with (
        Process(sys.executable, "-Sc", "import signal; signal.pause()") as bystander,
        Process(*KUBEPLUG, "check", "--timeout", 60, "--", *plugin, env=NO_API_SERVER) as checker,
    ):
        until((tmp_path / "root").exists)
        started, directory = keeper.descendants(checker.pid), Path((tmp_path / "root").read_text()).parent
        assert len(started) >= 3
        checker.send(number)
        status = checker.wait()
        until(lambda: not any(map(is_alive, started)))
        assert bystander.running
        if number == signal.SIGINT:
            assert (status, directory.exists()) == (130, False)
            assert "interrupted after" in checker.log
        else:
            shutil.rmtree(directory)


def is_alive(pid):
    try:
        return keeper.read_stat(str(pid))[0] not in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(("make", "reason"), [(os.mkfifo, "nothing reads"), (os.mkdir, "Is a directory")])
def test_a_report_that_cannot_be_written_is_refused_without_waiting(tmp_path, make, reason):
    make(tmp_path / "report.xml")
    result = CliRunner().invoke(main, ["check", f"--junit={tmp_path}/report.xml", "--", "true", "{root}"])
    assert (result.exit_code, reason in result.stderr) == (2, True)
