"""An answer to `why`, and the wording that answers share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from kubeplug.model.text import counted

_MOST_DETAILS = 5

_WORDS_OF_MANY_VENDORS = ("gpu", "npu", "tpu", "fpga")

ON_THE_NODE = "`kubeplug status` on the node"
PLUGIN_HELP = (
    "Start the plugin on the node: see `kubectl describe pod` and `kubectl logs --previous` for its pod, and its "
    "DaemonSet's nodeSelector and tolerations. Under systemd, see `systemctl status kubeplug`."
)
SELECTOR_FAILS = "A selector fails on one of the devices, and the scheduler then gives up on the pod."
SELECTOR_HELP = "Mend it, or guard an attribute that only some devices have with has(), and create the claim anew."
OUTAGE_HELP = {
    "unhealthy": f"Repair, reset or replug the device. Its plugin's log says more, as does {ON_THE_NODE}.",
    "lost": "Plug the device in again, or see the node's kernel log for why it left. A new ID also reads as a loss.",
    "cordoned": "When the device is fit again, run `kubeplug uncordon ID` on its node.",
    "withheld": (f"A pod still has this hardware under an earlier ID or config. End that pod; {ON_THE_NODE} names it."),
    "tainted": "Remove the taint or its rule, or give the request a toleration for it.",
    "unavailable": (
        "The API server does not say why. See that the plugin runs, and read its log. If it is kubeplug, "
        f"{ON_THE_NODE} says why."
    ),
    "plugin-not-running": PLUGIN_HELP,
}


@dataclass(frozen=True)
class Finding:
    cause: str
    """One word for programs. docs/troubleshooting.md lists them."""
    summary: str
    help: str
    details: Sequence[str] = ()


def some_nodes(lines: Sequence[str]) -> list[str]:
    """The first few lines, of one for each node."""
    more = len(lines) - _MOST_DETAILS
    return [*lines[:_MOST_DETAILS], *([f"and {counted(more, 'more node')}"] if more > 0 else [])]


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """A name with a slip of the hand, a suffix, or another domain, as `squat.ai/fuse` for `devic.es/fuse`.

    The parts are compared apart: a long domain in common does not make `fpga` a slip for `gpu`.
    Nor is one vendor's `gpu` a slip for another's.
    """

    def parts(text: str) -> tuple[str, str]:
        domain, slash, own = text.lower().rpartition("/")
        return (domain, own) if slash else (own.partition(".")[2], own.partition(".")[0])

    def alike(left: str, right: str) -> bool:
        return sorted(left) == sorted(right) or bool(get_close_matches(left, [right], 1, 0.66))

    def is_near(other: str) -> bool:
        other_domain, other_own = parts(other)
        if alike(domain.rsplit(".", 1)[0], other_domain.rsplit(".", 1)[0]):  # A `.com` in common says nothing.
            return alike(own, other_own) or own.partition(".")[0] == other_own.partition(".")[0]
        return own == other_own and not (domain and own in _WORDS_OF_MANY_VENDORS)

    domain, own = parts(name)
    return next(iter(get_close_matches(name, [each for each in known if each != name and is_near(each)], 1, 0)), None)
