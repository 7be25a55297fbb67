import shlex
from collections import Counter

import pytest

from tests.soak.command import counts, only, possible_here, soak
from tests.soak.embedded import Embedded
from tests.soak.faults import KINDS
from tests.soak.invariants import Trace, Violation, growth
from tests.soak.rig import Options, Rig
from tests.soak.schedule import steps

ALL = list(KINDS.values())
AT_REST = {"descriptors": 20, "threads": 1, "tasks": 20, "objects": 150_000, "memory": 37_000}


def faults(seed, total):
    return [fault for step in steps(seed, ALL, total) for fault in step.faults]


def test_a_seed_gives_one_schedule_whatever_the_length():
    long = list(steps(7, ALL, 500))
    assert list(steps(7, ALL, sum(len(step.faults) for step in long[:30]))) == long[:30]
    assert len(faults(7, 500)) == 500
    assert faults(7, 500) != faults(8, 500)


def test_even_the_shortest_schedule_has_every_kind():
    assert Counter(kind.name for kind, _ in faults(3, len(ALL))) == Counter(KINDS.keys())


def test_a_long_schedule_lets_one_process_live_long_enough_to_leak():
    lives = "".join("|" if kind.ends_process else "." for kind, _ in faults(3, 10_000)).split("|")
    assert max(map(len, lives)) > 1500
    assert len(lives) > 100


def test_a_device_may_be_prepared_again_only_for_its_claim_or_after_its_release():
    trace = Trace()
    assert not any(map(trace.add, ["prepare a d0 d1", "prepare a d0 d1", "release a d0 d1", "prepare b d1"]))
    assert trace.missing_release({"b"}) is None
    assert trace.missing_release(set()) == "release has not run for b"
    assert trace.add("prepare c d2 d1") == "d1 is with b and with c"


@pytest.mark.parametrize("name", ["objects", "memory"])
def test_a_slow_leak_of_memory_shows_after_the_warm_up(name):
    grown = AT_REST | {name: AT_REST[name] + 5000}
    assert growth(grown, AT_REST, None) is None
    assert growth(grown, AT_REST, AT_REST)[0] == "memory"


@pytest.mark.racy
def test_a_device_plugin_survives_every_kind_of_fault(root):
    status, output = soak("--faults", 80, "--kubelet-version", "1.34", *possible_here(), directory=root)
    assert status == 0, output
    assert sum(counts(output).values()) == 80
    assert all(counts(output).values())
    assert not list(root.iterdir())


@pytest.mark.parametrize("invariant", ["exclusive", "descriptors", "threads", "tasks", "memory", "alive"])
async def test_a_driver_that_breaks_an_invariant_is_caught(root, invariant):
    options = Options(faults=30, patience=0.2, sabotage=invariant, skip=tuple(KINDS.keys() - {"stepped-clock"}))
    with pytest.raises(Violation, match=f"^{invariant}: "):
        await Rig(Embedded(options, root)).run()


def test_a_lost_device_is_caught_and_the_printed_command_replays_it(root):
    def violation(*arguments):
        status, output = soak(*arguments, directory=root)
        assert status == 1, output
        verdict, detail, _, replay = output[output.index("VIOLATION") :].splitlines()[:4]
        return verdict, detail, shlex.split(replay.removeprefix("replay: python -m tests.soak"))

    verdict, detail, replay = violation("--seed", 5, "--patience", 0.5, "--sabotage", "allocatable", *only("hot-plug"))
    assert verdict.startswith("VIOLATION with seed 5 at step 1 (hot-plug")
    assert detail.startswith("allocatable: ")
    assert violation(*replay)[::2] == (verdict, replay)
