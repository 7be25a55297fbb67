"""Reads a DeviceTaintRule, in any version of its API."""

from contextlib import suppress
from datetime import UTC, datetime

from kubeplug.cluster.api import Object
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN, QUALIFIED_NAME, is_label_key
from kubeplug.node.manifests.sections import Section
from kubeplug.scheduling.taints import EFFECTS


def read_taint_rule(top: Section) -> Object:
    """Returns its `spec`."""
    spec = top.section("spec", ("deviceSelector", "taint"), only=True)
    rule = {"taint": _taint(spec.section("taint", ("key", "value", "effect", "timeAdded"), only=True))}
    if spec.has("deviceSelector"):  # Without one it matches no device, and with an empty one all.
        selector = spec.section("deviceSelector", ("driver", "pool", "device"), only=True)
        for key in selector.entries:
            if not selector.text(key):  # As from an unset variable. Left out, it would widen the rule.
                raise selector.error(key, "is empty; give a name, or remove the key to match any")
        selector.name("driver", DNS_SUBDOMAIN)
        selector.name("device", DNS_LABEL)
        rule["deviceSelector"] = {key: selector.text(key) for key in selector.entries}
    return rule


def _taint(taint: Section) -> Object:
    found = {key: taint.text(key) for key in ("key", "value", "effect", "timeAdded")}
    if not is_label_key(found["key"]):
        raise taint.error("key", f"expected a label's key, such as example.com/repair, found {found['key'][:80]!r}")
    if found["value"] and not QUALIFIED_NAME.fullmatch(found["value"]):
        raise taint.error("value", f"expected a label's value, such as planned, found {found['value'][:80]!r}")
    if found["effect"] not in EFFECTS:
        raise taint.error("effect", f"expected NoSchedule, NoExecute or None, found {found['effect'][:80]!r}")
    if found["timeAdded"]:
        found["timeAdded"] = _in_utc(found["timeAdded"], taint)
    return {key: value for key, value in found.items() if value}


def _in_utc(text: str, taint: Section) -> str:
    """As an API server takes it."""
    with suppress(ValueError, OverflowError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    raise taint.error("timeAdded", "expected a time such as 2030-01-31T12:00:00Z; leave it out to mean now")
