"""What of CEL `why` evaluates without the extra, and that the rest is never guessed."""

import pytest

from kubeplug.fleet.objects import DeviceSummary
from kubeplug.fleet.selectors import selects
from tests.fleet.objects import DRIVER, device
from tests.support.cel import without_cel

ATTRIBUTES = {"model": {"string": "A && B!"}, "index": {"int": 2}, "k8s.io/root": {"bool": True}, "v": {"version": "1"}}
DEVICE = DeviceSummary.of(DRIVER, "pool", device(attributes=ATTRIBUTES))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("OWN.model == 'A && B!' &&\n OWN.index >= 2 // both", True),
        ("OWN.index in [0, 1] || !device.attributes['k8s.io'].root", False),
        ("!has(OWN.other) == true && OWN['index'] != -1 && 'model' in OWN", True),
        ("OWN.other == 1 || OWN.model.lowerAscii().startsWith('a')", True),
        ("!(OWN.other == 1)", False),
        (f"device.capacity['{DRIVER}'].memory.compareTo(quantity('40Gi')) >= 0", True),
        (f"device.capacity['{DRIVER}'].memory.isGreaterThan(quantity('40Gi'))", False),
        ("OWN.v.isGreaterThan(semver('0.1.0'))", None),
        ("OWN.index", None),
        ("!OWN.model || false", None),
        ("OWN.index == 2 ? true : false", None),
        ("cel.bind(a, OWN, a.index == 2) && device.driver == 'other'", False),
        ("__import__('os').getpid() > 0", None),
        ("(" * 500 + "true" + ")" * 500, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_selects(expression, expected, monkeypatch):
    without_cel(monkeypatch)
    assert selects([expression.replace("OWN", f'device.attributes["{DRIVER}"]')], DEVICE) is expected
