"""Tells IDs that share a device on purpose from a plugin that gives the wrong one. No I/O.

On the wire the two can be the same, so there are three verdicts: proof of a mistake, a sign of purpose, and neither.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from posixpath import basename

from kubeplug.check.scenario import some

# Nodes that any number of containers may open.
_MADE_FOR_SHARING = (
    *("/dev/fuse", "/dev/kvm", "/dev/net/tun", "/dev/vhost-*", "/dev/vsock", "/dev/uinput", "/dev/vfio/vfio"),
    *("/dev/kfd", "/dev/dxg", "/dev/dri", "/dev/nvidia-uvm*", "/dev/nvidia-modeset", "/dev/*ctl", "/dev/*control"),
    *("/dev/infiniband*", "/dev/snd*", "/dev/sgx*", "/dev/sev", "/dev/tpmrm*", "/dev/*random", "/dev/dma_heap*"),
)
_SAYS_SHARED = re.compile(r"::\d+$|shar(e|ing)|replica|slice|slicing|slot|fuse|vgpu", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)[-_:.#]+\d+")
_MOST_ALIKE = 16
"""With more IDs than this behind one answer, they are taken for replicas."""


@dataclass(frozen=True)
class Contents:
    """What a container gets."""

    nodes: frozenset[str]
    rest: frozenset[str] = frozenset()
    """Mounts, variables, annotations and hooks."""

    def __bool__(self) -> bool:
        return bool(self.nodes or self.rest)

    def __str__(self) -> str:
        return some(sorted(self.nodes) or sorted(self.rest))

    @property
    def device(self) -> "Contents":
        """The part that says which device it is."""
        return Contents(self.nodes) if self.nodes else self

    @property
    def items(self) -> frozenset[str]:
        """Each node, and each item of a variable that is a list."""
        pairs = (text.partition("=") for text in self.rest)
        return self.nodes.union(f"{name}={item}" for name, _, value in pairs for item in value.split(","))

    def names(self, word: str) -> bool:
        texts = [*map(basename, self.nodes), *(text.partition("=")[2] or basename(text) for text in self.rest)]
        return any(_has_word(text, word) for text in texts)


def _has_word(text: str, word: str) -> bool:
    return bool(word.strip("0123456789")) and bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text))


@dataclass(frozen=True)
class Answers:
    """Those of one resource or driver, each for one device."""

    subject: str
    by_id: Mapping[str, Contents]
    shared: bool | None = None
    """What the user has said."""
    numa_nodes: Mapping[str, frozenset[int]] = field(default_factory=dict)
    together: Contents | None = None
    """For several of the IDs at once."""

    def mistakes(self) -> Iterator[str]:
        if self.shared:
            return
        for ids, contents in [*self._alike(lambda one: one), *self._alike(lambda one: Contents(one.nodes))]:
            if proof := self._proof(ids, contents):
                yield f"{self.subject}: {some(ids)} all give {contents}, {proof}"
                return

    def doubts(self) -> Iterator[str]:
        for ids, contents in self._alike(lambda one: one.device):
            if self.shared is None and len(ids) == len(self.by_id) and not self._on_purpose(ids, contents):
                yield (
                    f"{some(ids)} all give {contents}, so pods share it; say whether that is meant, "
                    f"with --shared {self.subject} or --exclusive {self.subject}"
                )

    @property
    def summary(self) -> str:
        different = len(set(self.by_id.values()))
        if different == len(self.by_id):
            return f"{different} devices, each with its own answer"
        return f"{len(self.by_id)} IDs share {'one device' if different == 1 else f'{different} devices'}"

    def _alike(self, view: Callable[[Contents], Contents]) -> list[tuple[list[str], Contents]]:
        groups: defaultdict[Contents, list[str]] = defaultdict(list)
        for id, contents in self.by_id.items():
            groups[view(contents)].append(id)
        return [(ids, contents) for contents, ids in groups.items() if contents and len(ids) > 1]

    def _proof(self, ids: Sequence[str], contents: Contents) -> str:
        devices = [re.sub(r"::\d+$", "", id) for id in ids]
        for owner in filter(contents.names, devices):
            if not all(_has_word(device, owner) for device in devices):  # As `gpu` is in `gpu-1`.
                return f"which is {some([owner])}'s"
        identical = len({self.by_id[id] for id in ids}) == 1
        if self.together and len(ids) == len(self.by_id):
            alone, together = (self.by_id[ids[0]].items, self.together.items)
            if not identical:
                alone, together = contents.nodes, self.together.nodes
            if together > alone:
                return f"although several at once also give {some(sorted(together - alone))}"
        if identical and len({self.numa_nodes[id] for id in ids if self.numa_nodes.get(id)}) > 1:
            return "although they are on different NUMA nodes"
        if self.shared is False and (identical or not _made_for_sharing(contents)):
            return "and --exclusive says that each is a device of its own"
        return ""

    def _on_purpose(self, ids: Sequence[str], contents: Contents) -> bool:
        stems = {found[1] if (found := _NUMBERED.fullmatch(id)) else id for id in ids}
        return (
            _made_for_sharing(contents)
            or len(ids) > _MOST_ALIKE
            or bool(_SAYS_SHARED.search(self.subject))
            or all(map(_SAYS_SHARED.search, ids))
            or (len(stems) == 1 and contents.names(*stems))
        )


def _made_for_sharing(contents: Contents) -> bool:
    return bool(contents.nodes) and all(any(fnmatchcase(n, glob) for glob in _MADE_FOR_SHARING) for n in contents.nodes)


def swaps(before: Mapping[str, Contents], after: Mapping[str, Contents]) -> Iterator[str]:
    """The IDs that now give what another one gave."""
    owners = {contents.device: id for id, contents in before.items()}
    for id, contents in after.items():
        if id in before and contents.device != before[id].device and contents.device in owners:
            yield f"{id} gave {before[id]}, and then {owners[contents.device]}'s {contents}"
