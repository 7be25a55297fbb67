import json

import pytest

from kubeplug.check.inputs import read_parameters
from kubeplug.check.settings import CheckSettings
from kubeplug.errors import ConfigError
from kubeplug.node.layout import Layout


def test_only_placeholders_are_replaced(tmp_path):
    command = ["plugin", "--dir={plugin_dir}/", '{"name": {x}}', "${root}", "{node_name},{kubeconfig},{cdi_dir}"]
    launch = CheckSettings(command=command).launch(Layout(tmp_path), "{root}", tmp_path / "config")
    directory, rest = f"--dir={tmp_path}/device-plugins/", f"{{root}},{tmp_path}/config,{tmp_path}/cdi"
    assert launch.command == ["plugin", directory, '{"name": {x}}', "${root}", rest]


def test_parameters_keep_their_types_from_a_file_and_from_braces(tmp_path):
    (file := tmp_path / "parameters.yaml").write_text("ratio: 0.5\nfast: True\nsizes: [2, '2', 2Gi]\nmore: {a: null}\n")
    expected = {"ratio": 0.5, "fast": True, "sizes": [2, "2", "2Gi"], "more": {"a": None}}
    assert read_parameters(str(file)) == read_parameters(json.dumps(expected)) == expected


def test_the_plugin_is_not_led_to_the_checkers_own_cluster(tmp_path, monkeypatch):
    for name in "KUBECONFIG", "KUBEPLUG_KUBECONFIG", "KUBEPLUG_NODE_NAME", "KUBERNETES_SERVICE_HOST":
        monkeypatch.setenv(name, "production.invalid")
    launch = CheckSettings(command=["plugin"]).launch(Layout(tmp_path), "node", tmp_path / "config")
    assert "production.invalid" not in launch.environment.values()
    assert launch.environment["KUBECONFIG"] == str(tmp_path / "config")


def test_a_command_that_would_reach_the_machines_own_kubelet_is_refused(tmp_path):
    (kubelet := tmp_path / "kubelet.sock").touch()
    CheckSettings(command=["sh", "{plugin_dir}"]).check(kubelet)
    CheckSettings(command=["sh"], standard_paths=True).check(kubelet)
    with pytest.raises(ConfigError, match="this machine has a kubelet"):
        CheckSettings(command=["sh", "{cdi_dir}"]).check(kubelet)
