"""Runs a kubeconfig's `exec` plugin, which prints a token or a client certificate."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from subprocess import DEVNULL, PIPE
from typing import Annotated

import msgspec

from kubeplug.cluster.api import Object
from kubeplug.cluster.contexts import KubeContext
from kubeplug.cluster.credentials import KeyPair, bearer
from kubeplug.cluster.kubeconfig import ClusterEntry, Exec
from kubeplug.errors import ConfigError
from kubeplug.model.text import printable
from kubeplug.system.tasks import finish, move_on_after, to_the_end

TIMEOUT = 60.0
SECONDS_TO_DIE = 1.0
_LONGEST_OUTPUT = 2**20
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True)
class Issued:
    authorization: bytes | None = field(repr=False)
    key_pair: KeyPair | None
    expiry: datetime | None

    @property
    def has_expired(self) -> bool:
        return self.expiry is not None and datetime.now(UTC) > self.expiry


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _Reply(msgspec.Struct):
    status: _Status


@dataclass(frozen=True)
class ExecPlugin:
    """While it stays equal, what it has issued may be kept."""

    program: str
    settings: Exec = field(repr=False)
    spec: Object
    attended: bool
    """A person sees its standard error, and may take any time to log in."""

    @classmethod
    def find(cls, context: KubeContext, authority: bytes | None, *, attended: bool) -> "ExecPlugin | None":
        """Raises `ConfigError` if it cannot run. A token takes its place. It looks at files, so it may block."""
        if not (settings := context.user.exec) or context.user.token or context.user.token_file:
            return None
        path = next((variable.value for variable in settings.env if variable.name == "PATH"), None)
        if not (program := shutil.which(settings.command, path=path) or shutil.which(settings.command)):
            hint = printable(" ".join(settings.install_hint.split())) or "install it, or correct exec.command"
            raise ConfigError(f"{context}: the exec plugin {settings.command!r} is not found, or cannot run; {hint}")
        interactive = attended and os.isatty(0) and settings.interactive_mode != "Never"
        if settings.interactive_mode == "Always" and not interactive:
            fix = "use credentials that need nobody to type"
            raise ConfigError(f"{context}: exec.interactiveMode is Always, but there is no terminal for it; {fix}")
        cluster = {"cluster": _cluster_info(context.cluster, authority)} if settings.provide_cluster_info else {}
        return cls(program, settings, {"interactive": interactive, **cluster}, attended)

    async def issue(self) -> Issued:
        """Raises `ConfigError`, or `TimeoutError` once it has been killed."""
        name = f"the exec plugin {self.settings.command!r}"
        try:
            status = msgspec.json.decode(await self._run(name), type=_Reply).status
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(f"{name} printed no ExecCredential: {error}") from None
        certificate, key = status.client_certificate_data or "", status.client_key_data or ""
        if bool(certificate) != bool(key) or not (status.token or key):
            raise ConfigError(f"{name} must give a token, or both clientCertificateData and clientKeyData")
        return Issued(
            bearer(status.token.encode(), name) if status.token else None,
            KeyPair(certificate.encode(), key.encode()) if key else None,
            status.expiration_timestamp,
        )

    async def _run(self, name: str) -> bytearray:
        request = {"apiVersion": self.settings.api_version, "kind": "ExecCredential", "spec": self.spec}
        variables = {variable.name: variable.value for variable in self.settings.env}
        starting = asyncio.create_task(
            asyncio.get_running_loop().subprocess_exec(
                _Output,
                self.program,
                *self.settings.args,
                env=os.environ | variables | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()},
                stdin=None if self.spec["interactive"] else DEVNULL,
                stderr=None if self.attended else PIPE,
                stdout=PIPE,
                start_new_session=not self.attended,
            )
        )
        try:
            await finish([starting])  # Cancelled as it starts, asyncio would wait for all of the plugin's children.
            process, output = starting.result()
        except (OSError, ValueError) as error:
            raise ConfigError(f"{name} cannot start: {error}") from error
        except asyncio.CancelledError:
            if not starting.cancelled() and not starting.exception():
                await self._end(*starting.result())
            raise
        try:
            async with move_on_after(None if self.attended else TIMEOUT):
                await output.ended.wait()
            if not output.ended.is_set():
                raise TimeoutError(f"{name} gave no answer in {TIMEOUT:g} s")
        finally:
            await self._end(process, output)
        if len(output.printed) > _LONGEST_OUTPUT:
            raise ConfigError(f"{name} printed more than {_LONGEST_OUTPUT // 2**20} MiB")
        if status := process.get_returncode():
            said = printable(" ".join(output.last_words.decode(errors="replace").split()))
            raise ConfigError(f"{name} ended with status {status}" + (f": {said}" if said else ""))
        return output.printed

    async def _end(self, process: asyncio.SubprocessTransport, output: "_Output") -> None:
        try:
            if not output.closed:
                with suppress(OSError):
                    if not self.attended:
                        os.killpg(process.get_pid(), signal.SIGKILL)
                    elif not output.exited.is_set():
                        os.kill(process.get_pid(), signal.SIGKILL)
                await to_the_end(output.wait_for_death())  # Or a cancellation leaves a zombie.
        finally:
            process.close()


class _Output(asyncio.SubprocessProtocol):
    """Unlike `Process.communicate`, it has a limit, and lets go of pipes that the plugin's children keep open."""

    def __init__(self) -> None:
        self.printed, self.last_words, self.closed = bytearray(), b"", False
        self.exited, self.ended = asyncio.Event(), asyncio.Event()
        self._has_printed_all = False

    async def wait_for_death(self) -> None:
        async with move_on_after(SECONDS_TO_DIE):
            await self.exited.wait()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.last_words = (self.last_words + data)[-500:]
        elif len(self.printed) <= _LONGEST_OUTPUT:
            self.printed += data
        if len(self.printed) > _LONGEST_OUTPUT:
            self.ended.set()

    def process_exited(self) -> None:
        self.exited.set()
        self._end_if_answered()

    def pipe_connection_lost(self, fd: int, _: Exception | None) -> None:
        self._has_printed_all |= fd == 1
        self._end_if_answered()

    def _end_if_answered(self) -> None:
        """A child, such as a browser, may keep stderr open."""
        if self.exited.is_set() and self._has_printed_all and self.printed:
            self.closed = True
            self.ended.set()

    def connection_lost(self, _: Exception | None) -> None:
        self.closed = True
        self.ended.set()


def _cluster_info(cluster: ClusterEntry, authority: bytes | None) -> Object:
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "config": next((each.extension for each in cluster.extensions if each.name == _CLUSTER_EXTENSION), None),
    }
    return {key: value for key, value in info.items() if value}
