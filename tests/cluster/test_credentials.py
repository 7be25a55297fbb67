"""TLS, credentials and refusals, on a real API server. `make test-newest-python` runs these too."""

import asyncio
import base64
import http.client
import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import time
from collections import Counter
from contextlib import aclosing, asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kubeplug.cli.main import main
from kubeplug.cluster import api, contexts
from kubeplug.cluster.api import NAMESPACES, NODES, Kind
from kubeplug.cluster.http import connect
from kubeplug.system.tasks import background, first_of
from tests.cluster.harness import MINOR, PROGRAMS
from tests.cluster.test_check_dra import SERVE
from tests.cluster_api.test_http import write_kubeconfig
from tests.support.clock import pass_time
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import eventually, until

REVIEWS = Kind("SelfSubjectReview", "selfsubjectreviews", "authentication.k8s.io")
ACCOUNTS = Kind("ServiceAccount", "serviceaccounts", namespaced=True)
CANNOT_IMPERSONATE = "cannot impersonate-on:user-info:list" if MINOR >= 36 else 'cannot impersonate resource "users"'
POLICIES = Kind("ValidatingAdmissionPolicy", "validatingadmissionpolicies", "admissionregistration.k8s.io")
BINDINGS = Kind("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", POLICIES.group)
ISSUER = "https://kubeplug.test"


def openssl(directory, *words, stdin=None):
    return subprocess.run(["openssl", *words], cwd=directory, input=stdin, capture_output=True, check=True).stdout


def issue(directory, name, issuer, extension):
    """With no key usage and no key IDs, as MicroK8s and older EKS clusters have them."""
    lines = ["[req]", "distinguished_name=names", "[names]", "[own]", extension]
    (directory / "cnf").write_text("\n".join([*lines, "subjectKeyIdentifier=none", "authorityKeyIdentifier=none"]))
    openssl(
        directory,
        *("req", "-x509", "-config", "cnf", "-extensions", "own", "-subj", f"/CN={name}", "-noenc"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key", "-out", f"{name}.crt"),
        *(("-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key") if issuer else ()),
    )


def authorizes_users(pki, port):
    """The server answers before it has made, and cached, the roles that every user has."""
    context = ssl.create_default_context(cafile=pki / "root.crt")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(pki / "ann.crt", pki / "ann.key")
    with closing(http.client.HTTPSConnection("localhost", port, context=context, timeout=20)) as connection:
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        connection.request("POST", path, "{}", {"Content-Type": "application/json"})
        if connection.getresponse().status != 201:
            return False
    with closing(http.client.HTTPSConnection("localhost", port, context=context, timeout=20)) as connection:
        connection.request("GET", "/apis")
        return connection.getresponse().status == 200


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has a certificate for each of two names: `localhost` from `root`, and `deep.test` from `middle`."""
    assert (PROGRAMS / "kube-apiserver").exists(), "the lab is missing; run 'make lab'"
    pki = tmp_path_factory.mktemp("pki")
    for name, issuer in {"root": None, "stranger": None, "middle": "root"}.items():
        issue(pki, name, issuer, "basicConstraints=CA:TRUE")
    issue(pki, "localhost", "root", "subjectAltName=DNS:localhost")
    issue(pki, "deep.test", "middle", "subjectAltName=DNS:deep.test")
    for name in "ann", "bob":
        issue(pki, name, "root", "extendedKeyUsage=clientAuth")
    openssl(pki, "genrsa", "-out", "signer.key", "2048")
    flags = [
        f"--tls-sni-cert-key={pki}/localhost.crt,{pki}/localhost.key:localhost,impostor.test",
        f"--tls-sni-cert-key={pki}/deep.test.crt,{pki}/deep.test.key",
        f"--client-ca-file={pki}/root.crt",
        f"--service-account-key-file={pki}/signer.key",
        "--max-mutating-requests-inflight=1",  # The administrator is exempt.
    ]
    (pki / "etcd").symlink_to(PROGRAMS / "etcd")
    write_script(pki / "kube-apiserver", f'exec {shlex.join([str(PROGRAMS / "kube-apiserver"), *flags])} "$@"')
    with Process(sys.executable, "-c", SERVE, pki / "admin", env={"KUBEBUILDER_ASSETS": str(pki)}) as process:
        until(lambda: (pki / "admin").exists() or not process.running, timeout=120)
        assert process.running, process.log
        admin = json.loads((pki / "admin").read_text())
        port = int(admin["clusters"][0]["cluster"]["server"].rpartition(":")[2])
        until(lambda: authorizes_users(pki, port), timeout=120, interval=0.05)
        yield SimpleNamespace(pki=pki, port=port, admin=admin["users"][0]["user"])
        process.terminate()


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def kubeconfig(server, tmp_path):
    """Writes one, beside copies of the certificates."""
    for file in [*server.pki.glob("*.crt"), *server.pki.glob("*.key")]:
        shutil.copy(file, tmp_path)

    def write(user=None, cluster=None):
        cluster = {"certificate-authority": "root.crt"} | (cluster or {})
        write_kubeconfig(tmp_path / "config", f"https://localhost:{server.port}", user or server.admin, cluster)
        return tmp_path / "config"

    return write


async def who(cluster):
    return (await cluster.create(REVIEWS, {"metadata": {}}))["status"]["userInfo"]


async def name(cluster):
    return (await who(cluster))["username"]


def kubectl_accepts(kubeconfig):
    command = [PROGRAMS / "kubectl", "--kubeconfig", kubeconfig, "get", "--raw", "/version"]
    return subprocess.run(command, env={"HOME": kubeconfig.parent}, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("authority", "server_name", "refusal"),
    [
        ("root", "", None),
        ("middle", "deep.test", None),
        ("localhost", "", None),
        ("stranger", "", "unable to get local issuer"),
        ("middle", "", "unable to get local issuer"),
        ("root", "deep.test", "unable to get local issuer"),
        ("root", "impostor.test", "Hostname mismatch"),
        (None, "", "unable to get local issuer"),
    ],
)
async def test_a_server_is_trusted_exactly_when_kubectl_trusts_it(kubeconfig, authority, server_name, refusal):
    config = kubeconfig(
        None, {"certificate-authority": authority and f"{authority}.crt", "tls-server-name": server_name}
    )
    assert kubectl_accepts(config) == (refusal is None)
    async with connect(config) as cluster:
        if refusal:
            with pytest.raises(api.Unavailable, match=f"{refusal}.*the CA and the server's name in {config}"):
                await name(cluster)
        else:
            assert await name(cluster) == "admin"


async def test_the_systems_cas_serve_where_none_is_named(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.crt"))
    async with connect(kubeconfig(None, {"certificate-authority": None})) as cluster:
        assert await name(cluster) == "admin"


async def test_only_the_kubeconfig_turns_verification_off_and_never_beside_a_ca(kubeconfig, caplog):
    insecure = {"insecure-skip-tls-verify": True}
    async with connect(kubeconfig(None, insecure | {"certificate-authority": None})) as cluster:
        assert await name(cluster) == "admin"
    assert "can pose as the API server" in caplog.text
    async with connect(kubeconfig(None, insecure | {"certificate-authority": "stranger.crt"})) as cluster:
        with pytest.raises(api.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await name(cluster)


async def test_certificates_may_be_in_the_kubeconfig(kubeconfig, tmp_path):
    def data(file):
        return base64.encodebytes("# é\n".encode() + (tmp_path / file).read_bytes()).decode()

    user = {"client-certificate-data": data("ann.crt"), "client-key-data": data("ann.key")}
    authority = {"certificate-authority": None, "certificate-authority-data": data("root.crt")}
    async with connect(kubeconfig(user, authority)) as cluster:
        assert await name(cluster) == "ann"


async def token_of(server, account, lifetime=600):
    """Signed here, since the server issues none that lasts less than ten minutes."""
    async with connect(server.pki / "admin") as admin:
        created = await admin.create(ACCOUNTS, {"metadata": {"name": account, "namespace": "default"}})
    claims = {
        "iss": ISSUER,
        "aud": [ISSUER],
        "sub": f"system:serviceaccount:default:{account}",
        "exp": int(time.time()) + lifetime,
        "kubernetes.io": {
            "namespace": "default",
            "serviceaccount": {"name": account, "uid": created["metadata"]["uid"]},
        },
    }

    def encode(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    signed = b".".join(encode(json.dumps(part).encode()) for part in ({"alg": "RS256"}, claims))
    return signed + b"." + encode(openssl(server.pki, "dgst", "-sha256", "-sign", "signer.key", stdin=signed))


async def test_a_pods_service_account_follows_its_ca_and_its_token(server, tmp_path, monkeypatch):
    monkeypatch.setattr(contexts, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    (tmp_path / "namespace").write_text("default")
    (tmp_path / "token").write_bytes(await token_of(server, "expired", lifetime=-600))
    shutil.copy(server.pki / "stranger.crt", tmp_path / "ca.crt")
    async with connect(None) as cluster:
        with pytest.raises(api.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await name(cluster)
        shutil.copy(server.pki / "root.crt", tmp_path / "ca.crt")
        with pytest.raises(api.Forbidden, match="does not accept our credentials"):
            await name(cluster)
        (tmp_path / "token").write_bytes(await token_of(server, "renewed"))
        assert await name(cluster) == "system:serviceaccount:default:renewed"

        (tmp_path / "token").write_bytes(await token_of(server, "early"))
        await pass_time(61)
        assert await name(cluster) == "system:serviceaccount:default:early"

        shutil.copy(server.pki / "stranger.crt", tmp_path / "ca.crt")
        await pass_time(61)
        with pytest.raises(api.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await name(cluster)


async def test_a_client_certificate_is_rotated_one_file_at_a_time(kubeconfig, tmp_path, caplog):
    async with connect(kubeconfig({"client-certificate": "ann.crt", "client-key": "ann.key"})) as cluster:
        assert await name(cluster) == "ann"
        for suffix, expected in ("crt", "ann"), ("key", "bob"):
            shutil.copy(tmp_path / f"bob.{suffix}", tmp_path / f"ann.{suffix}")
            await pass_time(61)
            assert await name(cluster) == expected
    assert "belong together" in caplog.text


async def test_a_watch_outlasts_a_rotation(kubeconfig, tmp_path):
    async with connect(kubeconfig()) as cluster:
        version = (await cluster.list(NODES)).version
        await cluster.create(NODES, {"metadata": {"name": "before"}})
        async with aclosing(cluster.watch(NODES, version)) as watch:
            await anext(watch)
            (tmp_path / "root.crt").write_text(
                "".join((tmp_path / f"{ca}.crt").read_text() for ca in ("root", "middle"))
            )
            await pass_time(61)
            await cluster.create(NODES, {"metadata": {"name": "after"}})
            assert (await anext(watch)).object["metadata"]["name"] == "after"


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_an_exec_plugin_is_told_what_kubectl_tells_it_and_gives_certificates(kubeconfig, tmp_path, version):
    version = f"client.authentication.k8s.io/{version}"

    def give(user):
        pair = {"clientCertificateData": f"{user}.crt", "clientKeyData": f"{user}.key"}
        status = {key: (tmp_path / file).read_text() for key, file in pair.items()}
        status["expirationTimestamp"] = "2001-01-01T00:00:00Z"
        (tmp_path / "reply").write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    write_script(tmp_path / "login", 'printf %s "$KUBERNETES_EXEC_INFO" > "$1"; exec /bin/cat "$REPLY"')
    plugin = {
        "apiVersion": version,
        "command": "./login",
        "args": [str(asked := tmp_path / "asked")],
        "env": [{"name": "REPLY", "value": str(tmp_path / "reply")}],
        "interactiveMode": "Never",
        "provideClusterInfo": True,
    }
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    config = kubeconfig({"exec": plugin}, {"tls-server-name": "localhost", "extensions": extensions})
    give("ann")
    assert kubectl_accepts(config)
    by_kubectl = json.loads(asked.read_text())
    async with connect(config) as cluster:
        assert await name(cluster) == "ann"
        give("bob")
        assert await name(cluster) == "bob"
    assert json.loads(asked.read_text()) == by_kubectl


async def test_impersonation(kubeconfig, server):
    extra = {"example.com/scope": ["a", "b"]}
    user = {"as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}
    async with connect(kubeconfig(server.admin | user)) as cluster:
        groups = ["x", "y", "system:authenticated"]
        assert await who(cluster) == {"username": "zoë", "uid": "7", "groups": groups, "extra": extra}


@asynccontextmanager
async def proxy(port, tls):
    """Tunnels to the API server alone, whichever host is asked for. Gives its own port, and what it was asked."""
    heads = []

    async def copy(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)

    async def tunnel(reader, writer):
        with closing(writer.transport), suppress(OSError):
            heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
            replies, upstream = await asyncio.open_connection("127.0.0.1", port)
            with closing(upstream):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await first_of(copy(reader, upstream), copy(replies, writer))

    async with (
        background() as spawn,
        await asyncio.start_server(lambda *streams: spawn(tunnel(*streams)), "127.0.0.1", 0, ssl=tls) as listener,
    ):
        yield listener.sockets[0].getsockname()[1], heads


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_proxy_url(kubeconfig, server, tmp_path, scheme):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "localhost.crt", tmp_path / "localhost.key")
    async with proxy(server.port, tls if scheme == "https" else None) as (port, heads):
        through = {"proxy-url": f"{scheme}://a:b@localhost:{port}"}
        async with connect(kubeconfig(None, through)) as cluster:
            assert await name(cluster) == "admin"
        async with connect(kubeconfig(None, through | {"tls-server-name": "impostor.test"})) as cluster:
            with pytest.raises(api.Unavailable, match=f"through the proxy localhost:{port} .*Hostname mismatch"):
                await name(cluster)
    assert heads[0].startswith(f"CONNECT localhost:{server.port} ")
    assert ("Basic YTpi" in heads[0], "Bearer" in heads[0]) == (True, False)


async def test_a_command_goes_through_https_proxy_and_prints_its_warnings(kubeconfig, server):
    config = kubeconfig(None, {"server": "https://api.cluster.test", "tls-server-name": "localhost", "typo": 1})
    async with proxy(server.port, None) as (port, heads):
        environment = {"PATH": os.environ["PATH"], "HTTPS_PROXY": f"127.0.0.1:{port}", "NO_PROXY": "192.0.2.0/24"}
        command = [*KUBEPLUG, "status", "--cluster", "--kubeconfig", config]
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        _, errors = await process.communicate()
    assert (process.returncode, b"the unknown key 'typo'" in errors) == (0, True), errors
    assert heads[0].startswith("CONNECT api.cluster.test:443 ")


async def take_the_only_seat(server):
    """Begins a request, which keeps the seat until its body of two bytes is sent."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(server.pki / "root.crt")
    tls.load_cert_chain(server.pki / "bob.crt", server.pki / "bob.key")
    head = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 2\r\nExpect: 100-continue"
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port, ssl=tls, server_hostname="localhost")
        writer.write(f"POST /apis/{REVIEWS.api_version()}/{REVIEWS.plural} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        if b" 429 " not in await reader.readline():  # The server's own writes take it too.
            return writer
        writer.transport.abort()


async def test_a_429_is_waited_out(kubeconfig, server):
    requests, ann = Counter(), {"client-certificate": "ann.crt", "client-key": "ann.key"}
    rival = await take_the_only_seat(server)

    async def give_way():
        await eventually(lambda: requests["create", REVIEWS.name, "Unavailable"])
        rival.write(b"{}")

    try:
        async with connect(kubeconfig(ann), requests) as cluster, background(give_way()):
            assert await name(cluster) == "ann"
    finally:
        rival.transport.abort()
    assert requests["create", REVIEWS.name, "Unavailable"]


async def test_only_a_missing_rule_is_blamed_on_rbac(kubeconfig):
    ann = {"client-certificate": "ann.crt", "client-key": "ann.key"}
    async with connect(kubeconfig(ann)) as cluster:
        with pytest.raises(api.Forbidden, match=r"User \"ann\" cannot list.*ClusterRole needs the verb 'list' on 'nod"):
            await cluster.list(NODES)
    async with connect(kubeconfig(ann | {"as": "bob"})) as cluster:
        with pytest.raises(api.Forbidden, match=f"{CANNOT_IMPERSONATE}[^;]*$"):
            await cluster.list(NODES)

    rule = {"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["namespaces"]}
    never = {"expression": "false", "reason": "Forbidden", "message": "not on a Friday"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [never]}
    async with connect(kubeconfig()) as cluster, asyncio.timeout(60):
        await cluster.create(POLICIES, {"metadata": {"name": "p"}, "spec": policy})
        binding = {"policyName": "p", "validationActions": ["Deny"]}
        await cluster.create(BINDINGS, {"metadata": {"name": "p"}, "spec": binding})

        async def until_it_applies():
            while await cluster.create(NAMESPACES, {"metadata": {"name": "n"}}, dry_run=True):
                await asyncio.sleep(0.05)

        with pytest.raises(api.Forbidden, match=r"ValidatingAdmissionPolicy 'p' .*: not on a Friday$"):
            await until_it_applies()


@pytest.mark.parametrize(
    ("acting", "text"), [({}, "rror: you may not list nodes"), ({"as": "bob"}, CANNOT_IMPERSONATE)]
)
def test_a_command_gives_the_servers_reason_unless_a_rule_is_missing(kubeconfig, acting, text):
    config = kubeconfig({"client-certificate": "ann.crt", "client-key": "ann.key"} | acting)
    assert text in CliRunner().invoke(main, ["status", "--cluster", "--kubeconfig", str(config)]).output
