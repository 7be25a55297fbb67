"""For each scenario, the faults of the stubs that it must catch."""

import asyncio
import os
from dataclasses import dataclass, field, replace

from kubeplug.check.settings import Timeouts
from tests.check.running import BRIEF, PATIENT, check


@dataclass(frozen=True)
class Fault:
    scenario: str
    names: str
    result: str
    detail: str
    timeouts: Timeouts = PATIENT
    settings: dict = field(default_factory=dict)
    after: str = ""
    """A scenario that must have run."""

    async def assert_caught(self, stub, **settings):
        command = (*stub, *self.names.split())
        only = [f"{self.scenario} {self.after}"]
        outcome = (await check(*command, only=only, timeouts=self.timeouts, **self.settings, **settings))[self.scenario]
        assert (outcome.result, self.detail in outcome.detail) == (self.result, True), (self.names, outcome)
        assert outcome.timeline


def batches(faults):
    """The slowest faults come last in a table, and first in a batch."""
    count = len(faults) // 20
    return [faults[start::count][::-1] for start in range(count)]


async def assert_all_caught(batch, stub, **settings):
    turns = asyncio.Semaphore(6)  # Most of a run is spent waiting.

    async def in_turn(fault):
        async with turns:
            await fault.assert_caught(stub, **settings)

    endings = await asyncio.gather(*map(in_turn, batch), return_exceptions=True)
    if errors := [ending for ending in endings if ending]:
        raise BaseExceptionGroup("not caught", errors)


# Without a device, the first start waits for as long as counts as slow. Not for a scenario that must pass.
SOON = replace(PATIENT, slow=0.2)
LONG_ROUNDS = replace(SOON, wait=120)  # On a busy machine, the checker would skip a round of restarts as too slow.

DEVICE_PLUGIN = [
    Fault("plugin.start", "old-version", "fail", "use v1beta1", SOON),
    Fault("dp.registration", "no-domain", "fail", "it has no domain", SOON),
    Fault("dp.serve-before-register", "registers-first", "warn", "before its socket existed"),
    Fault("dp.list-size", "huge-list", "fail", "the limit is 4,194,304", SOON),
    Fault("dp.first-list", "empty-first", "warn", "had 0 of its 3 devices"),
    Fault("dp.first-list", "late-list", "warn", "s after Register", SOON),
    Fault("dp.first-list", "piecemeal", "fail", "lacks dev-0, dev-1"),
    Fault("dp.stream-stays-open", "ends-stream", "fail", "the plugin ended ListAndWatch", SOON),
    Fault("dp.health-strings", "lower-case", "fail", "'healthy', which counts as unhealthy", SOON),
    Fault("dp.unique-ids", "repeated-id", "fail", "'dev-0' 2 times"),
    Fault("dp.allocate-one", "no-container", "fail", "no container response"),
    Fault("dp.allocate-one", "many-devices one-bad-device", "fail", "Allocate of dev-21"),
    Fault("dp.allocate-one", "empty-answer pre-start-ignored", "warn", "the container gets nothing"),
    Fault("dp.allocate-several", "nothing-for-several", "fail", "gives the container nothing"),
    Fault("dp.host-paths", "socket-as-device", "fail", "is a socket"),
    Fault("dp.cdi-names", "spec-lacks-node", "fail", "the device '/dev/kubeplug-gone' of its CDI spec does not exist"),
    Fault("dp.cdi-names", "spec-lacks-mount", "fail", "the mount '/kubeplug-gone'"),
    Fault("dp.cdi-names", "spec-lacks-hook", "fail", "the hook '/kubeplug-gone'"),
    Fault("dp.container-edits", "no-permissions", "fail", "has empty permissions"),
    Fault("dp.container-edits", "mknod-only", "fail", "'m', so it cannot be opened"),
    Fault("dp.container-edits", "no-container-path", "fail", "has no container path"),
    Fault("dp.distinct-devices", "first-device", "fail", "all give /dev/null, which is dev-0's"),
    Fault("dp.distinct-devices", "counts-only", "fail", "several at once also give /dev/full, /dev/zero"),
    Fault("dp.distinct-devices", "takes-turns", "fail", "dev-0 gave /dev/null, and then dev-1's /dev/zero"),
    Fault("dp.distinct-devices", "one-spec", "fail", "which is dev-2's"),
    Fault("dp.distinct-devices", "one-node", "fail", "pass --shared example.com/stub"),
    Fault("dp.distinct-devices", "one-node", "fail", "--exclusive says", settings={"exclusive": ["*"]}),
    Fault("dp.container-restart", "pre-start-remembers", "fail", "it was never allocated"),
    Fault("dp.container-restart", "clears-scratch", "fail", "stub.scratch' is gone"),
    Fault("dp.container-restart", "spec-at-allocate", "fail", "after a reboot has erased the CDI specs", SOON),
    Fault("dp.stream-dropped", "deaf-when-back", "fail", "after the devices were back failed"),
    Fault("dp.stable-ids", "ids-by-order", "fail", "dev-0 gave /dev/null, and then dev-1's /dev/zero"),
    Fault("dp.sigterm", "no-handler", "warn", "no handler for SIGTERM"),
    Fault("plugin.pods", "no-permissions", "fail", "RunContainerError"),
    Fault(
        "plugin.keeps-serving",
        "crashes-later",
        "fail",
        "exited with status 2; its last line was: panic: later",
        after="dp.allocate-one",
    ),
    Fault("dp.allocate-repeated", "keeps-books", "fail", "already taken"),
    Fault("dp.allocate-several", "first-id-only", "fail", "without /dev/full, /dev/zero"),
    Fault("dp.allocate-several", "first-variable-only", "fail", "without VISIBLE=dev-1, VISIBLE=dev-2"),
    Fault("dp.allocate-several", "last-variable", "warn", "sets VISIBLE=dev-2, as for only one"),
    Fault("dp.allocate-several", "two-ids-only", "warn", "leaves out /dev/full"),
    Fault("dp.allocate-unknown", "crashes-on-unknown", "fail", "after Allocate of an unknown ID"),
    Fault("dp.allocate-unknown", "grants-unknown", "warn", "never listed"),
    Fault("dp.host-paths", "missing-node", "fail", "'/dev/kubeplug-gone' does not exist"),
    Fault("dp.container-paths", "one-container-path", "fail", "are all put at '/dev/stub'"),
    Fault("dp.cdi-names", "unknown-cdi-name", "fail", "defines example.com/stub=all"),
    Fault("dp.preferred-allocation", "preference-fails", "fail", "a GPU is lost"),
    Fault("dp.preferred-allocation", "forgets-required", "warn", "left out the required dev-2"),
    Fault("dp.pre-start", "pre-start-missing", "fail", "not implemented"),
    Fault("dp.pre-start", "pre-start-ignored", "warn", "only in Register"),
    Fault("dp.kubelet-restart", "never-returns", "fail", "0 of 3 allocatable", BRIEF),
    Fault("dp.kubelet-restart", "exits-at-restart", "warn", "exited with status 1 and had to be started again"),
    Fault("dp.restart-burst", "gives-up", "fail", "0 of 3 allocatable", BRIEF),
    Fault("dp.stream-dropped", "ignores-stream", "fail", "0 of 3 allocatable", BRIEF),
    Fault("dp.socket-deleted", "ignores-socket", "warn", "not noticed", BRIEF),
    Fault("dp.socket-deleted", "slow", "warn", "back only after", SOON),
    Fault("dp.overlapping-upgrade", "ignores-stream", "fail", "0 of 3", BRIEF, {"kubelet_version": "1.34"}),
    Fault("dp.sigkill", "fixed-socket", "fail", "exited with status 1"),
    Fault("dp.stable-ids", "unstable-ids", "fail", "no longer has 'pid"),
    Fault("dp.sigterm", "ignores-sigterm", "warn", "still running", BRIEF),
    Fault("dp.sigterm", "leaves-socket", "warn", ".sock behind"),
    Fault("dp.start-before-kubelet", "needs-kubelet", "fail", "0 of 3 allocatable", BRIEF),
    Fault("dp.reboot", "slow", "fail", "UnexpectedAdmissionError"),
    Fault("dp.reboot", "returns-briefly", "fail", "UnexpectedAdmissionError"),
    Fault("dp.leak-descriptors", "leaks-descriptors", "warn", "after every 15 restarts", LONG_ROUNDS),
    Fault("dp.leak-threads", "leaks-threads", "warn", "after every 15 restarts", LONG_ROUNDS),
    Fault("dp.leak-memory", "leaks-memory", "warn", "MiB, after every", LONG_ROUNDS),
]
if os.path.exists("/dev/fuse"):  # It takes a node that a container may not open by default.
    DEVICE_PLUGIN.append(Fault("dp.container-edits", "mounts-device", "warn", "only a privileged container"))

DRA = [
    Fault("dra.get-info", "slow-get-info", "fail", "no answer in 1 s", SOON),
    Fault("dra.endpoint", "wrong-endpoint", "fail", "other.sock", BRIEF),
    Fault("dra.versions", "old-versions", "fail", "it was refused", SOON),
    Fault("dra.versions", "v1-only", "fail", "advertises v1beta1.DRAPlugin, and does not serve it"),
    Fault("dra.slices-published", "long-attribute", "fail", "has no slice of stub.example.com", BRIEF),
    Fault("dra.slices-complete", "missing-slice", "fail", "has 1 slice at generation 1, not 2", BRIEF),
    Fault("dra.prepare", "prepare-fails", "fail", "cannot reset the device"),
    Fault("dra.prepare", "needs-parameters", "fail", "image is required. The claim has no parameters; if it needs"),
    Fault("dra.prepare", "no-cdi-ids", "warn", "has no CDI ID"),
    Fault("dra.prepare-each", "one-bad-device", "fail", "prepare of dev-2 failed"),
    Fault("dra.prepare-each", "one-at-a-time", "fail", "another prepare is running"),
    Fault("dra.prepare-several", "first-request", "fail", "the request 'second' does not get its dev-1"),
    Fault("dra.prepare-each", "says-shareable", "fail", "failed: in use"),
    Fault("dra.prepare-count", "one-for-a-request", "fail", "one device's answer, without STUB_dev_0=dev-0"),
    Fault("dra.prepare-count", "claims-first-device", "fail", "one device's answer, without STUB_dev_1=dev-1"),
    Fault("dra.several-claims", "prepares-first-claim", "fail", "to prepare of two claims has no result"),
    Fault("dra.several-claims", "unprepares-first-claim", "fail", "to unprepare of two claims has no result"),
    Fault("dra.mixed-claim", "takes-all-results", "fail", "another driver's device failed: no such device"),
    Fault("dra.mixed-claim", "reads-all-configs", "fail", "unknown kind of parameters"),
    Fault("dra.claims-apart", "one-spec", "fail", "once another claim was prepared, no CDI spec"),
    Fault("dra.claims-apart", "deletes-all-specs", "fail", "once another claim was unprepared, no CDI spec"),
    Fault("dra.distinct-devices", "first-device", "fail", "which is dev-0's"),
    Fault("dra.distinct-devices", "first-index", "fail", "all give CLAIM=*, VISIBLE=0"),
    Fault("dra.cdi-names", "spec-lacks-node", "fail", "'/dev/kubeplug-gone' of its CDI spec does not exist"),
    Fault("dra.double-booking-restart", "forgets", "fail", "for a second claim"),
    Fault("dra.health-versions", "health-unset", "warn", "which pods show as Unknown"),
    Fault("dra.health-versions", "long-message", "warn", "has over 1,024 bytes"),
    Fault("dra.sigkill", "deaf-when-back", "fail", "prepare after the restart failed"),
    Fault("dra.prepare-repeated", "prepares-once", "fail", "for the second time failed: already prepared"),
    Fault("dra.unprepare-repeated", "unprepares-once", "fail", "for the second time failed: not prepared"),
    Fault("dra.unprepare-unknown", "unprepare-reads-claim", "fail", "claim not found"),
    Fault("dra.wrong-uid", "ignores-uid", "fail", "not the claim's"),
    Fault("dra.bad-claim-in-batch", "fails-the-batch", "warn", "the whole call failed"),
    Fault("dra.bad-claim-in-batch", "prepares-anything", "fail", "a device that it does not have"),
    Fault("dra.cdi-names", "invalid-spec", "fail", "unknown field `comment`"),
    Fault("dra.double-booking", "double-books", "fail", "for a second claim"),
    Fault("dra.health-versions", "health-v1-only", "fail", "v1alpha1.DRAResourceHealth: unknown method"),
    Fault("dra.health-cdi-ids", "common-id-first", "fail", "2 devices start with"),
    Fault("dra.health-lease", "reports-once", "fail", "within its lease of 2 s"),
    Fault("dra.slices-wiped", "publishes-once", "fail", "0 of 3 devices", replace(PATIENT, slices=1)),
    Fault("dra.kubelet-restart", "registers-once", "fail", "is not registered", BRIEF),
    Fault("dra.sigkill", "keeps-stale-sockets", "fail", "exited with status 1"),
    Fault("dra.sigkill", "keeps-stale-endpoint", "fail", "stub.example.com: ", BRIEF),
    Fault("dra.cdi-after-restart", "clears-specs", "fail", "no CDI spec", replace(PATIENT, slow=1)),
    Fault("dra.cdi-after-erase", "trusts-checkpoint", "fail", "no CDI spec"),
    Fault("dra.stable-names", "unstable-names", "fail", "did not return"),
    Fault("dra.sigterm", "leaves-socket", "warn", "left stub.sock behind"),
]
