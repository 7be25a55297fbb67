"""Taints, tolerations and DeviceTaintRules, in Kubernetes' JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kubeplug.cluster.api import Object
from kubeplug.scheduling.devices import DeviceKey, PublishedDevice

REPELLING_EFFECTS = ("NoSchedule", "NoExecute")
EFFECTS = (*REPELLING_EFFECTS, "None")
EVICTED = "DeletionByDeviceTaintManager"
"""The reason of a pod that a NoExecute taint on its device has ended."""


def written_out(tolerations: Iterable[str | Mapping[str, Any]]) -> list[Object]:
    """A bare key tolerates every taint that has it. It names each effect, since eviction goes only by such entries."""
    found: list[Object] = []
    for each in tolerations:
        if isinstance(each, str):
            found += [{"key": each, "operator": "Exists", "effect": effect} for effect in REPELLING_EFFECTS]
        else:
            found.append({"operator": "Equal", **each})
    return found


def untolerated(taints: Iterable[Object], tolerations: Sequence[Object]) -> list[Object]:
    """Those that keep a new pod away, from nodes and from devices alike."""
    return [
        taint
        for taint in taints
        if taint["effect"] in REPELLING_EFFECTS and not any(tolerates(each, taint) for each in tolerations)
    ]


def tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def tolerated_for(tolerations: Iterable[Object], taint: Object) -> float | None:
    """For how many seconds a pod may keep a device with this taint: None if not at all, and infinity if for good.

    This is the eviction controller's rule. Unlike the scheduler, it ignores a toleration that names no effect.
    """
    if taint["effect"] != "NoExecute":
        return math.inf
    matching = [each for each in tolerations if each.get("effect") == "NoExecute" and tolerates(each, taint)]
    seconds = [each.get("tolerationSeconds") for each in matching]
    if None in seconds:
        return math.inf
    return min((max(each or 0, 0) for each in seconds), default=None)


def selected_by(rule: Object) -> DeviceKey | None:
    """The devices that a DeviceTaintRule is for, where an empty part stands for any. None if it is for none."""
    chosen = rule["spec"].get("deviceSelector")
    if chosen is None or not chosen.keys() <= {"driver", "pool", "device"}:  # Up to 1.34 it could have CEL.
        return None
    return chosen.get("driver", ""), chosen.get("pool", ""), chosen.get("device", "")


def rule_selects(rule: Object, key: DeviceKey) -> bool:
    chosen = selected_by(rule)
    return chosen is not None and all(part in ("", own) for part, own in zip(chosen, key, strict=True))


def with_taints(device: PublishedDevice, taints: Sequence[Object]) -> PublishedDevice:
    if not taints:
        return device
    return replace(device, body=device.body | {"taints": [*device.body.get("taints", ()), *taints]})


def with_rules(device: PublishedDevice, rules: Iterable[Object]) -> PublishedDevice:
    return with_taints(device, [rule["spec"]["taint"] for rule in rules if rule_selects(rule, device.key)])
