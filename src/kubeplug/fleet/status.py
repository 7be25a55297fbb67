"""`status --cluster`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from kubeplug.cluster import api
from kubeplug.cluster.api import Object
from kubeplug.fleet.lines import WIDTH, print_lines, wrapped
from kubeplug.fleet.objects import Fleet
from kubeplug.fleet.reading import ask, read_fleet
from kubeplug.fleet.stock import Stock, Stocktaker
from kubeplug.model.text import counted, name_some, printable

_COUNTS = ("total", "held", "free", "out")
_SEVERAL_NODES = "(several nodes)"
_Row = tuple[str, str, str, Stock]
"""The resource or driver, the API, the node, and what it has."""


def show_cluster_status(
    output: str, kubeconfig: Path | None = None, context: str | None = None, namespace: str | None = None
) -> None:
    """With a `namespace`, only its holders are named. The counts are always the cluster's."""
    fleet = ask(kubeconfig, context, lambda browser, own: read_fleet(browser, namespace or own))
    stocktaker = Stocktaker(fleet)
    rows, notes = _rows(fleet, stocktaker), list(_notes(fleet, stocktaker))
    for *_, stock in rows if namespace else ():
        stock.holders = [entry for entry in stock.holders if entry[0].namespace == namespace]
    if output == "json":
        print(json.dumps({"resources": [_as_json(row, fleet) for row in rows], "notes": notes}, indent=2))
    else:
        print_lines([*_lines(rows, fleet), *(wrapped(note, "note: ") for note in notes)])


def _rows(fleet: Fleet, stocktaker: Stocktaker) -> list[_Row]:
    stocks: defaultdict[tuple[str, str, str], Stock] = defaultdict(Stock)
    for node in fleet.nodes.values():
        for resource in node.capacity:
            stock = stocktaker.of_resource(node, resource)
            if stock.total or stock.held or stock.outages:
                stocks[resource, "device-plugin", node.name] = stock
    for pool in stocktaker.pools:
        devices = [device for found in pool for device in found.devices]
        stocks[pool[0].driver, "dra", pool[0].node] += stocktaker.of_pool(pool, devices) + stocktaker.withdrawn(pool)
    for driver, name, stock in stocktaker.of_missing_pools():
        stocks[driver, "dra", name] += stock
    return [(*key, stocks[key]) for key in sorted(stocks)]


def _notes(fleet: Fleet, stocktaker: Stocktaker) -> Iterator[str]:
    for kind, note in sorted(fleet.unread.items(), key=lambda pair: pair[1]):
        effect = "more may be held than is shown" if kind in (api.PODS, api.RESOURCE_CLAIMS) else "this is incomplete"
        yield f"{note}, so {effect}"
    for node, pods in sorted(fleet.plugins.items()):
        yield from (f"{node}: a plugin is not running: {pod}" for pod in pods if pod.trouble)
    for node in sorted(fleet.events):
        if refusal := stocktaker.refused_config(node):
            yield f"{node}: {refusal}"


def _is_ready(node: str, fleet: Fleet) -> bool:
    return node not in fleet.nodes or fleet.nodes[node].ready


def _as_json(row: _Row, fleet: Fleet) -> Object:
    name, served_through, node, stock = row
    return {
        "name": name,
        "api": served_through,
        "node": node or None,
        "nodeReady": _is_ready(node, fleet),
        **{count: getattr(stock, count) for count in _COUNTS},
        "holders": [
            {"namespace": holder.namespace, "pod": holder.name}
            | ({"count": what, "device": None} if isinstance(what, int) else {"count": 1, "device": what})
            for holder, what in stock.holders
        ],
        "outages": [
            {"state": each.state, "device": each.device, "reason": each.reason, "uncertain": each.uncertain}
            for each in stock.outages
        ],
    }


def _lines(rows: list[_Row], fleet: Fleet) -> Iterator[str]:
    if not rows:
        yield "No node offers a device."
    for index, ((name, served_through), group) in enumerate(groupby(rows, key=lambda row: row[:2])):
        stocks = [(node or _SEVERAL_NODES, stock) for *_, node, stock in group]
        table = [("NODE", [count.upper() for count in _COUNTS])]
        table += [(printable(node), [str(getattr(stock, count)) for count in _COUNTS]) for node, stock in stocks]
        sums = [str(sum(getattr(stock, count) for _, stock in stocks)) for count in _COUNTS]
        table.append((counted(len(stocks), "node"), sums))
        cell = max(5, *map(len, sums)) + 2
        width = min(max(len(label) for label, _ in table), WIDTH - cell * len(_COUNTS))
        heading, *body, total = (
            (wrapped(label) + "\n" + " " * width if len(label) > width else label.ljust(width))
            + "".join(text.rjust(cell) for text in cells)
            for label, cells in table
        )
        yield ("\n" if index else "") + wrapped(f"{name} ({'DRA' if served_through == 'dra' else 'device plugin'})")
        yield heading
        for line, (node, stock) in zip(body, stocks, strict=True):
            yield line
            if not _is_ready(node, fleet):
                yield "  the node is not ready, so this may be out of date"
            if stock.holders:
                yield wrapped(name_some(stock.holder_names(), 20), "  held by ", "    ")
            if stock.outages:
                yield wrapped(name_some(list(map(str, stock.outages)), 20, "; "), "  ", "    ")
        if len(stocks) > 1:
            yield total
