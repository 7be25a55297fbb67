"""What must hold. Each function looks at one moment, and says what is wrong or returns None."""

from kubeplug.node.runtime.cdi import CdiError, resolve_cdi

INVARIANTS = "allocatable", "exclusive", "cdi", "released", "descriptors", "threads", "tasks", "memory", "alive"

WARM_UP = 100
"""Faults until a process has imported and cached what it is going to."""
_SLACK = {"descriptors": 4, "threads": 1, "tasks": 4}
_COLD_SLACK = {"memory": 12 * 1024}
_WARM_SLACK = {"memory": 3 * 1024, "objects": 4000}


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def shared_device(held):
    """`held` has the devices that each running container was given."""
    owners = {}
    for pod, devices in held.items():
        for device in devices:
            if (other := owners.setdefault(device, pod)) != pod:
                return f"{device} is with {other} and with {pod}"
    return None


class Trace:
    """Follows the driver's record of its `prepare` and `release` hooks."""

    def __init__(self):
        self._unreleased = {}

    def add(self, line):
        """Says so if a device was prepared for a claim before another claim had released it."""
        hook, claim, *devices = line.split()
        if hook == "release":
            self._unreleased.pop(claim, None)
        else:
            self._unreleased[claim] = devices
        return shared_device(self._unreleased)

    def missing_release(self, live_claims):
        missing = sorted(self._unreleased.keys() - live_claims)
        return f"release has not run for {', '.join(missing)}" if missing else None


def unresolved_names(names, devices, directory):
    """A claim's CDI names must give a restarted container the devices that it had."""
    try:
        given = resolve_cdi(names, directory).env.get("SOAK_DEVICES", "")
    except CdiError as error:
        return str(error)
    return None if set(given.split(",")) == devices else f"{names} give {given!r}, not {sorted(devices)}"


def growth(vitals, cold, warm):
    """Against the same process at rest, at first and after its warm-up. Returns the invariant and the detail."""
    for baseline, slacks in (cold, _SLACK | _COLD_SLACK), (warm or vitals, _WARM_SLACK):
        for name, slack in slacks.items():
            if vitals[name] > baseline[name] + slack:
                return name.replace("objects", "memory"), f"{name} grew from {baseline[name]} to {vitals[name]}"
    return None
