"""Tells IDs that share a device on purpose from a plugin that gives the wrong one. No I/O.

On the wire the two can be the same. So proof of a mistake comes first, and then a sign of purpose. With neither, one
device of several for every ID is a mistake, and the rest is a doubt.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from posixpath import basename

from kubeplug.check import naming
from kubeplug.check.scenario import some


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

    @property
    def values(self) -> list[str]:
        return [_value(text) for text in self.rest]

    def names(self, word: str) -> bool:
        return any(naming.has_word(text, word) for text in (*map(basename, self.nodes), *self.values))


def _value(text: str) -> str:
    """A variable's value, or a path's last part."""
    return text.partition("=")[2] or basename(text)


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
    like: Callable[[str], Set[str]] = lambda path: set()
    """The host's other paths that differ from one only in its number."""

    def mistakes(self) -> Iterator[str]:
        if not self.shared and (mistake := next(self._mistakes(), "")):
            yield f"{self.subject}: {mistake}"

    def doubts(self) -> Iterator[str]:
        device, *others = {contents.device for contents in self.by_id.values()}
        is_explained = self._is_on_purpose or (self._looks_like_slots and not any(self._passed_over()))
        if self.shared is None and device and not others and not is_explained:
            yield (
                f"{some(self.by_id)} all give {device}, so pods share it; say whether that is meant, "
                f"with --shared {self.subject} or --exclusive {self.subject}"
            )

    @property
    def summary(self) -> str:
        different = len(set(self.by_id.values()))
        if different == len(self.by_id):
            return f"{different} devices, each with its own answer"
        return f"{len(self.by_id)} IDs share {'one device' if different == 1 else f'{different} devices'}"

    def _mistakes(self) -> Iterator[str]:
        """The surest first."""
        for ids, contents in [*self._alike(lambda one: one), *self._alike(lambda one: Contents(one.nodes))]:
            if proof := self._proof(ids, contents):
                yield f"{some(ids)} all give {contents}, {proof}"
        common, all_give = self._common, f"{some(self.by_id)} all give"
        for text in sorted(common.nodes | common.rest):
            if owner := _owner(list(self.by_id), _value(text).__eq__):
                yield f"{all_give} {text}, which is {some([owner])}'s"
        if self._is_on_purpose or naming.are_slots(self.by_id):
            return
        advice = f"if that is meant, pass --shared {self.subject}"
        for path, others in self._passed_over():
            yield f"{all_give} {path}, and none gives {some(sorted(others))}; {advice}"
        is_identical = len(set(self.by_id.values())) == 1
        could_be_cards = not naming.are_hashes(self.by_id) and not naming.are_too_many(self.by_id)
        if is_identical and could_be_cards and naming.is_one_of_several(common.nodes, common.values):
            yield f"{all_give} {common}, and no name says that pods are to share it; {advice}"

    def _passed_over(self) -> Iterator[tuple[str, Set[str]]]:
        """A path that all get, where the host has one like it for each ID. A mount counts only without nodes."""
        common, answers = self._common, self.by_id.values()
        if all(one.nodes == common.nodes for one in answers):
            mounts = [text for text in common.rest if naming.is_one_of_several((), [text])]
            given = common.nodes.union(*(one.rest for one in answers))
            for path in sorted(common.nodes or mounts):
                if len(others := self.like(path)) == len(answers) - 1 and not others & given:
                    yield path, others

    @property
    def _common(self) -> Contents:
        """What is in every answer."""
        answers = self.by_id.values()
        return Contents(
            frozenset.intersection(*(one.nodes for one in answers)),
            frozenset.intersection(*(one.rest for one in answers)),
        )

    @property
    def _is_on_purpose(self) -> bool:
        common = self._common
        return (
            naming.says_shared(self.subject, common.nodes)
            or naming.is_named_after(self.subject, common.nodes)
            or naming.are_replicas(self.by_id, common.nodes, common.values)
        )

    @property
    def _looks_like_slots(self) -> bool:
        """Only a guess, which the host's own nodes outweigh."""
        return naming.are_slots(self.by_id) or naming.are_too_many(self.by_id)

    def _alike(self, view: Callable[[Contents], Contents]) -> list[tuple[list[str], Contents]]:
        groups: defaultdict[Contents, list[str]] = defaultdict(list)
        for id, contents in self.by_id.items():
            groups[view(contents)].append(id)
        return [(ids, contents) for contents, ids in groups.items() if contents and len(ids) > 1]

    def _proof(self, ids: Sequence[str], contents: Contents) -> str:
        if owner := _owner(ids, contents.names):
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
        is_for_all = naming.are_made_for_sharing(contents.nodes)
        if identical and not is_for_all and len({naming.device_of(id) for id in ids}.difference(ids)) > 1:
            return "although they are replicas of different devices"
        if self.shared is False and (identical or not is_for_all):
            return "and --exclusive says that each is a device of its own"
        return ""


def _owner(ids: Sequence[str], is_named: Callable[[str], bool]) -> str:
    """The one of these devices that is named, unless the others are named after it, as `gpu-1` is after `gpu`."""
    devices = [device for device in map(naming.device_of, ids) if not device.isdecimal()]
    owners = filter(is_named, devices)
    return next((owner for owner in owners if not all(naming.has_word(device, owner) for device in devices)), "")


def swaps(before: Mapping[str, Contents], after: Mapping[str, Contents]) -> Iterator[str]:
    """The IDs that now give what another one gave."""
    owners = {contents.device: id for id, contents in before.items()}
    for id, contents in after.items():
        if id in before and contents.device != before[id].device and contents.device in owners:
            yield f"{id} gave {before[id]}, and then {owners[contents.device]}'s {contents}"
