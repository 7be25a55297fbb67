"""Seeded nodes and claims, in Kubernetes' JSON, for comparing schedulers.

kube-scheduler 1.34.3 has faults that docs/scheduler.md lists. Unless `everything` is asked for, a case avoids them.
"""

import random
from contextlib import suppress
from dataclasses import dataclass

from kubeplug.scheduling.allocator import allocate, allocate_claims
from kubeplug.scheduling.claims import Request, Unschedulable, stored_claim
from kubeplug.scheduling.devices import published_devices

DRIVER = "cases.example.com"
OWN, SIZE = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"
ROOT = "resource.kubernetes.io/pcieRoot"
MOST_DEVICES = 7


def cel(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


CLASSES = {
    f"any.{DRIVER}": {"selectors": cel(f"device.driver == '{DRIVER}'", f"has({OWN}.model)")},
    f"big.{DRIVER}": {"selectors": cel(f"device.driver == '{DRIVER}' && {OWN}.?model.orValue('') in ['A100', 'H100']")},
}
_SELECTORS = [
    f"{OWN}.index >= 2",
    f"{OWN}.index % 2 == 0",
    f"{OWN}.model != 'T4'",
    f"{OWN}.model.lowerAscii().matches('^[ah]1')",
    f"{OWN}.firmware.isGreaterThan(semver('1.9.0'))",
    f"{OWN}.firmware.compareTo(semver('2.0.0')) < 0",
    f"{SIZE}.memory.compareTo(quantity('16Gi')) >= 0",
    f"cel.bind(own, {OWN}, own.index < 3 || own.model == 'H100')",
    f"{OWN}.?numa.orValue(0) == 0",
    "!has(device.attributes['other.example.com'].x)",
    "has(device.attributes['resource.kubernetes.io'].pcieRoot)",
    "device.allowMultipleAllocations || [1, 2, 4].exists(n, n == " + OWN + ".index)",
]
_FAILING = [
    f"{OWN}.numa == 1",
    f"{OWN}.index < 3 || {OWN}.modle == 'T4'",
    f"{OWN}.index < 2 || {OWN}.firmware == '2.0.0'",
]
_TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "example.com/hot", "operator": "Exists"},
    {"key": "example.com/hot", "value": "very"},
    {"key": "example.com/old", "operator": "Exists", "effect": "NoSchedule"},
    {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 3600},
]
_POLICIES = [
    None,
    {"default": "4Gi"},
    {"default": "4Gi", "validValues": ["2Gi", "4Gi", "8Gi"]},
    {"default": "2Gi", "validRange": {"min": "2Gi", "max": "8Gi", "step": "2Gi"}},
]


@dataclass
class Case:
    name: str
    slices: list
    """For each, the spec without its pool and its node."""
    taken: list
    """The results of other claims, without their pool."""
    claims: list
    """The specs of one pod's claims."""

    def slice_objects(self, counters_apart=False):
        """From Kubernetes 1.35, counter sets need a slice of their own."""
        specs = [{key: spec[key]} for spec in self.slices for key in spec] if counters_apart else self.slices
        pool = {"name": self.name, "generation": 1, "resourceSliceCount": len(specs)}
        return [
            {
                "metadata": {"name": f"{self.name}-{n}"},
                "spec": {"driver": DRIVER, "nodeName": self.name, "pool": pool} | s,
            }
            for n, s in enumerate(specs)
        ]

    def held(self):
        return [result | {"pool": self.name} for result in self.taken]

    def read_claims(self):
        return [stored_claim(f"c{index}", spec, CLASSES) for index, spec in enumerate(self.claims)]

    def allocate(self):
        """Our results for each claim. Raises `Unschedulable`."""
        return allocate_claims(self.read_claims(), published_devices(self.slice_objects()), self.held())


def generated(seed, everything=False):
    return _Generator(seed, everything).case()


class _Generator:
    def __init__(self, seed, everything):
        self.seed, self.random, self.everything = seed, random.Random(seed), everything
        kind = self.random.choice(["plain", "plain", "counters", "shares"])
        self.counters = kind == "counters" or (everything and self.chance(0.3))
        self.shares = kind == "shares" or (everything and self.chance(0.3))
        self.may_refuse_late = everything or not self.counters  # A taint or a constraint leaks the device's counters.
        self.has_two_slices = not self.counters and self.chance(0.3)  # Kubernetes tries them in any order.
        self.is_first = True

    def chance(self, share):
        return self.random.random() < share

    def case(self):
        devices = [self.device(index) for index in range(self.random.randint(3, MOST_DEVICES))]
        parts = [devices[::2], devices[1::2]] if self.has_two_slices else [devices]
        # For the nth device of a request, 1.34.3 also checks the capacity of the slice's nth device.
        slices = [
            {"devices": [*(_filler(f"filler-{number}-{n}") for n in range(MOST_DEVICES)), *part]}
            for number, part in enumerate(parts)
        ]
        if self.counters:
            slices[0]["sharedCounters"] = [
                {"name": f"card-{n}", "counters": {"cores": {"value": "4"}, "ram": {"value": "8Gi"}}} for n in range(2)
            ]
        case = Case(f"case-{self.seed}", slices, [], [self.claim() for _ in range(self.random.choice([1, 1, 2]))])
        published = published_devices(case.slice_objects())
        for device in self.random.choices(devices, k=self.random.choice([0, 0, 1, 2])):
            capacity = {"memory": "4Gi"} if device.get("allowMultipleAllocations") else {}
            with suppress(Unschedulable):
                case.taken += allocate([Request(device=device["name"], capacity=capacity)], published, case.taken)
        return case

    def device(self, index):
        pick, name = self.random.choice, f"d{index}"
        attributes = {
            "id": {"string": name},
            "index": {"int": index},
            "model": {"string": pick(["A100", "A100", "H100", "T4"])},
            "firmware": {"version": pick(["1.2.0", "1.10.0", "2.0.0-rc.1", "2.0.0"])},
        }
        if self.chance(0.9):
            attributes[pick(["numa", f"{DRIVER}/numa"])] = (
                {"int": pick([0, 1])} if self.chance(0.9) else {"string": "1"}
            )
        if self.chance(0.9):
            attributes[ROOT] = {"string": pick(["pci0", "pci1", "pci2"])}
        device = {"name": name, "attributes": attributes, "capacity": {"memory": {"value": pick(["16Gi", "24Gi"])}}}
        if self.shares and self.chance(0.7):
            device["allowMultipleAllocations"] = True
            if policy := pick(_POLICIES):
                device["capacity"]["memory"]["requestPolicy"] = policy
        if self.counters and self.chance(0.9):
            counters = {"cores": {"value": pick("1124")}, "ram": {"value": pick(["2Gi", "2Gi", "4096Mi"])}}
            device["consumesCounters"] = [{"counterSet": pick(["card-0", "card-1"]), "counters": counters}]
        if self.may_refuse_late and self.chance(0.15):
            key, effect = pick(["example.com/hot", "example.com/old"]), pick(["NoSchedule", "NoExecute"])
            effect = effect if self.everything else "NoSchedule"  # 1.34.3 evicts a pod that tolerates NoExecute.
            device["taints"] = [{"key": key, "effect": effect} | pick([{}, {"value": "very"}])]
        return device

    def claim(self):
        requests, names, constraints = [], [], []
        for number in range(self.random.choice([1, 1, 2, 2, 3])):
            names.append(name := f"r{number}")
            if self.chance(0.3):
                choices = [{"name": f"s{n}"} | self.request(is_sub=True) for n in range(self.random.randint(2, 3))]
                requests.append({"name": name, "firstAvailable": choices})
                names += [f"{name}/{each['name']}" for each in choices]
            else:
                requests.append({"name": name, "exactly": self.request(is_sub=False)})
            self.is_first = False
        while self.may_refuse_late and len(constraints) < 2 and self.chance(0.45):
            attribute = self.random.choice([f"{DRIVER}/numa", f"{DRIVER}/model", f"{DRIVER}/firmware", ROOT])
            if not self.chance(0.4 if self.shares or self.everything else 0.1):
                constraints.append({"matchAttribute": attribute})
            elif self.everything:
                constraints.append({"distinctAttribute": attribute})
            else:  # 1.34.3 tells only a device from itself.
                constraints.append({"distinctAttribute": f"{DRIVER}/id"})
            if self.chance(0.5):
                constraints[-1]["requests"] = self.random.sample(names, min(len(names), 2))
        return {"devices": {"requests": requests, "constraints": constraints}}

    def request(self, is_sub):
        pick = self.random.choice
        body = {"deviceClassName": f"{pick(['any', 'any', 'any', 'big'])}.{DRIVER}"}
        body["selectors"] = cel(*self.random.sample(_SELECTORS, pick([0, 0, 1, 1, 2])))
        if not self.has_two_slices and self.chance(0.06):
            body["selectors"] += cel(pick(_FAILING))
        may_want_all = self.everything or (not is_sub and (self.is_first or not self.shares))
        if may_want_all and self.chance(0.12):
            body["allocationMode"] = "All"
        elif self.everything or not self.shares:  # 1.34.3 gives a request one shareable device twice.
            body["count"] = pick([1, 2, 3, 4] if is_sub else [1, 1, 1, 2, 2, 3])
        if self.chance(0.7 if self.shares else 0.1):
            body["capacity"] = {"requests": {"memory": pick(["1Gi", "3Gi", "8Gi", "12Gi", "20Gi"])}}
        if self.chance(0.3):
            body["tolerations"] = self.random.sample(_TOLERATIONS, pick([1, 2]))
        if not is_sub and self.chance(0.1):
            body["adminAccess"] = True
        return body


def _filler(name):
    """In no class."""
    return {"name": name, "capacity": {"memory": {"value": "1Ti"}}}
