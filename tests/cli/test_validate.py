import json
import subprocess

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from kubeplug.cli.main import COMMANDS, main
from tests.support.processes import KUBEPLUG, Process

FUSE = "devices: [{name: fuse, groups: [{paths: [/dev/fuse]}]}]\n"
SHARED_GPUS = "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 2}]}}\n"
DRIVER = """
from kubeplug import Driver
print("imported")
class Card(Driver):
    name = "card.example.com"
    apis = ["dra"]
    def __enter__(self): open("called", "w").close()
    def discover(self): open("called", "w").close()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("kubeplug.config.settings.SYSTEM_DIRECTORIES", ())
    monkeypatch.chdir(tmp_path)


def validate(*arguments, text=None, env=None):
    return CliRunner().invoke(main, ["validate", *arguments], input=text, env=env, catch_exceptions=False)


def reports(*arguments, **settings):
    result = validate("-o", "json", *arguments, **settings)
    answer = json.loads(result.stdout)
    assert result.exit_code == (0 if answer["valid"] else 2)
    assert answer["valid"] == all(config["valid"] for config in answer["configs"])
    return answer["configs"]


def test_strict_takes_a_warning_for_an_error():
    text = FUSE.replace("{paths", "{count: 0, paths")
    (lenient,), (strict,) = reports("-", text=text), reports("--strict", "-", text=text)
    assert (lenient["valid"], strict["valid"]) == (True, False)
    assert strict["errors"] == lenient["warnings"]


def test_every_file_is_reported_with_its_own_warnings(tmp_path):
    (tmp_path / "good.yaml").write_text(f"{FUSE}drivers: [{{use: simulated, api: dra}}]\ncolour: red")
    missing, good, piped = reports("missing.yaml", "good.yaml", "-", text=SHARED_GPUS, env={"LOG_LEVEL": "none"})
    assert (missing["valid"], missing["warnings"]) == (False, [])
    assert "missing.yaml: cannot read" in missing["errors"][0]
    assert good["drivers"] == [
        {"name": "host.devic.es", "api": "device-plugin", "resources": ["devic.es/fuse"]},
        {"name": "gpu.example.com", "api": "dra", "resources": ["example.com/gpu"]},
    ]
    assert [warning.split(";")[0] for warning in good["warnings"]] == ["good.yaml:3: colour: unknown key, ignored"]
    assert piped == {
        "file": "<stdin>",
        "valid": True,
        "drivers": [{"name": "gpu.nvidia.com", "api": "device-plugin", "resources": ["nvidia.com/gpu.shared"]}],
        "warnings": [],
        "errors": [],
    }


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("", []),
        (FUSE + "listen: nowhere", []),
        (FUSE + "log-level: loud", []),
        (FUSE + f"plugin-directory: {'d' * 100}", []),
        ("drivers: [nvidai]", []),
        ("drivers: [simulated, simulated]", ["--api=dra"]),
        (FUSE, ["--api=dra", "--node-name=not_a_node"]),
        ("drivers: [card.py:Card]", []),
        ("sharing: {mps: {resources: [{name: gpu, replicas: 49}]}}", []),
    ],
)
def test_it_refuses_in_runs_own_words(text, flags, tmp_path, root):
    (tmp_path / "card.py").write_text(DRIVER)
    (tmp_path / "a.yaml").write_text(text)
    flags = [*flags, f"--kubelet-root={root}", f"--cdi-dir={root}", f"--host-root={root}"]
    flags += [] if "plugin-directory" in text else [f"--plugin-directory={root}"]
    (report,) = reports("a.yaml", *flags)
    (error,) = report["errors"]
    with Process(*KUBEPLUG, "run", "--config=a.yaml", *flags) as run:
        assert run.wait() == 2
        assert f"error: {error}\n" in run.log


def test_one_driver_that_does_not_load_is_an_error():
    (report,) = reports("-", text=FUSE + "drivers: [nvidai]")
    assert "cannot load the driver nvidai" in report["errors"][0]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_ownership_and_groups_are_valid_under_both_apis(api):
    group = "{paths: [/dev/kvm], uid: 0, gid: 36, mode: 0660, supplementalGroups: [36]}"
    assert reports("--device", f"{{name: x, groups: [{group}]}}", "--api", api)[0]["valid"]


def test_partitions_need_dra():
    driver = "--driver", "{use: simulated, options: {partitions: 2}}"
    assert [reports(*driver, "--api", api)[0]["valid"] for api in ("device-plugin", "dra")] == [False, True]


def test_a_flag_beats_the_file_and_a_file_beats_the_variable_that_names_one(tmp_path):
    (tmp_path / "config.yaml").write_text(FUSE + "listen: nowhere")
    assert [(each["file"], each["valid"]) for each in reports("--listen=:80")] == [("config.yaml", True)]
    assert [each["valid"] for each in reports("-", text=FUSE, env={"KUBEPLUG_CONFIG": "config.yaml"})] == [True]
    assert [each["valid"] for each in reports("-c", "config.yaml", "-", text=FUSE)] == [False, True]


def test_it_needs_no_host_root_and_calls_no_hook(tmp_path):
    (tmp_path / "card.py").write_text(DRIVER)
    (report,) = reports("--driver=card.py:Card", "--api=dra", "--host-root=nowhere")
    assert report["drivers"] == [{"name": "card.example.com", "api": "dra", "resources": []}]
    assert not (tmp_path / "called").exists()


def test_only_serving_needs_the_nvidia_extra(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['pynvml'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    checked, listed = (
        subprocess.run([*KUBEPLUG, command, "--driver=nvidia"], capture_output=True, text=True, check=False)
        for command in ("validate", "devices")
    )
    assert (checked.returncode, listed.returncode) == (0, 2)
    assert "nvidia.com/gpu" in checked.stdout
    assert "install kubeplug with its extra `nvidia`" in listed.stderr


def test_a_terminal_gets_80_columns_and_users_text_as_text():
    text = FUSE.replace("fuse", "f" * 63, 1) + f'domain: {"d" * 60}.com\n"[red]\\e]0;x\\a": 1'
    result = validate("-", text=text, env={"TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "dumb"})
    assert "<stdin>: valid" in result.stdout
    assert "[red]\\x1b]0;x\\x07" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_the_shell_completes_every_command():
    def offers(*words):
        return [
            item.value for item in ShellComplete(main, {}, "kubeplug", "").get_completions([*words[:-1]], words[-1])
        ]

    assert offers("") == list(COMMANDS)
    assert [name for name in COMMANDS if "--help" not in offers(name, "--")] == []
    assert offers("validate", "-o", "j") == ["json"]


def test_a_terminal_without_utf_8_gets_the_report():
    result = CliRunner(charset="ascii").invoke(main, ["validate", "-"], input=f"{FUSE}größe: 1".encode())
    assert result.exit_code == 0
    assert "gr\\xf6\\xdfe" in result.stdout
