import shlex
from collections import Counter
from dataclasses import replace

import pytest

from tests.soak.command import checked, counts, only, possible_here, soak
from tests.soak.embedded import Embedded
from tests.soak.families import Config, Nvidia, Sticks
from tests.soak.faults import KINDS
from tests.soak.invariants import Trace, Violation, growth
from tests.soak.ledger import Ledger
from tests.soak.machine import Machine
from tests.soak.rig import Options, Rig
from tests.soak.schedule import steps

ALL = list(KINDS.values())
AT_REST = {"descriptors": 20, "threads": 1, "tasks": 20, "objects": 150_000, "memory": 37_000, "allocated": 12_000}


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


@pytest.mark.parametrize("name", ["objects", "allocated"])
def test_a_slow_leak_of_memory_shows_after_the_warm_up(name):
    grown = AT_REST | {name: AT_REST[name] + 5000}
    assert growth(grown, AT_REST, AT_REST, None) is None
    assert growth(grown, AT_REST, AT_REST, AT_REST)[0] == "memory"


def test_a_process_that_started_short_of_descriptors_may_open_them_later_and_no_more():
    cold = AT_REST | {"descriptors": 14}
    assert growth(AT_REST, AT_REST, cold, None) is None
    assert growth(AT_REST | {"descriptors": 25}, AT_REST, cold, None)[0] == "descriptors"


class Judged:
    """A ledger on a machine with GPUs and sticks."""

    def __init__(self, root):
        self.machine = Machine(root / "machine", has_real_nodes=False)
        self.gpus, self.sticks = Nvidia(self.machine), Sticks(self.machine)
        self.config = Config(root / "config.json", [self.gpus, self.sticks], "dra", {})
        self.ledger = Ledger(self.config, Counter())
        self.machine.on_arrival = self.ledger.note_arrival

    def share(self, family, width):
        self.config.change({family: replace(self.config.settings[family], width=width)})
        self.config.forget_earlier()

    def start(self, pod, given, count=1):
        """`given` is a node, or the value of a variable."""
        plugs = self.machine.behind(self.machine.minors_at([given]), given)
        self.ledger.note_start(pod, 1, plugs, {plug.unit.family: count for plug in plugs})

    def swap_first_two_sticks(self):
        self.sticks.move(self.sticks.units[0], 1)


@pytest.fixture
def judged(root):
    return Judged(root)


def test_a_stick_is_known_behind_a_link_and_under_a_new_number(judged):
    judged.start("a", "/dev/serial/by-id/usb-FTDI_A50285BI")
    with pytest.raises(Violation, match="A50285BI is with a and with b"):
        judged.start("b", "/dev/ttyUSB0")
    judged.swap_first_two_sticks()
    with pytest.raises(Violation, match="A50285BI is with a and with b"):
        judged.start("b", "/dev/ttyUSB1")
    assert list(map(str, judged.ledger.owed(judged.sticks))) == ["C82047DL"]
    judged.start("b", "/dev/ttyUSB0")
    with pytest.raises(Violation, match="B71936CK is with b, and a restarts on it"):
        judged.start("a", "/dev/ttyUSB0")


@pytest.mark.parametrize(("before", "after", "asked"), [(1, 2, 1), (2, 1, 1), (2, 2, 2)])
def test_a_gpu_takes_no_more_than_both_configs_allow(judged, before, after, asked):
    judged.share(judged.gpus, before)
    judged.start("a", uuid := Nvidia.names[0])
    judged.share(judged.gpus, after)
    with pytest.raises(Violation, match=f"{uuid} is with a and with b"):
        judged.start("b", uuid, asked)


@pytest.mark.racy
def test_a_device_plugin_survives_every_kind_of_fault(root):
    status, output = soak("--faults", 40, "--kubelet-version", "1.34", *possible_here(), directory=root)
    assert status == 0, output
    assert sum(counts(output).values()) == 40
    assert all(counts(output).values())
    assert checked(output)["grants beside a holder"]
    assert not list(root.iterdir())


def test_the_first_release_gives_hardware_twice(root):
    status, output = soak("--first-release", "--seed", 1, *only("config-edit"), directory=root)
    assert status == 1, output
    assert "\nexclusive: " in output


async def test_a_plugin_that_withholds_for_ever_is_caught(root):
    options = Options(patience=2, sabotage="withholding", skip=tuple(KINDS.keys() - {"config-edit"}))
    rig = Rig(Embedded(options, root))
    with pytest.raises(Violation, match=r"^allocatable: of \('device-plugin'"):
        await rig.run()
    assert rig.injected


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
