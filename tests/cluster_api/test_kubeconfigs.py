"""Each key of a kubeconfig works, or is named at the start. Files and plugins may change, fail or hang."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from kubeplug import ConfigError
from kubeplug.cluster import api, exec_plugin, session
from kubeplug.cluster.api import NODES
from kubeplug.cluster.contexts import find_context
from kubeplug.cluster.http import connect
from kubeplug.cluster.proxies import proxy_variable
from kubeplug.system.tasks import stop
from tests.cluster_api.test_http import write_kubeconfig
from tests.support.clock import pass_time
from tests.support.processes import KUBEPLUG
from tests.support.waiting import eventually

V1 = "client.authentication.k8s.io/v1"
SERVER = "https://api.cluster.test:6443"
"""No request is sent there."""


@pytest.fixture(autouse=True)
def _no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def plugin(script, **settings):
    return {"exec": {"apiVersion": V1, "command": "sh", "args": ["-c", script], **settings}}


def prints(**status):
    return f"echo '{json.dumps({'status': status})}'"


def echo(head):
    return 200, {"head": head}


async def sent(cluster):
    return (await cluster.get(NODES, "a"))["head"]


@pytest.mark.parametrize(
    ("cluster", "user", "text"),
    [
        ({}, {"auth-provider": {"name": "oidc", "config": {"id-token": "SECRET"}}}, "auth-provider, which is not"),
        ({}, {"as-groups": ["a"]}, "as-groups or as-user-extra without 'as'"),
        ({}, {"as": "a\r\nb"}, "control character in as"),
        ({}, {"as": "a", "as-groups": "SECRET"}, "got `str` - at `as-groups`"),
        ({}, {"token": ["SECRET"]}, "at `token`"),
        ({}, plugin("", apiVersion="v2"), "at `exec.apiVersion`"),
        ({}, plugin("", interactiveMode="Always"), "interactiveMode is Always"),
        ({}, plugin("", command="./absent", installHint="Get it\nfrom us"), "absent' is not found.*Get it from us"),
        ({}, {"client-certificate": "absent"}, "client-certificate: cannot read .*/absent"),
        ({}, {"client-certificate-data": "U0VDUkVU"}, "cannot use the client certificate"),
        ({"certificate-authority-data": "SECRET"}, {}, "certificate-authority-data is not base64"),
        ({"certificate-authority": "/dev/null"}, {}, "holds no certificate"),
        ({"certificate-authority": "/dev/zero"}, {}, "larger than 16 MiB"),
        ({"insecure-skip-tls-verify": "false"}, {}, "at `insecure-skip-tls-verify`"),
        ({"proxy-url": "ftp://me:SECRET@proxy.test"}, {}, "proxy-url"),
        ({"proxy-url": "socks5://proxy.test"}, {}, "needs the package socksio"),
        ({"server": "api.cluster.test"}, {}, "must start with https://"),
        ({"server": "https://:6443"}, {}, "not a URL"),
    ],
)
async def test_what_cannot_work_is_refused_by_name_at_the_start(tmp_path, monkeypatch, cluster, user, text):
    monkeypatch.setitem(sys.modules, "socksio", None)
    write_kubeconfig(tmp_path / "config", SERVER, user, cluster)
    with pytest.raises(ConfigError, match=f"{tmp_path}/config: .*{text}") as error:
        async with connect(tmp_path / "config"):
            pass
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("cluster", "user", "text"),
    [
        ({"insecure-skip-tls-verify": True}, {}, "anybody on the way can pose as the API server"),
        ({"tls-servername": "a"}, {}, "the cluster 'c' has the unknown key 'tls-servername'"),
        ({}, plugin("", arg=[]), "the unknown key 'exec.arg'"),
        ({}, {"token": "a", **plugin("")}, "exec has no effect beside a token"),
        ({}, {"client-key": "key"}, "client-key has no effect"),
        ({}, {}, "HTTPS_PROXY is not used"),
    ],
)
async def test_what_is_unsafe_or_has_no_effect_gets_a_warning(tmp_path, caplog, monkeypatch, cluster, user, text):
    if "PROXY" in text:
        monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    write_kubeconfig(tmp_path / "config", SERVER, user, cluster)
    async with connect(tmp_path / "config"):
        assert [text in message for message in caplog.messages] == [True]


async def test_keys_that_are_null_or_empty_are_absent(scripted, caplog):
    user = {"token": "", "as": None, **plugin(prints(token="helped"), env=None, installHint=None)}
    async with scripted(echo, user, {"extensions": None, "proxy-url": "", "disable-compression": True}) as cluster:
        assert {"Authorization: Bearer helped", "Accept-Encoding: identity"} <= set((await sent(cluster)).splitlines())
    assert not caplog.messages


async def test_a_user_name_and_password(scripted):
    async with scripted(echo, {"username": "a", "password": "b"}) as cluster:
        assert "Authorization: Basic YTpi" in await sent(cluster)


async def test_a_server_merges_a_list_of_files_too(scripted, tmp_path):
    (tmp_path / "first").write_text("users: [{name: u, user: {token: mine}}]")
    async with scripted(echo), connect(Path(f"{tmp_path}/absent:{tmp_path}/first:{tmp_path}/config")) as cluster:
        assert "Bearer mine" in await sent(cluster)


async def test_a_token_file_is_read_each_minute_and_the_last_good_token_stays(scripted, tmp_path, caplog):
    (token := tmp_path / "token").write_text("old\n")
    async with scripted(echo, {"tokenFile": "token"}) as cluster:
        assert "Bearer old\r" in await sent(cluster)
        token.write_text("new")
        assert "Bearer old\r" in await sent(cluster)
        for change in lambda: None, token.unlink, lambda: None, lambda: (tmp_path / "config").write_text("["):
            change()
            await pass_time(61)
            assert "Bearer new\r" in await sent(cluster)
    assert ["stay in use" in message for message in caplog.messages] == [True, True]


async def test_a_token_file_may_come_after_the_start(scripted, tmp_path):
    async with scripted(echo, {"tokenFile": "token"}) as cluster:
        with pytest.raises(api.Forbidden, match="tokenFile: cannot read"):
            await sent(cluster)
        (tmp_path / "token").write_text("late")
        assert "Bearer late" in await sent(cluster)


async def test_another_current_context_moves_no_running_process(scripted, tmp_path):
    async with scripted(lambda head: (401, {"message": head})) as cluster:
        config = json.loads((tmp_path / "config").read_text()) | {"current-context": "other"}
        config["contexts"].append({"name": "other", "context": {"cluster": "c", "user": "other"}})
        config["users"].append({"name": "other", "user": {"token": "other"}})
        (tmp_path / "config").write_text(json.dumps(config))
        with pytest.raises(api.Forbidden, match="Bearer first"):
            await sent(cluster)


async def test_a_file_that_hangs_holds_up_neither_the_loop_nor_requests(scripted, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(session, "_REREAD_TIMEOUT", 0.01)
    (token := tmp_path / "token").write_text("old")
    async with scripted(echo, {"tokenFile": "token"}) as cluster:
        await pass_time(61)
        token.unlink()
        os.mkfifo(token)
        try:
            assert "Bearer old" in await sent(cluster)
            assert "takes long" in caplog.text
        finally:
            token.write_text("new")
        while "Bearer new" not in await sent(cluster):
            pass


async def test_a_kubeconfig_that_hangs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "CREDENTIALS_TIMEOUT", 0.05)
    os.mkfifo(tmp_path / "config")
    with pytest.raises(ConfigError, match="has not ended"):
        async with connect(tmp_path / "config"):
            pass
    (tmp_path / "config").write_text("")


@pytest.mark.parametrize(("expiry", "runs"), [(None, 1), ("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2)])
async def test_requests_share_a_run_of_the_plugin_until_it_expires(scripted, tmp_path, expiry, runs):
    user = plugin(f"echo >> {tmp_path}/runs; " + prints(token="t", expirationTimestamp=expiry))
    async with scripted(echo, user) as cluster:
        assert all("Bearer t" in head for head in await asyncio.gather(*(sent(cluster) for _ in range(5))))
        await pass_time(61)
        await sent(cluster)
    assert (tmp_path / "runs").read_text() == "\n" * runs


async def test_a_401_runs_the_plugin_again(scripted, tmp_path):
    script = f"""printf x >> {tmp_path}/runs; echo '{{"status": {{"token": "'$(cat {tmp_path}/runs)'"}}}}'"""
    async with scripted(lambda head: echo(head) if "Bearer xx" in head else (401, {}), plugin(script)) as cluster:
        assert "Bearer xx\r" in await sent(cluster)


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("echo log in first >&2; exit 3", "ended with status 3: log in first"),
        ("echo SECRET", "printed no ExecCredential"),
        ("cat", "printed no ExecCredential"),
        ("yes", "printed more than 1 MiB"),
        (prints(), "must give a token"),
        (prints(clientKeyData="SECRET"), "both clientCertificateData and clientKeyData"),
        (prints(token="SECRET", expirationTimestamp="soon"), "expirationTimestamp"),
    ],
)
async def test_a_plugin_that_fails_is_named(scripted, script, text):
    async with scripted(echo, plugin(script)) as cluster:
        with pytest.raises(api.Forbidden, match=f"the exec plugin 'sh' .*{text}") as error:
            await sent(cluster)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("mode", "said"), [("Always", "true typed"), ("IfAvailable", "true typed"), ("Never", "false ")]
)
def test_a_persons_plugin_has_the_terminal_if_it_asks(tmp_path, mode, said):
    script = """read line; echo "$KUBERNETES_EXEC_INFO $line." | tr -d } >&2; exit 1"""
    write_kubeconfig(tmp_path / "config", SERVER, plugin(script, interactiveMode=mode))
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"typed\n")
        command = [*KUBEPLUG, "why", "web", "--kubeconfig", tmp_path / "config"]
        ended = subprocess.run(command, stdin=stdin, capture_output=True, text=True, check=False)
    assert f'"interactive":{said}.\n' in ended.stderr


def is_running(pid_file):
    try:
        return ") Z" not in Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("end", ["timeout", "leaving"])
async def test_a_plugin_that_hangs_is_killed_with_its_children(scripted, tmp_path, monkeypatch, end):
    monkeypatch.setattr(session, "CREDENTIALS_TIMEOUT", 600)
    monkeypatch.setattr(exec_plugin, "SECONDS_TO_DIE", 600)  # The clock must not jump past it.
    pid = tmp_path / "pid"
    async with scripted(echo, plugin(f"sleep 600 & echo $! > {pid}.new; mv {pid}.new {pid}; wait")) as cluster:
        monkeypatch.setattr(session, "CREDENTIALS_TIMEOUT", 0.01)
        with pytest.raises(api.Unavailable, match="has not answered yet"):
            await sent(cluster)
        await eventually(pid.exists)
        assert is_running(pid)
        if end == "timeout":
            await pass_time(exec_plugin.TIMEOUT + 0.5)
            await eventually(lambda: not is_running(pid))
    await eventually(lambda: not is_running(pid))


async def test_leaving_while_a_killed_plugin_dies_waits_for_its_end(scripted, monkeypatch):
    kill, killed = os.killpg, []

    def kill_slowly(*arguments):
        killed.append(arguments[0])
        asyncio.get_running_loop().call_later(0.05, lambda: (kill(*arguments), killed.append("dead")))

    monkeypatch.setattr(exec_plugin, "SECONDS_TO_DIE", 600)
    monkeypatch.setattr(exec_plugin, "TIMEOUT", 0.01)
    monkeypatch.setattr(os, "killpg", kill_slowly)
    async with scripted(echo, plugin("exec sleep 600")) as cluster:
        monkeypatch.setattr(session, "CREDENTIALS_TIMEOUT", 0.001)
        with suppress(api.Unavailable):
            await sent(cluster)
        await eventually(lambda: killed)
    assert killed[1:] == ["dead"]
    assert not Path(f"/proc/{killed[0]}").exists()


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_proxied"),
    [
        (SERVER, "", True),
        (SERVER, "other.test, CLUSTER.test", False),
        (SERVER, ".cluster.test", False),
        (SERVER, "*.cluster.test", False),
        (SERVER, ".api.cluster.test,uster.test,10.0.0.0/8,", True),
        (SERVER, "api.cluster.test:6443", False),
        (SERVER, "api.cluster.test:443", True),
        (SERVER, "a,*", False),
        ("https://192.0.2.1", "192.0.2.0/24", False),
        ("https://192.0.2.1", "192.0.2.1:443", False),
        ("https://192.0.2.1", "192.0.2.128/25,::1", True),
        ("https://[2001:db8::1]:6443", "2001:db8::/32", False),
        ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("https://localhost:6443", "", False),
        ("https://127.0.0.2", "", False),
        ("http://api.cluster.test", "", False),
    ],
)
def test_no_proxy_is_read_as_by_go(monkeypatch, server, no_proxy, is_proxied):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_variable(server) == ("https_proxy" if is_proxied else None)


@pytest.mark.parametrize(("own", "used"), [("", "http://variable.test"), ("http://own.test", "http://own.test")])
def test_a_persons_commands_take_the_proxy_from_the_environment(tmp_path, monkeypatch, own, used):
    monkeypatch.setenv("HTTPS_PROXY", "http://variable.test")
    write_kubeconfig(tmp_path / "config", SERVER, {}, {"proxy-url": own})
    assert find_context(tmp_path / "config", None).cluster.proxy_url == used


def test_half_a_character_is_refused_by_name(tmp_path):
    write_kubeconfig(path := tmp_path / "config", SERVER, {})
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | {"users": [{"name": "u", "user": {"\ud800": "a"}}]}))
    with pytest.raises(ConfigError, match="the user 'u' has text that is not Unicode"):
        find_context(path, None)


async def test_json_with_tabs(scripted, tmp_path):
    (tmp_path / "first").write_text(json.dumps({"users": [{"name": "u", "user": {"token": "mine"}}]}, indent="\t"))
    async with scripted(echo), connect(Path(f"{tmp_path}/first:{tmp_path}/config")) as cluster:
        assert "Bearer mine" in await sent(cluster)


async def test_a_token_stands_in_for_a_token_file_that_is_missing(scripted):
    async with scripted(echo, {"tokenFile": "absent", "token": "inline"}) as cluster:
        assert "Bearer inline" in await sent(cluster)


async def test_an_exec_plugin_need_not_wait_for_a_child_that_has_its_stderr(scripted, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDWR), "wb"):  # Closing it ends the child.
        script = f"exec 3<{fifo}; cat <&3 >/dev/null & {prints(token='helped')}"
        async with scripted(echo, plugin(script)) as cluster, asyncio.timeout(20):
            assert "Bearer helped" in await sent(cluster)


async def test_leaving_as_a_plugin_starts_kills_its_children(scripted, tmp_path, monkeypatch):
    pid, loop = tmp_path / "pid", asyncio.get_running_loop()
    connect_pipe, has_child = loop.connect_read_pipe, asyncio.Event()

    async def late(*arguments):
        await eventually(pid.exists)
        has_child.set()
        await eventually(lambda: session_tasks() and all(task.cancelling() for task in session_tasks()))
        return await connect_pipe(*arguments)

    def session_tasks():
        return [task for task in asyncio.all_tasks() if "Session._issue" in task.get_coro().__qualname__]

    monkeypatch.setattr(loop, "connect_read_pipe", late)
    monkeypatch.setattr(session, "CREDENTIALS_TIMEOUT", 600)
    async with scripted(echo, plugin(f"sleep 15 & echo $! > {pid}.new; mv {pid}.new {pid}; wait")) as cluster:
        asking = asyncio.create_task(sent(cluster))
        await has_child.wait()
        await stop(asking)
    await eventually(lambda: not is_running(pid), timeout=10)
