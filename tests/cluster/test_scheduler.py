"""Our allocator and kube-scheduler get the same nodes and claims.

Each case has a Node of its own, with no kubelet, so that many are decided at once. For a longer run:
`SCHEDULER_CASES=2000 pytest -s -m cluster tests/cluster/test_scheduler.py`.
"""

import copy
import os
from collections import Counter
from dataclasses import replace

import pytest

from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling.allocator import SelectorFailed
from kubeplug.scheduling.claims import Unschedulable, results_of
from tests.cluster.harness import MINOR
from tests.scheduling.cases import CLASSES, DRIVER, OWN, Case, cel, generated
from tests.scheduling.expressions import DEVICE, REFUSED, VERDICTS

CASES = int(os.environ.get("SCHEDULER_CASES", "48"))
BATCH = 100
NAMESPACE = "scheduler-cases"
DRA = "/apis/resource.k8s.io/v1"
NODES, SLICES = "/api/v1/nodes", f"{DRA}/resourceslices"
PODS, CLAIMS = f"/api/v1/namespaces/{NAMESPACE}/pods", f"{DRA}/namespaces/{NAMESPACE}/resourceclaims"
ANY = {"deviceClassName": f"any.{DRIVER}"}


def asking(**request):
    return {"devices": {"requests": [{"name": "device", "exactly": ANY | request}]}}


class RealScheduler:
    def __init__(self, cluster):
        self.cluster, self.batches = cluster, 0

    def decide(self, cases):
        """For each case, the results of each of its claims, or the message of its Pending pod."""
        self.batches += 1
        # The scheduler sees each kind in order, so once it has placed this one, it knows all the others' objects.
        last = Case(f"last-{self.batches}", [{"devices": [DEVICE]}], [], [asking()])
        try:
            for case in *cases, last:
                self._create_objects(case)
            self._create_pod(last)
            self.cluster.wait(lambda: self.cluster.api("GET", f"{PODS}/{last.name}")["spec"].get("nodeName"))
            for case in cases:
                self._create_pod(case)
            messages = {}
            self.cluster.wait(lambda: self._collect(messages) > len(cases), lambda: self._undecided(cases, messages))
            claims = {each["metadata"]["name"]: each for each in self.cluster.api("GET", CLAIMS)["items"]}
            return [
                messages[case.name] or [results_of(claims[f"{case.name}-{n}"]) for n in range(len(case.claims))]
                for case in cases
            ]
        finally:
            self._clean_up()

    def _create(self, path, name, **body):
        return self.cluster.api("POST", path, body | {"metadata": {"name": name, "labels": {NAMESPACE: "own"}}})

    def _create_objects(self, case):
        room = {"pods": "1"}
        self._create(NODES, case.name, status={"capacity": room, "allocatable": room})
        for each in case.slice_objects(counters_apart=MINOR >= 35):
            self._create(SLICES, each["metadata"]["name"], spec=each["spec"])
        if case.taken:
            self._create(CLAIMS, f"{case.name}-taken", spec=asking(count=len(case.taken)))
            status = {"allocation": {"devices": {"results": case.held()}}}
            self.cluster.api("PATCH", f"{CLAIMS}/{case.name}-taken/status", {"status": status})
        for index, spec in enumerate(case.claims):
            self._create(CLAIMS, f"{case.name}-{index}", spec=spec)

    def _create_pod(self, case):
        here = {
            "nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [case.name]}]}]
        }
        spec = {
            "containers": [{"name": "app", "image": "none"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": here}},
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
            "resourceClaims": [
                {"name": f"c{n}", "resourceClaimName": f"{case.name}-{n}"} for n in range(len(case.claims))
            ],
        }
        self._create(PODS, case.name, spec=spec)

    def _collect(self, messages):
        for pod in self.cluster.api("GET", PODS)["items"]:
            for condition in pod["status"].get("conditions", ()):
                if condition["type"] == "PodScheduled":
                    messages[pod["metadata"]["name"]] = condition.get("message", "")
        return len(messages)

    def _undecided(self, cases, messages):
        names = [case.name for case in cases if case.name not in messages]
        lines = [
            line for line in self.cluster.log("kube-scheduler").splitlines() if any(name in line for name in names)
        ]
        return "\n".join([f"no verdict on {names}", *lines[-10:]])

    def _clean_up(self):
        self.cluster.api("DELETE", PODS)
        for claim in self.cluster.api("GET", CLAIMS)["items"]:
            if claim["metadata"].get("finalizers"):  # The claim controller would take seconds.
                self.cluster.api("PATCH", f"{CLAIMS}/{claim['metadata']['name']}", {"metadata": {"finalizers": None}})
        for path in CLAIMS, SLICES, NODES:
            self.cluster.api("DELETE", f"{path}?labelSelector={NAMESPACE}")
        self.cluster.wait(lambda: not self.cluster.api("GET", CLAIMS)["items"])


@pytest.fixture(scope="module")
def real(shared_cluster):
    cluster, labels = shared_cluster, {"resource.kubernetes.io/admin-access": "true"}
    cluster.api("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    for name, spec in CLASSES.items():
        cluster.api("POST", f"{DRA}/deviceclasses", {"metadata": {"name": name}, "spec": spec})
    cluster.wait(lambda: cluster.api("GET", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"))
    yield RealScheduler(cluster)
    for name in CLASSES:
        cluster.api("DELETE", f"{DRA}/deviceclasses/{name}")
    cluster.api("DELETE", f"/api/v1/namespaces/{NAMESPACE}")


def essence(allocation):
    return [
        sorted(
            (each["request"], each["device"], each.get("adminAccess", False), amounts(each.get("consumedCapacity", {})))
            for each in results
        )
        for results in allocation
    ]


def amounts(capacity):
    return [(name, parse_quantity(amount)) for name, amount in capacity.items()]


def pinned(case, allocation):
    """The case with only our subrequests and our devices left. A request for all has no choice, so it stays."""
    claims = copy.deepcopy(case.claims)
    for claim, results in zip(claims, allocation, strict=True):
        for request in claim["devices"]["requests"]:
            own = [each for each in results if each["request"].partition("/")[0] == request["name"]]
            choices = {f"{request['name']}/{each['name']}": each for each in request.get("firstAvailable", ())}
            for name, body in (choices or {request["name"]: request["exactly"]}).items():
                if "allocationMode" not in body:
                    ids = [each["device"] for each in own if each["request"] == name]
                    body["selectors"] = cel(f"{OWN}.id in {ids}") + body["selectors"]
    return replace(case, name=f"pinned-{case.name}", claims=claims)


@pytest.mark.timeout(300 + CASES)
def test_both_find_that_the_same_claims_fit_and_ours_are_allocations_that_kubernetes_makes(real):
    tally, disagreements = Counter(), []
    for first in range(0, CASES, BATCH):
        cases, to_pin = [generated(seed) for seed in range(first, min(first + BATCH, CASES))], []
        for case, theirs in zip(cases, real.decide(cases), strict=True):
            try:
                ours = case.allocate()
            except Unschedulable as error:
                tally["a selector fails" if isinstance(error, SelectorFailed) else "does not fit"] += 1
                if not isinstance(theirs, str) or (isinstance(error, SelectorFailed) and "CEL" not in theirs):
                    disagreements.append((case.name, str(error), theirs))
                continue
            if isinstance(theirs, str):
                disagreements.append((case.name, essence(ours), theirs))
            elif essence(ours) == essence(theirs):
                tally["fits, with the same devices"] += 1
            else:
                tally["fits, with other devices"] += 1
                if len(case.slices) == 1:  # Only the order of slices is left to chance.
                    disagreements.append((case.name, essence(ours), essence(theirs)))
            to_pin.append((pinned(case, ours), essence(ours)))
        for (case, ours), theirs in zip(to_pin, real.decide([case for case, _ in to_pin]), strict=True):
            if isinstance(theirs, str) or essence(theirs) != ours:
                disagreements.append((case.name, ours, theirs))
    print(dict(tally), *disagreements, sep="\n")
    assert not disagreements
    assert CASES / 4 < tally["does not fit"] < CASES * 3 / 4


def test_kubernetes_gives_the_verdicts_that_are_expected_of_our_selectors(real):
    verdicts, cases = {}, {}
    for index, expression in enumerate(VERDICTS):
        spec = asking(selectors=cel(expression))
        try:
            real.cluster.api("POST", f"{CLAIMS}?dryRun=All", {"metadata": {"name": "dry"}, "spec": spec})
            cases[expression] = Case(f"selector-{index}", [{"devices": [DEVICE]}], [], [spec])
        except AssertionError as refusal:
            is_about_it = "compilation failed" in str(refusal) or "must evaluate to bool" in str(refusal)
            verdicts[expression] = REFUSED if is_about_it and VERDICTS[expression] == REFUSED else str(refusal)
    for expression, answer in zip(cases, real.decide(list(cases.values())), strict=True):
        if "CEL runtime error" in answer:
            verdicts[expression] = VERDICTS[expression] if str(VERDICTS[expression]) in answer else answer
        else:
            verdicts[expression] = not isinstance(answer, str)
    assert {each: verdict for each, verdict in verdicts.items() if verdict != VERDICTS[each]} == {}
