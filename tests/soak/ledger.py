"""Who has which hardware, by what containers were really given. It takes nothing from kubeplug's own account."""

from dataclasses import dataclass, field

from tests.soak.invariants import Violation


@dataclass(eq=False)
class Holder:
    """A pod, from its container's first start until it is deleted or has failed."""

    name: str
    shares: dict
    """By unit, how many it was granted, at the least."""
    widths: dict
    """By family, the widths that may have applied to its grant."""
    styles: set = field(default_factory=set)
    start: int = 0
    plugs: frozenset = frozenset()
    """What its container got at its last start."""
    minors: frozenset = frozenset()
    paths: set = field(default_factory=set)
    reach: set = field(default_factory=set)
    """Each unit that has been at those paths, and that a restart might thus give it."""

    @property
    def live(self):
        return {plug.unit for plug in self.plugs if plug.is_live}

    @property
    def has_dead_node(self):
        return not all(plug.is_live for plug in self.plugs)


@dataclass
class Cordon:
    unit: object
    resource: str
    id: str
    paths: set
    reach: set
    """An ID may be made of a path, and a cordon goes with its ID as well as with its hardware."""


class Ledger:
    def __init__(self, config, counts):
        self.holders, self.cordons = {}, {}
        self.counts = counts
        self._config = config

    def note_arrival(self, plug):
        for each in *self.holders.values(), *self.cordons.values():
            if each.paths.intersection(plug.paths):
                each.reach.add(plug.unit)

    def keep_only(self, names):
        self.holders = {name: holder for name, holder in self.holders.items() if name in names}

    def note_start(self, name, start, plugs, asked):
        """Judges a container's start. `asked` has its counts by family. Raises `Violation`."""
        if holder := self.holders.get(name):
            self.counts["restarts compared"] += 1
            problem = self.clash(holder, plugs)
        else:
            holder, problem = Holder(name, {}, {}), None
            for family, count in asked.items():
                units = {plug.unit for plug in plugs if plug.unit.family is family}
                holder.widths[family] = self._config.widths(family)
                holder.styles |= self._config.styles(family)
                holder.shares |= dict.fromkeys(units, count if len(units) == 1 else 1)
                problem = problem or self._overbooking(name, units, count, max(holder.widths[family]))
                self.counts["grants beside a holder"] += any(map(self._holders_of, family.units))
            if strays := {plug.unit for plug in plugs} - holder.shares.keys():
                problem = f"{name} has {_sorted(strays)}, of a kind that it did not ask for"
        if problem:
            raise Violation("exclusive", problem)
        holder.start, holder.plugs = start, plugs
        holder.paths.update(path for plug in plugs for path in plug.paths)
        holder.reach.update(plug.unit for plug in plugs)
        self.holders[name] = holder

    def _holders_of(self, unit):
        """A pod keeps its claim to a unit over a replug, although its node is dead."""
        return [holder for holder in self.holders.values() if unit in holder.shares or unit in holder.live]

    def _room(self, unit, width):
        holders = self._holders_of(unit)
        if not unit.family.shares_what_is_held and any(holder.widths[unit.family] == {1} for holder in holders):
            return 0
        return max(0, width - sum(holder.shares.get(unit, 1) for holder in holders))

    def _overbooking(self, name, units, count, width):
        rooms = {unit: self._room(unit, width) for unit in units}
        # Replicas of one unit look like one inside a container, so there the count tells.
        taken = [unit for unit in _sorted(units) if self._holders_of(unit)]
        is_too_many = taken and sum(rooms.values()) < count <= width * len(units)
        for unit in [unit for unit in taken if not rooms[unit]] or (taken if is_too_many else ()):
            others = " and ".join(holder.name for holder in self._holders_of(unit))
            return f"{unit} is with {others} and with {name}, which got {count} of {_sorted(units)} at width {width}"
        return None

    def clash(self, holder, plugs):
        """Says so if a restart that gave the holder `plugs` would put it on hardware that others are using."""
        for unit in _sorted({plug.unit for plug in plugs if plug.is_live} - holder.live):
            users = [holder, *(other for other in self.holders.values() if unit in other.live)]
            if len(users) > max(width for user in users for width in user.widths.get(unit.family, [1])):
                return (
                    f"{unit} is with {' and '.join(user.name for user in users[1:])}, and {holder.name} restarts on it"
                )
        return None

    def paths_may_meet(self, holder):
        """Whether it is one of two pods whose own paths, a link of udev's and a numbered one, lead to one stick."""
        return any(
            "by-id" in linked.styles and unit in numbered.reach and unit not in numbered.shares
            for other in self.holders.values()
            for linked, numbered in ((holder, other), (other, holder))
            for unit in (linked.shares if other is not holder else ())
        )

    def usable(self, family):
        """The units that the config asks for, and that are fit for a new pod."""
        cordoned = self.cordons[family].unit if family in self.cordons else None
        selected = family.selected(self._config.settings[family])
        return [unit for unit in selected if unit.is_present and unit.is_healthy and unit is not cordoned]

    def owed(self, family):
        """By unit, the shares that a new pod must be able to get."""
        width, owed = self._config.settings[family].width, {}
        for unit in self.usable(family):
            near = [holder for holder in self.holders.values() if unit in holder.reach]
            is_cordoned = family in self.cordons and unit in self.cordons[family].reach
            if not is_cordoned and all(min(holder.widths[family]) > 1 for holder in near) and width > len(near):
                owed[unit] = width - len(near)
        return owed


def _sorted(units):
    return sorted(units, key=str)
