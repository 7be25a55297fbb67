"""`why POD`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from kubeplug.cluster.api import Object
from kubeplug.fleet.lines import print_lines, wrapped
from kubeplug.fleet.objects import Case, Fleet
from kubeplug.fleet.pending import explain_pending, scheduler_message
from kubeplug.fleet.placed import explain_placed
from kubeplug.fleet.reading import ask, read_case
from kubeplug.model.text import truncated

_LONGEST_DETAIL = 1000


def show_why(pod: str, output: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
    answer = diagnose(*ask(kubeconfig, context, lambda browser, own: read_case(browser, namespace or own, pod)))
    print_lines([json.dumps(answer, indent=2)] if output == "json" else _lines(answer))


def diagnose(case: Case, fleet: Fleet) -> Object:
    """What `-o json` prints."""
    metadata, node = case.pod["metadata"], case.pod["spec"].get("nodeName")
    return {
        "namespace": metadata["namespace"],
        "pod": metadata["name"],
        "phase": case.pod.get("status", {}).get("phase", "Pending"),
        "node": node,
        "findings": list(map(asdict, (explain_placed if node else explain_pending)(case, fleet))),
        "scheduler": "" if node else scheduler_message(case),
        "notes": sorted(fleet.unread.values()),
    }


def _lines(answer: Object) -> Iterator[str]:
    place = f"on {answer['node']}" if answer["node"] else "and has no node"
    yield wrapped(f"{answer['namespace']}/{answer['pod']} is {answer['phase']} {place}.")
    if answer["scheduler"]:
        yield wrapped(truncated(answer["scheduler"], _LONGEST_DETAIL), "The scheduler says: ", "  ")
    for note in answer["notes"]:
        yield wrapped(f"{note}, so this may be incomplete", "note: ")
    for finding in answer["findings"]:
        yield ""
        yield wrapped(finding["summary"])
        for detail in finding["details"]:
            yield wrapped(truncated(detail, _LONGEST_DETAIL), "  ", "    ")
        yield wrapped(finding["help"], "What would help: ", "  ")
