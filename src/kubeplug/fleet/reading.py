"""Reads a fleet from the API server, and goes on without what the user may not read."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from kubeplug.cluster import api
from kubeplug.cluster.api import Browser, Fields, Kind, Object
from kubeplug.errors import KubeplugError
from kubeplug.fleet.objects import Case, EventSummary, Fleet

T = TypeVar("T")


def ask(
    kubeconfig: Path | None,
    context: str | None,
    question: Callable[[Browser, str], Awaitable[T]],
    *,
    attended: bool = True,
) -> T:
    """Connects as kubectl would. `question` also gets the context's namespace. `attended` is as for `browse`."""
    from kubeplug.cluster.contexts import find_context
    from kubeplug.cluster.http import browse

    chosen = find_context(kubeconfig, context)

    async def connected() -> T:
        async with browse(chosen, attended=attended) as browser:
            return await question(browser, chosen.namespace)

    try:
        return asyncio.run(connected())
    except api.Unavailable as error:
        fix = f"is the cluster up, and is {chosen.name!r} the right context?"
        raise KubeplugError(f"{error}; {fix}") from error


async def read_fleet(browser: Browser, namespace: str) -> Fleet:
    """`namespace` is read where all namespaces cannot be."""
    reader = _Reader(browser, namespace)
    await reader.read(api.DEVICE_CLASSES, reader.fleet.add_class)  # Alone, so that bad credentials fail once.
    await _together(*reader.everything())
    if api.NODES in reader.fleet.unread and not reader.fleet.slices:
        raise KubeplugError(f"{reader.fleet.unread[api.NODES]}; ask for that right, or use another --context")
    return reader.fleet


async def read_case(browser: Browser, namespace: str, name: str) -> tuple[Case, Fleet]:
    """The pod, with all nodes or, once it has one, with its own."""
    case, reader = Case(await _get_pod(browser, namespace, name)), _Reader(browser, namespace)
    entries = case.pod["spec"].get("resourceClaims", ())
    generated = case.pod.get("status", {}).get("extendedResourceClaimStatus", {}).get("resourceClaimName")

    def named(kind: Kind, wanted: set[str | None], found: dict[str, Object]) -> Coroutine[Any, Any, None]:
        def keep(body: Object) -> None:
            case.names.setdefault(kind, []).append(name := body["metadata"]["name"])
            if name in wanted:
                found[name] = body

        return reader.read(kind, keep, namespace)

    about_pod = {"involvedObject.uid": case.pod["metadata"]["uid"]}
    reads = [
        reader.read(api.EVENTS, lambda body: case.events.append(EventSummary.of(body)), namespace, about_pod),
        reader.read(api.DEVICE_CLASSES, reader.fleet.add_class),
        *reader.everything(case.pod["spec"].get("nodeName")),
    ]
    if entries or generated:
        reads.append(named(api.RESOURCE_CLAIMS, {*case.claim_names().values(), generated}, case.claims))
    if None in case.claim_names().values():
        templates = {entry.get("resourceClaimTemplateName") for entry in entries}
        reads.append(named(api.RESOURCE_CLAIM_TEMPLATES, templates, case.templates))
    await _together(*reads)
    return case, reader.fleet


async def names_of(browser: Browser, kind: Kind, namespace: str | None = None) -> list[str]:
    return [body["metadata"]["name"] async for body in browser.each(kind, namespace=namespace)]


class _Reader:
    def __init__(self, browser: Browser, own_namespace: str) -> None:
        self.fleet = Fleet()
        self._browser = browser
        self._own_namespace = own_namespace

    def everything(self, node: str | None = None) -> list[Coroutine[Any, Any, None]]:
        def on_node(key: str) -> Fields:
            return {key: node} if node else {}

        fleet, about_nodes = self.fleet, {"involvedObject.kind": "Node", **on_node("involvedObject.name")}
        reads = [
            self.read(api.NODES, fleet.add_node, fields=on_node("metadata.name")),
            self.read(api.PODS, fleet.add_pod, fields=on_node("spec.nodeName")),
            self._read_devices(on_node("spec.nodeName")),
            self.read(api.EVENTS, fleet.add_node_event, "default", about_nodes),
        ]
        return reads if node else [*reads, self.read(api.RESOURCE_CLAIMS, fleet.add_claim)]

    async def _read_devices(self, fields: Fields) -> None:
        await self.read(api.RESOURCE_SLICES, self.fleet.add_slice, fields=fields)
        if self.fleet.slices:
            await self.read(api.DEVICE_TAINT_RULES, self.fleet.add_taint_rule)

    async def read(
        self, kind: Kind, keep: Callable[[Object], None], namespace: str | None = None, fields: Fields | None = None
    ) -> None:
        try:
            async for body in self._browser.each(kind, namespace=namespace, fields=fields):
                keep(body)
        except api.NotServed:
            if not kind.group:
                raise KubeplugError(f"the server has no {kind}, so it is no API server; check its URL") from None
        except api.Forbidden as error:
            if not error.reason:
                raise
            where = f" in the namespace {namespace}" if namespace else " in all namespaces" if kind.namespaced else ""
            self.fleet.unread.setdefault(kind, _you_may_not(f"list {kind}{where}", error))
            if kind.namespaced and not namespace:
                await self.read(kind, keep, self._own_namespace, fields)


def _you_may_not(action: str, error: api.Forbidden) -> str:
    return f"you may not {action}" if error.rule else f"{error.reason}: you may not {action}"


async def _together(*reads: Coroutine[Any, Any, None]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for read in reads:
                group.create_task(read)
    except ExceptionGroup as errors:  # Under `except*`, Python 3.11.2 would wrap what is raised in a group again.
        raise errors.exceptions[0] from None


async def _get_pod(browser: Browser, namespace: str, name: str) -> Object:
    try:
        return await browser.get(api.PODS, name, namespace=namespace)
    except api.NotServed:
        raise KubeplugError("the server has no pods, so it is no API server; check its URL") from None
    except api.Forbidden as error:
        if not error.reason:
            raise
        fix = "ask for that right, or use another --context"
        raise KubeplugError(f"{_you_may_not(f'get pods in the namespace {namespace}', error)}; {fix}") from None
    except api.NotFound:
        near: list[str] = []
        with suppress(api.ApiError):
            namesakes = browser.each(api.PODS, fields={"metadata.name": name})
            near = [f"{body['metadata']['namespace']}/{name}" async for body in namesakes]
        with suppress(api.ApiError):
            names = [] if near else await names_of(browser, api.PODS, namespace)
            near = near or [found for found in names if found.startswith(name)] or get_close_matches(name, names, 1)
        fix = f"did you mean {near[0]}?" if near else "check its name and -n, or the events of what should create it"
        raise KubeplugError(f"there is no pod {name!r} in the namespace {namespace}; {fix}") from None
