"""What must hold. Each function looks at one moment, and says what is wrong or returns None."""

from collections import Counter

INVARIANTS = "allocatable", "exclusive", "cdi", "released", "descriptors", "threads", "tasks", "memory", "alive"

WARM_UP = 100
"""Faults until a process has imported and cached what it is going to."""
_SLACK = {"descriptors": 4, "threads": 1, "tasks": 4}
_COLD_SLACK = {"memory": 12 * 1024}
_WARM_SLACK = {"objects": 4000, "allocated": 3 * 1024}
"""What is in use. Resident memory also rises once, by what garbage has needed between two collections."""


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


class Trace:
    """Follows the driver's record of its `prepare` and `release` hooks."""

    def __init__(self):
        self._unreleased = {}

    def add(self, line):
        """Says so if a device was prepared for a claim before another claim had released it."""
        hook, claim, *devices = line.split()
        if hook == "release":
            self._unreleased.pop(claim, None)
            return None
        self._unreleased[claim] = devices
        for other, theirs in self._unreleased.items():
            for device in set(theirs).intersection(devices) if other != claim else ():
                return f"{device} is with {other} and with {claim}"
        return None

    def missing_release(self, live_claims):
        missing = sorted(self._unreleased.keys() - live_claims)
        return f"release has not run for {', '.join(missing)}" if missing else None


def growth(vitals, at_rest, cold, warm):
    """Returns the invariant and the detail.

    `at_rest` is of the first process before any fault, since one that starts amid faults may lack descriptors that it
    opens later. The others are of the same process, at first and after its warm-up.
    """
    for baseline, slacks in (at_rest, _SLACK), (cold, _COLD_SLACK), (warm or vitals, _WARM_SLACK):
        for name, slack in slacks.items():
            if vitals[name] > baseline[name] + slack:
                return "memory" if name in _WARM_SLACK else name, f"{name} grew from {baseline[name]} to {vitals[name]}"
    return None


def newly_open(vitals, at_rest):
    kinds = Counter(vitals["open"]) - Counter(at_rest["open"])
    return f"; it also has {dict(kinds)}" if kinds else ""
