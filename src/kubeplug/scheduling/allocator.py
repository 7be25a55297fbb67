"""Allocates all of a pod's claims together, or says which request or constraint stands in the way."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from kubeplug.cluster.api import Object
from kubeplug.model.quantity import format_quantity
from kubeplug.model.text import name_some
from kubeplug.scheduling.claims import Constraint, DeviceClaim, Request, Unschedulable
from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.scheduling.options import Option, OptionFinder, shortened
from kubeplug.scheduling.search import MOST_RESULTS, MOST_STEPS, Aborted, GaveUp, Rule, Search
from kubeplug.scheduling.taints import written_out
from kubeplug.scheduling.usage import Usage, Use, consumption

_SECONDS_BETWEEN_PAUSES = 0.005


class ConstraintUnmet(Unschedulable):
    """The claims would fit without this constraint."""

    def __init__(self, message: str, constraint: Constraint) -> None:
        super().__init__(message)
        self.constraint = constraint


class SelectorFailed(Unschedulable):
    """A selector fails on a device, at which Kubernetes gives up on the pod."""


class Undecided(Unschedulable):
    """Whether the claims fit is not known: the search took too long, or a selector cannot be evaluated here."""


def allocate(
    requests: Sequence[Request],
    devices: Sequence[PublishedDevice],
    taken: Iterable[Object],
    constraints: Sequence[Constraint] = (),
) -> list[Object]:
    """One claim's `results`, given those of the other claims. Raises `Unschedulable`."""
    return allocate_claims([DeviceClaim(requests, constraints)], devices, taken)[0]


def allocate_claims(
    claims: Sequence[DeviceClaim],
    devices: Sequence[PublishedDevice],
    taken: Iterable[Object],
    unusable_pools: Sequence[str] = (),
) -> list[list[Object]]:
    """The `results` of each of one pod's claims. Raises `Unschedulable`."""
    work = _Allocator(claims, devices, taken, unusable_pools).run()
    while True:
        try:
            next(work)
        except StopIteration as end:
            results: list[list[Object]] = end.value
            return results


async def allocate_claims_in_turns(
    claims: Sequence[DeviceClaim],
    devices: Sequence[PublishedDevice],
    taken: Iterable[Object],
    unusable_pools: Sequence[str] = (),
) -> list[list[Object]]:
    """Like `allocate_claims`, but other tasks run meanwhile. Unlike a thread, it ends as soon as it is cancelled."""
    with closing(_Allocator(claims, devices, taken, unusable_pools).run()) as work:
        while True:
            until = time.thread_time() + _SECONDS_BETWEEN_PAUSES
            try:
                while time.thread_time() < until:
                    next(work)
            except StopIteration as end:
                results: list[list[Object]] = end.value
                return results
            await asyncio.sleep(0)


class _Allocator:
    def __init__(
        self,
        claims: Sequence[DeviceClaim],
        devices: Sequence[PublishedDevice],
        taken: Iterable[Object],
        unusable_pools: Sequence[str],
    ) -> None:
        self._claims, self._unusable_pools = claims, unusable_pools
        self._usage = Usage(devices, taken)
        self._finder = OptionFinder(devices, self._usage)
        self._groups: list[list[Option]] = []
        self._rules = [Rule(each, index) for index, claim in enumerate(claims) for each in claim.constraints]

    def run(self) -> Generator[None, None, list[list[Object]]]:
        for index, claim in enumerate(self._claims):
            groups: defaultdict[str, list[Option]] = defaultdict(list)
            for request in claim.requests:
                groups[request.name.partition("/")[0]].append((yield from self._finder.option(request, index)))
                yield
            self._refuse_at_once(index, list(groups.values()))
            self._groups += groups.values()
        search = Search(self._groups, self._rules, self._usage, MOST_STEPS)
        try:
            picks = yield from search.run()
        except Aborted as error:
            raise self._abort(error) from None
        except GaveUp:
            option = self._groups[search.furthest][0]
            raise Undecided(
                f"{self._lead(option.claim)}the search stopped at its limit of {MOST_STEPS:,} steps, without devices "
                f"for request {_main(option)!r}; ask for fewer devices, or narrow the requests with selectors"
            ) from None
        if picks is None:
            raise (yield from self._blame(search.furthest))
        results: list[list[Object]] = [[] for _ in self._claims]
        for option, use in picks:
            results[option.claim].append(_result(option.request, use))
        return results

    def _refuse_at_once(self, claim: int, groups: Sequence[Sequence[Option]]) -> None:
        """What Kubernetes finds before it searches, also in a subrequest that it would not need."""
        for option in (option for group in groups for option in group if option.wants_all):
            if option.failures:
                raise self._abort(Aborted(option, option.failures[0], option.failures[0].device))
            if self._unusable_pools:
                problem = f"request {option.request.name!r} asks for all, but {self._unusable_pools[0]}"
                raise Unschedulable(self._lead(claim) + problem)
        if (least := sum(min(option.count for option in group) for group in groups)) > MOST_RESULTS:
            problem = f"it needs {least:,} devices, and a claim can have at most {MOST_RESULTS} devices"
            raise Unschedulable(self._lead(claim) + problem)

    def _abort(self, error: Aborted) -> Unschedulable:
        lead, cause = f"{self._lead(error.option.claim)}request {error.option.request.name!r}", error.cause
        if isinstance(cause, Constraint):
            problem = f"asks for all, and the device {error.device.key[2]} breaks the constraint {cause}"
            return ConstraintUnmet(f"{lead} {problem}", cause)
        return (SelectorFailed if cause.is_certain else Undecided)(f"{lead}: {cause.message}")

    def _blame(self, furthest: int) -> Generator[None, None, Unschedulable]:
        """Searches again, first without constraints and then with one more each time, until it fails."""
        steps = MOST_STEPS
        for count in range(len(self._rules) + 1):
            if count < len(self._rules):
                search = Search(self._groups, self._rules[:count], self._usage, steps)
                try:
                    if (yield from search.run()) is not None:
                        steps = search.steps_left
                        continue
                except Aborted as error:
                    if isinstance(error.cause, Constraint):
                        return self._abort(error)
                    steps = search.steps_left  # A constraint that was left out keeps the search from this device.
                    continue
                except GaveUp:
                    break
                furthest = search.furthest
            return self._unmet(self._rules[count - 1], count > 1) if count else self._shortage(furthest)
        return self._shortage(furthest, " under the constraints")

    def _unmet(self, rule: Rule, has_others: bool) -> ConstraintUnmet:
        covered = [option for group in self._groups for option in group if rule.covers(option)]
        uses = list({use.key: use for option in covered for use in option.uses}.values())
        lacking, most = sum(rule.value(use.device) is None for use in uses), rule.most(uses)
        if lacking == len(uses):
            found = f"none of the {len(uses):,} free devices has that attribute"
        else:
            found = f"at most {most:,} share a value" if rule.constraint.match_attribute else f"{most:,} differ in it"
            found = f"of {len(uses):,} free devices, {found}" + (f", and {lacking:,} lack it" if lacking else "")
        needs = ", ".join(f"{option.request.name!r} needs {option.count:,}" for option in covered)
        beside = " beside those before it" if has_others else ""
        problem = f"the constraint {rule.constraint} cannot be met{beside}: {found}; request {needs}"
        return ConstraintUnmet(self._lead(rule.claim) + problem, rule.constraint)

    def _shortage(self, group: int, condition: str = "") -> Unschedulable:
        options = self._groups[group]
        parts = [_findings(option) for option in options]
        if any(not option.is_blocked and 0 < option.count <= len(option.uses) for option in options):
            keys = {use.key[:2] for option in options for use in option.uses}
            rivals = [
                repr(_main(each[0])) + ("" if each[0].claim == options[0].claim else f" of {self._name(each[0].claim)}")
                for each in self._groups[:group]
                if any(use.key[:2] in keys for option in each for use in option.uses)
            ]
            beside = f"beside request {name_some(rivals)}" if rivals else "together"
            parts[-1] += f", but too few of them can be had {beside}{condition}"
        return Unschedulable(self._lead(options[0].claim) + "; ".join([*parts, *self._unusable_pools[:1]]))

    def _name(self, claim: int) -> str:
        return f"the claim {self._claims[claim].name}".rstrip()

    def _lead(self, claim: int) -> str:
        return f"cannot allocate {self._name(claim)}: "


def _main(option: Option) -> str:
    return option.request.name.partition("/")[0]


def _findings(option: Option) -> str:
    counts = {"free": len(option.uses), **option.obstacles}
    name = option.request.device_class
    none = f"no device of the class {name}" if name and option.is_class_empty else "no device that matches"
    found = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count) or none
    notes = [f"`{shortened(text)}` rules out {name_some(names, 3)}" for text, names in option.ruled_out.items()]
    notes += [failure.message for failure in option.failures[:1]]
    needs = "all" if option.wants_all else f"{option.count:,}"
    return f"request {option.request.name!r} needs {needs}, and finds {found}" + "".join(f" ({each})" for each in notes)


def _result(request: Request, use: Use) -> Object:
    device = use.device
    result: Object = {"request": request.name, "driver": device.driver, "pool": device.pool, "device": use.key[2]}
    if request.admin_access:
        result["adminAccess"] = True
    if request.tolerations:
        result["tolerations"] = written_out(request.tolerations)
    if device.is_shareable:
        result["shareID"] = str(uuid.uuid4())
        result["consumedCapacity"] = {
            name: format_quantity(amount, binary=device.body["capacity"][name]["value"].endswith("i"))
            for name, amount in (consumption(request, device) or {}).items()
        }
    return result
