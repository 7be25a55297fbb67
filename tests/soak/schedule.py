"""From a seed to steps. No I/O, and a longer run starts with the same steps as a shorter one."""

import random
from dataclasses import dataclass
from itertools import count

_FIRST_ROUND, _LONGEST_ROUND = 40, 4000


@dataclass(frozen=True)
class Kind:
    name: str
    inject: object
    weight: int = 10
    dra_only: bool = False
    ends_process: bool = False
    edits_config: bool = False
    renumbers: bool = False
    depth: int = 1
    """A step's faults nest, lowest outermost."""


@dataclass(frozen=True)
class Step:
    number: int
    faults: tuple[tuple[Kind, int], ...]
    """They overlap. Each has a seed for its own choices."""
    seed: int
    """For the pods and the pauses."""

    def __str__(self):
        return f"step {self.number} ({' + '.join(kind.name for kind, _ in self.faults)})"


def steps(seed, kinds, total):
    """Ends after exactly `total` faults."""
    rng = random.Random(seed)
    drawn = _draw(rng, kinds)
    for number in count(1):
        if not total:
            return
        step_seed, size = rng.getrandbits(32), rng.randint(1, 10)
        faults = [(next(drawn), rng.getrandbits(32)) for _ in range(size)][:total]
        total -= len(faults)
        yield Step(number, tuple(sorted(faults, key=lambda fault: fault[0].depth)), step_seed)


def one_or_all(items, rng):
    return items if rng.random() < 0.2 or not items else [rng.choice(items)]


def _draw(rng, kinds):
    """Each round starts with every kind, and spares the process after its first quarter, or no leak could show."""
    length = _FIRST_ROUND
    gentle = [kind for kind in kinds if not kind.ends_process] or kinds
    while True:
        yield from rng.sample(kinds, len(kinds))
        for index in range(len(kinds), length):
            allowed = kinds if index < length // 4 else gentle
            yield rng.choices(allowed, [kind.weight for kind in allowed])[0]
        length = min(length * 2, _LONGEST_ROUND)
