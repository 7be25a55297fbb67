"""kubectl's options, for the commands that ask the API server, and their completion."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kubeplug.cluster import api

Command = TypeVar("Command", bound=Callable[..., Any])

_COMPLETION_TIMEOUT = 3.0


def cluster_options(command: Command) -> Command:
    """Passes `kubeconfig`, `context` and `namespace`, each None unless it is given."""
    options = [
        click.option(
            "--kubeconfig",
            type=click.Path(path_type=Path, readable=False),
            metavar="FILE",
            help="[default: the files in KUBECONFIG, or ~/.kube/config]",
        ),
        click.option(
            "--context", metavar="NAME", shell_complete=complete_contexts, help="[default: the current context]"
        ),
        click.option(
            "-n",
            "--namespace",
            metavar="NAME",
            shell_complete=_namespaces,
            help="The pod's, by default the context's. For status, the only one whose holders are named.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def complete_pods(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    namespace, slash, _name = typed.rpartition("/")
    chosen = ctx.params.get("namespace") if namespace in ("", "pod", "pods") else namespace
    return _matching(typed, lambda: [namespace + slash + name for name in _names(ctx, api.PODS, chosen)])


def complete_nodes(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Only once a context is named."""
    return _matching(typed, lambda: _names(ctx, api.NODES, None)) if ctx.params.get("context") else []


def _namespaces(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _matching(typed, lambda: _names(ctx, api.NAMESPACES, None))


def complete_contexts(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    from kubeplug.cluster.contexts import known_contexts

    return _matching(typed, lambda: known_contexts(ctx.params.get("kubeconfig")))


def _names(ctx: click.Context, kind: api.Kind, namespace: str | None) -> list[str]:
    import asyncio

    from kubeplug.fleet.reading import ask, names_of

    async def names(browser: api.Browser, own: str) -> list[str]:
        async with asyncio.timeout(_COMPLETION_TIMEOUT):
            return await names_of(browser, kind, namespace or own)

    return ask(ctx.params.get("kubeconfig"), ctx.params.get("context"), names, attended=False)


def _matching(typed: str, find: Callable[[], list[str]]) -> list[str]:
    try:
        return [name for name in find() if name.startswith(typed) and name.isprintable()]
    except Exception:  # Anything printed here would land in the middle of the user's command line.
        return []
