"""Finds what is valid in a `devices` section, but is unlikely to do what its writer meant.

The config's loader calls these for each section, and adds the file and the line. A slip is an error only if no
config that has it can be right; the others are served as ever, with a warning.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from kubeplug import Slip
from kubeplug.drivers.host.options import DeviceSection, Group, HardwareSelector, PathSelector, UsbSelector

_ESCAPED = re.compile(r"\\[^A-Za-z0-9]")
_SET = re.compile(r"\[\^?([^\]\[]+)\]")
_UNFILLED = re.compile(r"\$[{(A-Za-z_]|\{\{|<[\w -]+>"), "has a placeholder, which nothing fills in; write its value"
_PASTED = (
    re.compile(r"[\x00-\x1f\xa0\u200b-\u200f\u2010-\u201f\u2060\ufeff]"),
    "has a line break, or an invisible or typographic character; type it again",
)
_SEVERAL = re.compile(r"[,;\s]-?/|[,;]$"), "is read as one path; give each path an item of its own, with '-'"
_PATH_SLIPS = (
    _UNFILLED,
    (re.compile(r"\{[^{}]*(,|\.\.)"), "has braces, which only a shell expands; write [01], or a group for each"),
    _SEVERAL,
    (re.compile(r":/|:(ro|[rwm]{1,3})$"), "is read as one path, not as by Docker; use mountPath and permissions"),
    (re.compile(r"\[\^?\[:"), "has a named class, which globs here lack; write a range such as [0-9] or [a-z]"),
    (
        re.compile(r"\\[dw]|[\]*]\+|\]\{|\||\$$|[?*+@!]\("),
        "is a glob, not a regular expression; use *, ? and [0-9], or a group for each alternative",
    ),
    (re.compile(r"\\"), "has a backslash, which only escapes; double it if the name has one, as udev's \\x20 does"),
    (re.compile(r"\*\*"), "has **, which is the same as * and stays in one directory; name each level, as in /*/*"),
    (
        re.compile(r"\[[^\]\[]*((?<![-\d])\d\d+-\d|\d-\d\d+(?![-\d]))"),
        "has [...], which is one character; for 10 to 15, write 1[0-5]",
    ),
    _PASTED,
)
_MOUNT_PATH_SLIPS = (
    _UNFILLED,
    (re.compile(r"[*?\[]"), "is no glob; end it with '/' to keep each match's own name"),
    _PASTED,
)
_SERIAL_SLIPS = (
    _UNFILLED,
    (re.compile(r"[*?]|\[[^\]\[]*\]"), "is compared as exact text, not as a glob; give an item for each serial"),
    (re.compile(r"[,|]"), "is read as one serial; give an item for each serial"),
    _PASTED,
)


def _first_slip(key: str, text: str, slips: Sequence[tuple[re.Pattern[str], str]]) -> Iterator[Slip]:
    meant_literally = _ESCAPED.sub("_", text[:4096])
    if problem := next((problem for pattern, problem in slips if pattern.search(meant_literally)), None):
        yield "warning", (key,), f"{text!r:.100} {problem}"


def in_path(selector: PathSelector) -> Iterator[Slip]:
    if any(found[0].startswith("[!") for found in _SET.finditer(_ESCAPED.sub("_", selector.path))):
        problem = "has [!...], which matches what a shell would leave out; write [^...], or [\\!...] for a '!'"
        yield "error", ("path",), f"{selector.path!r:.100} {problem}"
    yield from _first_slip("path", selector.path, _PATH_SLIPS)
    yield from _first_slip("mountPath", selector.mount_path or "", _MOUNT_PATH_SLIPS)
    if advice := selector.idle_restriction:
        yield "warning", ("readOnly" if selector.read_only else "permissions",), f"it stays writable: {advice}"


def in_hardware(selector: HardwareSelector) -> Iterator[Slip]:
    yield from _first_slip("mountPath", selector.mount_path or "", _MOUNT_PATH_SLIPS)
    if isinstance(selector, UsbSelector):
        yield from _first_slip("serial", selector.serial or "", _SERIAL_SLIPS)


def in_group(group: Group) -> Iterator[Slip]:
    if not (group.paths or group.usb or group.pci):
        fix = "give it paths, usb or pci, or remove its '-' if its keys belong to the group before or after"
        yield "warning", (), f"this group selects nothing; {fix}"
    if group.count == 0:
        fix = "remove the group to offer nothing, or say how many containers may share a device"
        yield "warning", ("count",), f"0 is read as 1, not as none or unlimited; {fix}"
    if len(group.paths) == 1 and group.paths[0].limit > 1:
        fix = "narrow the path to offer fewer devices, or set the group's count to share them"
        yield "warning", ("paths", 0, "limit"), f"does nothing in a group of one path; {fix}"
    for key, selectors in ("usb", group.usb), ("pci", group.pci):
        for index, (before, selector) in enumerate(pairwise(selectors), 1):
            if problem := _split_selector(before, selector):
                yield "warning", (key, index), problem


def _split_selector(before: HardwareSelector, selector: HardwareSelector) -> str | None:
    """Recognises a selector that was meant to narrow the one before, and adds to it instead."""
    first, second = before.criteria, selector.criteria
    own = " and ".join(key for key in second if key not in first)
    taken = " and ".join(f"{key} {value:.64}" for key, value in first.items())
    start = (
        f"{own} is in an item of its own, so it does not narrow the item before, and every device with {taken} matches"
    )
    if first.keys().isdisjoint(second):
        return f"{start}; remove this '-' to join them or, if both are meant, give each its vendor"
    if first.items() < second.items() and all(
        getattr(before, key, None) == getattr(selector, key, None) for key in ("node", "interface", "mount_path")
    ):
        return f"{start}; remove the item before"
    return None


def in_section(section: DeviceSection) -> Iterator[Slip]:
    if not section.groups:
        yield "warning", (), f"{section.name} has no groups; add one, as in groups: [{{paths: [/dev/fuse]}}]"
