"""A node for people: tables, a live view, or a line for each event when piped."""

import asyncio
import shlex
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kubeplug.cli.node.report import status_report
from kubeplug.model.text import excerpt, name_some
from kubeplug.node import Event, Node
from kubeplug.node.pods import pod_key
from kubeplug.system.threads import in_daemon_thread
from kubeplug.terminal.edits_json import edits_from_json
from kubeplug.terminal.tables import describe_edits, health_text, make_console, plain, table

Json = dict[str, Any]

_NO_CONTAINERS = "No containers run here: a pod shows what each of its containers would get."
_STYLES = {
    "connected": "green",
    "Running": "green",
    "connecting": "yellow",
    "Pending": "yellow",
    "Terminating": "yellow",
}
_FRAME = 0.1
_NAMED_UNHEALTHY = 4


def print_status(status: Json) -> None:
    console = make_console()
    if not status["kubeletRunning"]:
        console.print(plain("The kubelet is stopped, and this is what it last knew. `restart` starts it.", "red"))
    console.print(_resources(status) if status["capacity"] else "No plugin has listed any devices.")
    if status["plugins"]:
        console.print("", _plugins(status["plugins"]))
    if status["pods"]:
        console.print("", _pods(status["pods"]), plain(_NO_CONTAINERS, "dim"))


def print_admitted(answer: Json) -> None:
    """Shows the pods that run. The command's error tells of the others."""
    pods = answer.get("pods", [answer])
    if running := [pod for pod in pods if pod["phase"] == "Running"]:
        make_console().print(_pods(running), plain(_NO_CONTAINERS, "dim"))
    elif not pods:
        make_console().print(plain("Stored. The file has no Pod."))


def _resources(status: Json) -> Table:
    rows = []
    for name, capacity in status["capacity"].items():
        healthy = status["allocatable"][name]
        style = "red" if not healthy else "green" if healthy == capacity else "yellow"
        rows.append((name, f"{capacity:,}", plain(f"{healthy:,}", style), f"{status['free'][name]:,}"))
    return table(["RESOURCE", "CAPACITY", "ALLOCATABLE", "FREE"], rows)


def _plugins(plugins: Sequence[Json]) -> Table:
    def detail(plugin: Json) -> Text:
        if not (unhealthy := plugin["unhealthy"]):
            return plain(plugin["message"] or ", ".join(plugin.get("services", ())) or Path(plugin["endpoint"]).name)
        return health_text("Unhealthy", excerpt(name_some(unhealthy, _NAMED_UNHEALTHY)))

    return table(["PLUGIN", "STATE", "DETAIL"], [(one["name"], _state(one["state"]), detail(one)) for one in plugins])


def _pods(pods: Sequence[Json], most: int | None = None) -> Table:
    """The pods' table. `most` limits the lines of a cell, so that drawing a huge pod does not hold up the node."""
    rows: list[Sequence[object]] = []
    for pod in pods:
        first: Sequence[object] = pod_key(pod["name"], pod["namespace"]), _state(pod["phase"])
        if pod["message"]:
            rows.append((*first, "", "", plain(excerpt(pod["message"]), "red")))
            first = "", ""
        for container in pod["containers"] if pod["phase"] not in ("Failed", "Terminating") else ():
            role = "" if container["role"] == "app" else f" ({container['role']})"
            devices = [
                plain(f"{excerpt(one['id'])} ") + health_text(one["health"], excerpt(one.get("message", "")))
                for one in container["devices"][:most]
            ]
            edits = [excerpt(line) if most else line for line in describe_edits(edits_from_json(container))[:most]]
            rows.append((*first, container["name"] + role, devices, edits))
            first = "", ""
    return table(["POD", "PHASE", "CONTAINER", "DEVICES", "WOULD GET"], rows)


def _state(word: str) -> Text:
    return plain(word, _STYLES.get(word, "red"))


async def show(node: Node, kubeconfig: Path | None = None) -> NoReturn:
    console = make_console()
    if console.is_terminal and not console.is_dumb_terminal:
        await _show_live(node, console, kubeconfig)
    await _show_lines(node, console, kubeconfig)


async def _show_lines(node: Node, console: Console, kubeconfig: Path | None) -> NoReturn:
    lines, shown = _heading(node, kubeconfig), 0

    def unseen() -> list[Event]:
        return [event for event in node.timeline.events if event.number > shown]

    while True:
        # On a thread, so that a reader who has stopped reading does not stop the node.
        text = "".join(f"{line.plain}\n" for line in lines).encode(console.encoding, "backslashreplace")
        await in_daemon_thread(partial(_write, console.file.fileno(), text), "kubeplug-output")
        events = await node.wait_for(unseen, timeout=None)
        lines = list(map(_event_line, events))
        if missed := events[0].number - shown - 1:
            lines.insert(0, plain(f"{missed:,} events came faster than they were read"))
        shown = events[-1].number


def _write(descriptor: int, text: bytes) -> None:
    """Writes without `sys.stdout`, whose lock a blocked thread would hold at exit."""
    with open(descriptor, "wb", closefd=False) as output:
        output.write(text)


async def _show_live(node: Node, console: Console, kubeconfig: Path | None) -> NoReturn:
    def state() -> object:
        return node.timeline.changes.value, console.size

    def outdated() -> bool:
        return state() != drawn

    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            drawn = state()
            live.update(_screen(node, console, kubeconfig), refresh=True)
            await asyncio.sleep(_FRAME)
            await node.wait_for(outdated, timeout=None)


def _heading(node: Node, kubeconfig: Path | None) -> list[Text]:
    paths = {"--kubeconfig": kubeconfig, "--kubelet-root": node.root, "--cdi-dir": node.layout.cdi}
    flags = shlex.join(["--node-name", node.node_name, *(str(word) for pair in paths.items() for word in pair)])
    return [
        plain(f"kubeplug node, as kubelet {node.kubelet_version}", "bold")
        + plain(f"; plugins register in {node.layout.device_plugins}"),
        *([plain(f"A DRA driver needs: {flags}")] if kubeconfig else []),
        plain(_NO_CONTAINERS, "dim"),
    ]


def _screen(node: Node, console: Console, kubeconfig: Path | None = None) -> RenderableType:
    """Draws the live view. Each part gets an equal share of the height, and hands on what it does not need."""
    status, height = status_report(node), console.height
    example = next((name for name in status["capacity"] if "/" in name), "RESOURCE")
    hint = f"kubeplug node admit --root {shlex.quote(str(node.root))} {example}=1"
    shown = {resource: status["capacity"][resource] for resource in list(status["capacity"])[:height]}
    parts = [
        _resources(status | {"capacity": shown}) if shown else plain("Waiting for a plugin to register.", "yellow"),
        *([_plugins(status["plugins"][:height])] if status["plugins"] else []),
        _pods(status["pods"][::-1][:height], height) if status["pods"] else plain(f"No pods. Try: {hint}", "dim"),
    ]
    lines = [line for text in _heading(node, kubeconfig) for line in _lines(console, text)]
    for index, part in enumerate(parts):
        room = max((height - len(lines)) // (len(parts) - index + 1) - 1, 2)
        if len(content := _lines(console, part)) > room:
            content[room - 1 :] = [plain("... `kubeplug node status` shows the rest", "dim")]
        lines += [Text(), *content]
    lines += [Text(), plain("EVENTS", "bold")]
    events = [line for event in node.events[-height:] for line in _lines(console, _event_line(event))]
    return Group(*lines, *events[-max(height - len(lines), 1) :])


def _lines(console: Console, content: RenderableType) -> list[Text]:
    return [
        Text.assemble(*((segment.text, segment.style or "") for segment in line))
        for line in console.render_lines(content, pad=False)
    ]


def _event_line(event: Event) -> Text:
    moment = time.time() - (time.monotonic() - event.time)
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(moment))}.{int(moment % 1 * 1000):03} "
    return plain(stamp, "dim") + plain(event, "yellow" if event.warning else "")
