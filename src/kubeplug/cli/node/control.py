"""How the subcommands reach a running node: one line of JSON each way, on a socket for its owner alone."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from kubeplug.cli.node.report import pod_report, status_report
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.text import as_utf8
from kubeplug.node import Node, WaitTimeout
from kubeplug.node.layout import Layout
from kubeplug.node.objects import Manifests
from kubeplug.node.readiness import has_caught_up
from kubeplug.system.tasks import background
from kubeplug.wire.rpc import check_socket_path

_LONGEST_REQUEST = 4 * 1024 * 1024
_REPLY_TIMEOUT = 10.0


class _Command(msgspec.Struct, tag=True, kw_only=True):
    timeout: float = _REPLY_TIMEOUT


class GetStatus(_Command, tag="Status"):
    pass


class Admit(_Command):
    manifests: Manifests


class Remove(_Command):
    manifests: Manifests
    force: bool = False


class Delete(_Command):
    pod: str
    force: bool = False


class Restart(_Command):
    pass


class Reboot(_Command):
    pass


class _Answer(msgspec.Struct):
    result: dict[str, Any] = {}
    error: str = ""
    bad_input: bool = False


Command = GetStatus | Admit | Remove | Delete | Restart | Reboot


def ask(root: Path, request: Command) -> dict[str, Any]:
    path = Layout(root.absolute()).control_socket
    check_socket_path(path)
    try:
        if len(line := msgspec.json.encode(request)) >= _LONGEST_REQUEST:
            limit = f"{_LONGEST_REQUEST >> 20} MiB"
            raise ConfigError(f"with a copy of each template, the pods are over the limit of {limit}; use fewer claims")
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(request.timeout + _REPLY_TIMEOUT)
            connection.connect(str(path))
            connection.sendall(line + b"\n")
            answer = msgspec.json.decode(replies.readline(), type=_Answer)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError) as error:
        raise KubeplugError(f"no node is running in {root}; start one with: kubeplug node --root {root}") from error
    except PermissionError as error:
        raise KubeplugError(f"cannot open {path}: only the user who started the node can") from error
    except UnicodeEncodeError as error:
        raise ConfigError("an argument is not text in UTF-8; type it again") from error
    except (OSError, msgspec.DecodeError) as error:
        raise KubeplugError(f"the node in {root} gave no answer; has it been stopped or suspended?") from error
    if answer.error:
        raise (ConfigError if answer.bad_input else KubeplugError)(answer.error)
    return answer.result


@asynccontextmanager
async def serve_control(node: Node) -> AsyncIterator[None]:
    path = node.layout.control_socket
    if os.path.lexists(path) and not path.is_socket():
        raise ConfigError(f"{path} is in the way of the node's socket; move it, or use another root directory")
    path.unlink(missing_ok=True)  # The node holds its directory's lock, so this was a dead one's.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            path.chmod(0o600)  # Nobody can connect before it listens.
            async with background() as spawn:

                def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                    spawn(_serve_connection(node, reader, writer))

                server = await asyncio.start_unix_server(greet, sock=listener, limit=_LONGEST_REQUEST)
                try:
                    yield
                finally:
                    server.close()
        finally:
            path.unlink(missing_ok=True)


async def _serve_connection(node: Node, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        try:
            writer.write(msgspec.json.encode(await _answer(node, reader)) + b"\n")
            writer.close()
            await writer.wait_closed()
        finally:
            if not writer.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()


async def _answer(node: Node, reader: asyncio.StreamReader) -> _Answer:
    try:
        request = msgspec.json.decode(await reader.readline(), type=Command)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        return _Answer(error=f"the node cannot read the request ({error}); is it the same version of kubeplug?")
    try:
        return _Answer(await _perform(node, request))
    except KubeplugError as error:
        text = as_utf8(str(error))  # It may name a path, and JSON is UTF-8.
        return _Answer(error=text, bad_input=isinstance(error, ConfigError))


async def _perform(node: Node, request: Command) -> dict[str, Any]:
    before = {name: 1 for name, count in node.allocatable.items() if count}
    match request:
        case Admit():
            return {"pods": list(map(pod_report, await node.apply(request.manifests, request.timeout)))}
        case Remove():
            await node.remove(request.manifests, request.timeout, force=request.force)
            return {}
        case Delete():
            await node.delete(request.pod, request.timeout, force=request.force)
            return {}
        case Restart():
            await node.restart(request.timeout)
            await _let_plugins_return(node, before)
        case Reboot():
            await node.reboot(timeout=request.timeout)
            await _let_plugins_return(node, before)
    return status_report(node)


async def _let_plugins_return(node: Node, before: dict[str, int]) -> None:
    """Waits briefly for the plugins, or the status that follows would show even the quickest as missing."""
    with suppress(WaitTimeout):
        await node.wait_for(lambda: has_caught_up(node, before), timeout=1)
