"""Which Xids count, and when a GPU that had one may return. No I/O."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from kubeplug.drivers.nvidia.environment import comma_list
from kubeplug.drivers.nvidia.hardware import Gpu, ProbeResult, Xid
from kubeplug.drivers.nvidia.health import xids
from kubeplug.drivers.nvidia.options import HealthOptions

log = logging.getLogger(__name__)

_MAX_DOUBLINGS = 6


@dataclass(frozen=True, kw_only=True)
class HealthPolicy:
    ignored: frozenset[int]
    critical: frozenset[int]
    ignores_xids: bool
    ignores_probes: bool
    recovery_delay: float

    @classmethod
    def read(cls, options: HealthOptions, environment: Mapping[str, str]) -> "HealthPolicy":
        disabled, disabled_groups = _read_xids("DP_DISABLE_HEALTHCHECKS", environment)
        enabled, enabled_groups = _read_xids("DP_ENABLE_HEALTHCHECKS", environment)
        return cls(
            ignored=frozenset() if enabled_groups else xids.HARMLESS.union(options.ignored_xids, disabled),
            critical=frozenset(enabled | set(options.critical_xids) - disabled),
            ignores_xids=bool(disabled_groups) and not enabled_groups,
            ignores_probes="all" in disabled_groups and not enabled_groups,
            recovery_delay=options.recovery_delay,
        )

    @property
    def counts_any(self) -> bool:
        return bool(self.critical) or not self.ignores_xids

    def counts(self, code: int) -> bool:
        return code in self.critical or not (self.ignores_xids or code in self.ignored)

    def leaves_to_the_driver(self, code: int) -> bool:
        """Whether the Xid counts only if the kernel driver, which knows its subcode, does not rule out a reset."""
        all_are_enabled = not self.ignored
        return code in xids.BY_SUBCODE and self.counts(code) and code not in self.critical and not all_are_enabled


def _read_xids(variable: str, environment: Mapping[str, str]) -> tuple[set[int], set[str]]:
    codes, groups = set(), set()
    for word in comma_list(environment.get(variable, "").lower()):
        if word in ("all", "xids"):
            groups.add(word)
        elif word.isdecimal() and len(word) < 10:
            codes.add(int(word))
        else:
            log.warning("%s: %r is skipped; give Xid numbers with commas between them, or all", variable, word)
    return codes, groups


class Fault(Struct, frozen=True):
    xid: Xid
    at: float
    """On the monotonic clock, which all processes share until the next boot."""


class History(Struct, frozen=True):
    """What is remembered of one GPU."""

    gpu: Gpu
    faults: tuple[Fault, ...] = ()
    recoveries: int = 0
    first_seen: int | None = None
    """When it was first read since the boot, in Unix seconds."""

    def after_xid(self, xid: Xid, now: float) -> "History":
        return replace(self, faults=(*(fault for fault in self.faults if fault.xid != xid), Fault(xid, now)))

    def after_probe(self, condition: ProbeResult, started: float, policy: HealthPolicy) -> "History":
        """Drops the faults that this probe shows to be over."""
        if condition.problem or not self.faults:
            return self
        # The wait doubles each time, or a failing GPU would cost a pod a minute for ever.
        wait = policy.recovery_delay * 2 ** min(self.recoveries, _MAX_DOUBLINGS)
        if started < max(fault.at for fault in self.faults) + wait:
            return self
        lasting = () if condition.reset_ruled_out else tuple(filter(_needs_a_reset, self.faults))
        return replace(self, faults=lasting, recoveries=self.recoveries + (not lasting))

    def xid_problem(self, gpu_instance: int | None, policy: HealthPolicy) -> str | None:
        """Describes the Xids that affect the whole GPU, or one of its MIG instances."""
        instances = {mig.gpu_instance for mig in self.gpu.mig_devices}

        def affects(fault: Fault) -> bool:
            confined = fault.xid.gpu_instance in instances and not _needs_a_reset(fault)
            return policy.counts(fault.xid.code) and (not confined or gpu_instance in (None, fault.xid.gpu_instance))

        codes = sorted({fault.xid.code for fault in self.faults if affects(fault)})
        advice = "; reset the GPU or reboot" if xids.NEEDING_A_RESET.keys() & codes else ""
        return ", ".join(map(xids.name, codes)) + advice or None


def _needs_a_reset(fault: Fault) -> bool:
    return fault.xid.code in xids.NEEDING_A_RESET
