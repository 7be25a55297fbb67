"""The search for devices that satisfy all of a pod's requests at once.

It tries requests and devices in Kubernetes' order, and so comes to the same answer. It skips only what cannot succeed.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from kubeplug.scheduling.claims import Constraint, applies
from kubeplug.scheduling.devices import DeviceKey, PublishedDevice
from kubeplug.scheduling.options import Failure, Option
from kubeplug.scheduling.usage import Usage, Use

MOST_STEPS = 250_000
"""How often a search may try a device."""
MOST_RESULTS = 32
"""Of one claim. The API server stores no more."""

_STEPS_BETWEEN_PAUSES = 200

_Moves = Generator["_Moves | None", None, None]
"""Makes one choice after another, and yields the moves that follow from each. None only counts a step."""


class GaveUp(Exception):
    """`MOST_STEPS` have been taken."""


class Aborted(Exception):
    """The search has come to something at which Kubernetes tries nothing else."""

    def __init__(self, option: Option, cause: Failure | Constraint, device: PublishedDevice) -> None:
        self.option, self.cause, self.device = option, cause, device


@dataclass(eq=False)
class Rule:
    """A constraint of one claim, with the values of the devices that have been picked."""

    constraint: Constraint
    claim: int
    values: list[Hashable] = field(default_factory=list)
    _known: dict[PublishedDevice, Hashable] = field(default_factory=dict)

    def covers(self, option: Option) -> bool:
        return self.claim == option.claim and applies(self.constraint.requests, option.request)

    def value(self, device: PublishedDevice) -> Hashable:
        """With its type, since the string "1" is not the number 1. None if the device lacks the attribute."""
        if device not in self._known:
            typed = device.typed_attribute(self.constraint.attribute)
            self._known[device] = next(((kind, str(value)) for kind, value in typed.items()), None)
        return self._known[device]

    def admits(self, device: PublishedDevice) -> bool:
        if (value := self.value(device)) is None:
            return False
        if self.constraint.match_attribute:
            return not self.values or value == self.values[0]
        return value not in self.values

    def most(self, uses: Sequence[Use]) -> int:
        """How many of these devices it could let one request have."""
        sizes = Counter(value for use in uses if (value := self.value(use.device)) is not None)
        return max(sizes.values(), default=0) if self.constraint.match_attribute else len(sizes)


class Search:
    """`groups` has the options of each request. One object runs once."""

    def __init__(self, groups: Sequence[Sequence[Option]], rules: Sequence[Rule], usage: Usage, steps: int) -> None:
        self.steps_left = steps
        self.furthest = 0
        """The last of the groups that it came to."""
        self.picks: list[tuple[Option, Use]] = []
        self._groups, self._usage = groups, usage
        self._rules = {option: [rule for rule in rules if rule.covers(option)] for group in groups for option in group}
        self._results: Counter[int] = Counter()
        self._kinds: dict[DeviceKey, int] = {}
        self._buckets: dict[Option, dict[Hashable, list[Use]]] = {}

    def run(self) -> Generator[None, None, list[tuple[Option, Use]] | None]:
        """Pauses often. Leaves the usage as it was. Raises `GaveUp` and `Aborted`."""
        viable = []
        for index, group in enumerate(self._groups):
            viable.append([option for option in group if self._is_viable(option)])
            if not viable[-1]:
                self.furthest = index
                return None
            yield
        self._groups = viable
        yield from self._sort_into_kinds()
        stack = [self._choose_option(0)]
        try:
            while stack and self.furthest < len(viable):
                try:
                    if following := next(stack[-1]):
                        stack.append(following)
                except StopIteration:
                    stack.pop()
                    continue
                self.steps_left -= 1
                if self.steps_left < 0:
                    raise GaveUp
                if not self.steps_left % _STEPS_BETWEEN_PAUSES:
                    yield
            return list(self.picks) if stack else None
        finally:
            while self.picks:
                self._drop()

    def _is_viable(self, option: Option) -> bool:
        if option.failures:
            return True
        if option.is_blocked or not 0 < option.count <= min(len(option.candidates), MOST_RESULTS):
            return False
        return option.wants_all or all(rule.most(option.uses) >= option.count for rule in self._rules[option])

    def _sort_into_kinds(self) -> Iterator[None]:
        """Devices of one kind can stand in for each other everywhere, so where one has failed the rest are skipped."""
        traits: defaultdict[DeviceKey, list[Hashable]] = defaultdict(list)
        for option, rules in self._rules.items():
            for index, each in enumerate(option.candidates, 1):
                if not index % _STEPS_BETWEEN_PAUSES:
                    yield
                if isinstance(each, Use):
                    values = tuple(rule.value(each.device) for rule in rules)
                    traits[each.key].append((option, each.shares, each.counters, values, self._usage.state(each.key)))
                else:
                    traits[each.device.key].append(each.device.key)
        kinds: dict[Hashable, int] = {}
        for index, (key, own) in enumerate(traits.items(), 1):
            if not index % _STEPS_BETWEEN_PAUSES:
                yield
            self._kinds[key] = kinds.setdefault(tuple(own), len(kinds))

    def _choose_option(self, group: int) -> _Moves:
        self.furthest = max(self.furthest, group)
        for option in self._groups[group] if group < len(self._groups) else ():
            if self._results[option.claim] + option.count <= MOST_RESULTS:
                yield self._take_all(group, option) if option.wants_all else self._choose(group, option, option.count)
        if group == len(self._groups):
            yield None

    def _take_all(self, group: int, option: Option) -> _Moves:
        before = len(self.picks)
        for use in option.uses:
            yield None
            if self._usage.obstacle(use):
                break
            for rule in self._rules[option]:
                if not rule.admits(use.device):
                    raise Aborted(option, rule.constraint, use.device)
            self._pick(option, use)
        if len(self.picks) - before == option.count:
            yield self._choose_option(group + 1)
        while len(self.picks) > before:
            self._drop()

    def _choose(
        self, group: int, option: Option, count: int, among: Sequence[Use | Failure] | None = None, start: int = 0
    ) -> _Moves:
        """Picks `count` more devices, from `start` on."""
        rules, usage = self._rules[option], self._usage
        # With a failure among the candidates, it matters which of them are looked at.
        match = None if option.failures else next((each for each in rules if each.constraint.match_attribute), None)
        if among is None:
            among = self._bucket(option, match, match.values[0]) if match and match.values else option.candidates
        places: Counter[Hashable] = Counter()
        tried: set[int] = set()
        for index in range(start, len(among) if option.failures else len(among) - count + 1):
            yield None
            if isinstance(use := among[index], Failure):
                if not usage.is_in_use(use.device.key, use.device, option.claim, option.request.admin_access):
                    raise Aborted(option, use, use.device)
                continue
            rest, position = among, index + 1
            if match and not match.values:  # This device decides the value, and the others must come from its bucket.
                places[value := match.value(use.device)] += 1
                rest, position = self._bucket(option, match, value), places[value]
                if len(rest) - position < count - 1:
                    continue
            kind = None if usage.is_picked(use.key) else self._kinds[use.key]
            if kind in tried or usage.obstacle(use) or not all(rule.admits(use.device) for rule in rules):
                continue
            if kind is not None:
                tried.add(kind)
            self._pick(option, use)
            yield (
                self._choose(group, option, count - 1, rest, position) if count > 1 else self._choose_option(group + 1)
            )
            self._drop()

    def _bucket(self, option: Option, rule: Rule, value: Hashable) -> Sequence[Use]:
        if option not in self._buckets:
            self._buckets[option] = defaultdict(list)
            for use in option.uses:
                self._buckets[option][rule.value(use.device)].append(use)
        return self._buckets[option][value]

    def _pick(self, option: Option, use: Use) -> None:
        self.picks.append((option, use))
        self._usage.take(use)
        self._results[option.claim] += 1
        for rule in self._rules[option]:
            rule.values.append(rule.value(use.device))

    def _drop(self) -> None:
        option, use = self.picks.pop()
        self._usage.give_back(use)
        self._results[option.claim] -= 1
        for rule in self._rules[option]:
            rule.values.pop()
