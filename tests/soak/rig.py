"""Runs the steps, and after each one checks the invariants."""

import asyncio
import inspect
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, cycle

from kubeplug.daemon.control import ask_instances
from kubeplug.errors import KubeplugError
from kubeplug.node.runtime.cdi import CdiError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.running import change_cordon
from tests.soak import invariants
from tests.soak.families import FAMILIES, Cards, Config, Sticks
from tests.soak.faults import DISK_KINDS, KINDS, NEWER_KINDS
from tests.soak.invariants import Trace, Violation
from tests.soak.ledger import Ledger
from tests.soak.plugin import Plugin
from tests.soak.schedule import steps
from tests.support.revisions import TODAY, install

FIRST_RELEASE = "8f07c33e252d701963bbb04b1be8b8bb87290a54"
_MOST_PODS = 4
_STEPS_BETWEEN_RESTS = 40


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int = 1
    faults: int = 100
    api: str = "device-plugin"
    target: str = "embedded"
    kubelet_version: str = "1.37"
    real_api_server: bool = False
    first_release: bool = False
    skip: tuple[str, ...] = ()
    patience: float = 45.0
    sabotage: str = ""

    @property
    def kinds(self):
        skipped = *self.skip, *(NEWER_KINDS if self.first_release else ())
        return [k for k in KINDS.values() if k.name not in skipped and (self.api == "dra" or not k.dra_only)]

    @property
    def families(self):
        if self.sabotage:  # The soak's own driver does that, and more drivers would only take longer.
            return [Sticks, Cards]
        return [family for family in FAMILIES if family.is_in_first_release or not self.first_release]

    @property
    def needs_disk(self):
        return any(kind.name in DISK_KINDS for kind in self.kinds)


class Rig:
    def __init__(self, target):
        self.target, self.options, self.directory = target, target.options, target.directory
        self.families = [family(target.machine) for family in self.options.families]
        self.cards = self.families[-1]
        self.plugin = Plugin(self.directory, self._launch)
        self.renumbered = None
        """The family whose numbers this step changes. A runtime would race with that, so none of its pods starts."""
        self.is_behind = True
        """Whether the plugin may not have seen the last edit or replug."""
        self.step = "the start"
        self.injected = 0
        self.survived = Counter()
        """By kind, the faults after which every invariant held."""
        self.counts = Counter()
        """How much there was to check."""
        self.pods_run = 0
        self.slowest = 0.0, ""
        self.longest_life = 0, {}, {}
        """Of one process: the faults, and its vitals after the warm-up and last."""
        self.diagnosis = ""
        self._names = (f"soak-{number}" for number in count(1))
        self._wanted, self._restarting, self._offers, self._probed = {}, {}, {}, {}
        self._turns = cycle(self.families)
        self._trace = Trace()

    @cached_property
    def first_release(self):
        (directory := self.directory / "first-release").mkdir()
        return install(FIRST_RELEASE, directory)

    @property
    def holders(self):
        return [holder for name, holder in self.ledger.holders.items() if name in self._wanted]

    def _launch(self, env, revision, config):
        revision = revision or (self.first_release if self.options.first_release else TODAY)
        return self.target.launch(self.target.command(revision, config or self.config.path), env)

    async def run(self, on_step=lambda: None):
        """Raises `Violation`."""
        async with AsyncExitStack() as stack:
            self._trace_file = stack.enter_context((self.directory / "trace").open("a+"))
            await self.target.enter(stack)
            own = {"directory": self.directory, "cdi_directory": self.target.flags["cdi-dir"]}
            own = {name: str(path) for name, path in own.items()} | {"sabotage": self.options.sabotage}
            self.config = Config(self.directory / "config.json", self.families, self.options.api, own)
            self.ledger = Ledger(self.config, self.counts)
            self.target.machine.on_arrival = self.ledger.note_arrival
            self._paths = KubeletPaths.under(self.target.root)
            stack.push_async_callback(self.plugin.close)
            self.plugin.start()
            try:
                await self._run_steps(on_step)
            except Violation:
                self.diagnosis = f"{await self.target.diagnosis()}\n\n{await self._describe()}"
                raise

    async def _run_steps(self, on_step):
        await self._come_to_rest()
        await self._recover()
        self._at_rest = self.plugin.current.baselines["cold"] = await self._steady_vitals()
        for step in steps(self.options.seed, self.options.kinds, self.options.faults):
            self.step = step
            self.injected += len(step.faults)
            await self._inject(step)
            healed = time.monotonic()
            await self._recover()
            self.slowest = max(self.slowest, (time.monotonic() - healed, str(step)))
            self.plugin.current.faults_survived += len(step.faults)
            if step.number % _STEPS_BETWEEN_RESTS == 0 or self.injected == self.options.faults:
                await self._check_flat()
            self.survived.update(kind.name for kind, _ in step.faults)
            on_step()
        if problem := self.plugin.current.problem():
            raise Violation("alive", problem)

    async def _describe(self):
        lines = [f"{family}: {self.config.settings[family]}" for family in self.families]
        for unit in self.target.machine.units:
            state = "absent" if not unit.is_present else "healthy" if unit.is_healthy else "sick"
            lines.append(f"{unit}: {unit.plug.paths[0]}, {state}")
        for holder in self.holders:
            api, _ = self._wanted[holder.name]
            lines.append(f"{holder.name} ({api}) was granted {holder.shares} at {sorted(holder.paths)}")
        return "\n".join([*lines, *map(str, self.ledger.cordons.values())])

    # What faults use.

    async def pause(self, rng):
        """Mostly milliseconds, which is where races are. Now and then long enough for the driver's deadlines."""
        seconds = 0.35 if rng.random() < 0.01 else rng.choice((0, 0.001, 0.004, 0.015)) * self.target.pace
        await asyncio.sleep(seconds * rng.uniform(0.8, 1.2))

    def pick_held(self, families, rng):
        """Prefers a family that a pod holds something of. It draws the same numbers whichever pods have survived."""
        order = rng.sample(families, len(families))
        return next((family for family in order if any(family in each.widths for each in self.holders)), order[0])

    def configure(self, settings):
        self.config.change(settings)
        self.is_behind = True

    async def command(self, **request):
        try:
            return await asyncio.to_thread(change_cordon, self._paths, request)
        except KubeplugError as error:
            raise Violation("alive", f"{request} failed: {error}") from error

    async def restart_container(self, holder):
        self._restarting[holder.name] = holder.start
        await self.target.restart_container(holder.name)

    async def drain(self):
        for name in list(self._wanted):
            await self._delete(name)
        await self._wait_for_departures()

    async def admit_one_of_each(self, families):
        async def admitted(api):
            asked = {family: 1 for family in families if self.config.settings[family].api == api}
            offers = await self.target.offers()
            if not all(offers[self.config.offered_as(family)].free for family in asked):
                return f"the node offers only {dict(offers)}"
            if asked and (name := await self._try_pod(api, asked)) not in self.ledger.holders:
                await self._delete(name)
                return f"a pod that asked for {asked} does not start"
            return None

        for api in "device-plugin", "dra":
            await self._eventually("allocatable", partial(admitted, api))

    async def catch_up(self):
        """Waits until the plugin has seen the present config and machine. This is all that its own word is used for."""
        await self._eventually("alive", self.plugin.supervise)
        await self._eventually("allocatable", self._not_seen)
        self.is_behind = False

    async def _not_seen(self):
        if self.plugin.current.edit != self.config.edit:
            return "the config has not been applied"
        if self.options.first_release:  # It cannot be asked.
            return None
        try:
            devices = (await asyncio.to_thread(ask_instances, self._paths, {"command": "status"}))[0].reply["devices"]
        except (KubeplugError, KeyError) as error:
            return f"status fails: {error}"
        present = [each for each in devices if each["state"] != "gone"]
        self.ids = {}
        for family, setting in self.config.settings.items():
            for unit in (unit for unit in family.selected(setting) if unit.is_present):
                if not (found := next((each for each in present if self._shows(each, unit, setting)), None)):
                    return f"it has not found {unit} at {unit.plug.paths[0]} under {setting}"
                self.ids[unit] = found["id"]
                present.remove(found)
        return f"it still lists {present[0]}" if present else None

    def _shows(self, device, unit, setting):
        return (
            (device["api"], device["resource"], device["replicas"])
            == (*self.config.offered_as(unit.family), setting.width)
            and unit.name in " ".join(device["hardware"] or [device["id"]])
            and unit.plug in self.target.machine.behind(self.target.machine.minors_at(device["nodes"]), "")
        )

    # A step.

    async def _inject(self, step):
        rng = random.Random(step.seed)
        family = self.pick_held([family for family in self.families if family.can_renumber], rng)
        self.renumbered = family if any(kind.renumbers for kind, _ in step.faults) else None
        async with AsyncExitStack() as faults:
            for index, (kind, seed) in enumerate(step.faults):
                if index == rng.randrange(len(step.faults)):  # So that a fault can hit a call in flight.
                    await self._churn(random.Random(seed + 1))
                await faults.enter_async_context(kind.inject(self, random.Random(seed)))
                await self.pause(rng)
            await self._churn(rng)
            await self.pause(rng)

    async def _churn(self, rng):
        """Pods ask for what was free before the step. It draws the same numbers whichever pods have survived."""
        leaves, which, force, comes, size = (rng.random() for _ in range(5))
        order = rng.sample(self.families, len(self.families))
        if self._wanted and (leaves < 0.25 or len(self._wanted) >= _MOST_PODS):
            await self._delete(list(self._wanted)[int(which * len(self._wanted))], force < 0.3)
        families = [family for family in order if family in self._offers and family is not self.renumbered]
        if comes < 0.7 and families:
            api = self._offers[families[0]][0]
            families = [family for family in families if self._offers[family][0] == api][: 1 + int(size * 3)]
            await self._create(api, dict.fromkeys(families, 1), [self._offers[family][1] for family in families])

    async def _create(self, api, asked, resources):
        self._wanted[name := next(self._names)] = api, asked
        await self.target.create_pod(name, api, dict(zip(resources, asked.values(), strict=True)))
        return name

    async def _try_pod(self, api, asked):
        name = await self._create(api, asked, [self.config.offered_as(family)[1] for family in asked])
        deadline = time.monotonic() + self.target.probe_patience
        while not (pod := (await self._look())[name]).start and not pod.is_stuck and time.monotonic() < deadline:
            await self.target.changed()
        return name

    async def _delete(self, name, force=False):
        await self._look()  # What it got is judged, however briefly it ran.
        del self._wanted[name]
        await self.target.delete_pod(name, force)

    async def _recover(self):
        await self._eventually("alive", self.plugin.supervise)
        if self.is_behind:
            await self.catch_up()
        await self._eventually("allocatable", self._too_few_listed)
        await self._give_up_on_stragglers()
        self.config.forget_earlier()
        await self._eventually("cdi", self._unresolved)
        self._turn = next(self._turns)
        await self._eventually("allocatable", self._probe)

    async def _too_few_listed(self):
        await self._look()
        offers = await self.target.offers()
        # A pod that has not started may hold some of its devices already. The probe comes after its deletion.
        unsure = {
            family for name, (_, asked) in self._wanted.items() if name not in self.ledger.holders for family in asked
        }
        for family in (family for family in self.families if family not in unsure):
            if (offer := offers[self.config.offered_as(family)]).healthy < sum(
                (owed := self.ledger.owed(family)).values()
            ):
                return f"of {self.config.offered_as(family)}, the node has {offer}, and not {owed}"
        return None

    async def _give_up_on_stragglers(self):
        """A pod that met a fault may fail, or wait for the kubelet's next try."""

        def is_running(name):
            return pods[name].start > self._restarting.get(name, 0)

        deadline = time.monotonic() + self.target.pod_patience
        pods = await self._look()
        while time.monotonic() < deadline and not all(is_running(n) or pods[n].has_failed for n in self._wanted):
            await self.target.changed()
            pods = await self._look()
        for name in [name for name in self._wanted if not is_running(name)]:
            await self._delete(name)
        self._restarting.clear()
        await self._wait_for_departures()

    async def _wait_for_departures(self):
        async def lingering():
            if names := sorted((await self._look()).keys() - self._wanted.keys()):
                return f"{', '.join(names)} cannot end"
            return self._trace.missing_release(set(map(self.target.claim_of, self._wanted)))

        await self._eventually("released", lingering)

    async def _probe(self):
        """A list proves little, so pods take all that the node calls free. `exclusive` tells if that is too much."""
        await self._look()
        offers, offered_as = await self.target.offers(), self.config.offered_as
        if strays := [key for key in offers.keys() - map(offered_as, self.families) if offers[key].free]:
            return f"the node still offers {strays}"
        free = {family: offers[offered_as(family)].free for family in self.families}
        states, due = {}, []
        for family in self.families:
            if free[family] < sum((owed := self.ledger.owed(family)).values()):
                return f"of {offered_as(family)}, {free[family]} are free, and not {owed}"
            # A family that has not changed, and has just what is owed, waits for its turn.
            states[family] = self.config.settings[family], [unit.plug for unit in self.ledger.usable(family)]
            is_plain = free[family] == sum(owed.values()) and states[family] == self._probed.get(family)
            due += [family] if free[family] and (family is self._turn or not is_plain) else []
        for api in "device-plugin", "dra":
            asked = {family: free[family] for family in due if offered_as(family)[0] == api}
            if asked and (problem := await self._wrong_grant(api, asked)):
                return problem
        self._probed, self._offers = states, {family: offered_as(family) for family in self.families if free[family]}
        self.counts["checks while a device was withheld"] += any(
            offers[offered_as(family)].healthy < len(plugs) * setting.width
            for family, (setting, plugs) in states.items()
        )
        return None

    async def _wrong_grant(self, api, asked):
        name = await self._try_pod(api, asked)
        shares = self.ledger.holders[name].shares if name in self.ledger.holders else {}
        await self._delete(name)
        await self._wait_for_departures()
        for family, number in asked.items():
            got, owed = {unit for unit in shares if unit.family is family}, self.ledger.owed(family)
            is_enough = number <= len(got) * self.config.settings[family].width
            if not (is_enough and owed.keys() <= got <= set(self.ledger.usable(family))):
                return f"a pod that asked for {number} of {self.config.offered_as(family)} got {got}, not {owed}"
        return None

    def _unresolved(self):
        """A claim's CDI names must give a restarted container its units, or after a replug at least nobody else's."""
        holders = [holder for holder in self.holders if self._wanted[holder.name][0] == "dra"]
        names = self.target.cdi_names() if holders else {}
        for holder in holders:
            try:
                plugs = self.target.behind_names(names.get(self.target.claim_of(holder.name), []))
            except CdiError as error:
                if not holder.has_dead_node and holder.minors.isdisjoint(self.target.machine.removed_minors):
                    return f"{holder.name}: {error}"
                continue
            if plugs != holder.plugs and not holder.has_dead_node:
                return f"{holder.name}'s CDI names give {[plug.unit for plug in plugs]}, not {holder.live}"
            if problem := self.ledger.clash(holder, plugs):
                return problem
        return None

    async def _look(self):
        """Checks what must hold at every moment."""
        self.plugin.supervise()
        pods = await self.target.pods()
        running = {name: pod for name, pod in pods.items() if pod.start and name in self._wanted}
        self.ledger.keep_only(running)
        for name, pod in running.items():
            api, asked = self._wanted[name]
            if name not in self.ledger.holders:
                self.pods_run += 1
                self.counts[f"grants compared under {pod.api or api}"] += len(asked)
            elif pod.start == self.ledger.holders[name].start:
                continue
            self.ledger.note_start(name, pod.start, pod.plugs, asked)
            self.ledger.holders[name].minors = pod.minors
        for problem in filter(None, map(self._trace.add, self._trace_file.readlines())):
            raise Violation("exclusive", problem)
        return pods

    # Leaks.

    async def _steady_vitals(self):
        """Waits for a moment at which nothing is being opened or closed."""
        before, vitals = {}, await self.plugin.vitals()
        while any(before.get(name) != vitals[name] for name in ("descriptors", "threads", "tasks")):
            await asyncio.sleep(0.1)
            before, vitals = vitals, await self.plugin.vitals()
        return vitals

    async def _come_to_rest(self):
        """What a process has open depends on its pods and its config, so this returns to those of the start.

        A device plugin's resource stays registered once it has been served, and code stays loaded, so each process is
        first shown every resource and both APIs.
        """
        await self.drain()
        await self._eventually("alive", self.plugin.supervise)
        first, tour = self.config.first, []
        may_change = any(kind.edits_config for kind in self.options.kinds) and not self.options.sabotage
        if may_change and not self.plugin.current.baselines:
            plain = {family: replace(setting, api="device-plugin") for family, setting in first.items()}
            renamed = {family: family.renamed(setting) for family, setting in plain.items()}
            tour = [renamed, plain, {family: replace(setting, api="dra") for family, setting in first.items()}]
        for settings in *tour, first:
            if settings != self.config.settings:
                self.configure(settings)
                await self.catch_up()
                await self._eventually("allocatable", self._too_few_listed)

    async def _check_flat(self):
        await self._come_to_rest()
        instance = self.plugin.current
        baselines, deadline = instance.baselines, time.monotonic() + self.options.patience
        while True:
            vitals = await self.plugin.vitals()
            if baselines.get("warm", vitals)["modules"] != vitals["modules"]:  # Imports are no leak, and they end.
                del baselines["warm"]
            cold = baselines.setdefault("cold", vitals)
            if not (grown := invariants.growth(vitals, self._at_rest, cold, baselines.get("warm"))):
                break
            if time.monotonic() > deadline:
                raise Violation(grown[0], f"{grown[1]}{invariants.newly_open(vitals, self._at_rest)}")
            await asyncio.sleep(0.25)
        if instance.faults_survived >= invariants.WARM_UP:
            baselines.setdefault("warm", vitals)
        if instance.faults_survived > self.longest_life[0]:
            self.longest_life = instance.faults_survived, baselines.get("warm", cold), vitals

    def _deadline(self, invariant):
        """A short patience is meant neither for Python's start nor for what a sabotage leaves intact."""
        starting = invariant == "alive" or (invariant == "allocatable" and not self.injected)
        spared = starting or self.options.sabotage.replace("withholding", "allocatable") not in ("", invariant)
        return time.monotonic() + max(self.options.patience, Options.patience if spared else 0)

    async def _eventually(self, invariant, check):
        deadline, began = self._deadline(invariant), time.monotonic()
        while problem := await result if inspect.isawaitable(result := check()) else result:
            if time.monotonic() > deadline:
                raise Violation(invariant, problem)
            self.plugin.supervise()
            await self.target.changed()
            await asyncio.sleep(min((time.monotonic() - began) / 4, 0.25))  # A long wait need not keep a core busy.
