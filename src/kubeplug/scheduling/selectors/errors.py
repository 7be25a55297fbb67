"""How a selector fails, in Kubernetes' words."""

from difflib import get_close_matches

from kubeplug.errors import KubeplugError
from kubeplug.scheduling.devices import PublishedDevice

VERSION_IS_NO_STRING = "no such overload: compare a version with semver('1.2.3'), and a capacity with quantity('1Gi')"
VERSION_IN_CONSTANTS = "Kubernetes fails with 'hash of unhashable type'; look for a version in [semver('1.2.3')]"


class SelectorError(KubeplugError):
    """A selector fails on a device, or cannot be evaluated at all."""

    def __init__(self, expression: str, problem: str) -> None:
        super().__init__(problem)
        self.expression = expression


class CannotEvaluate(SelectorError):
    """It does not compile here. If an API server has accepted it, what is lacking is on our side."""


class NeedsCel(CannotEvaluate):
    def __init__(self, expression: str) -> None:
        super().__init__(
            expression,
            "this needs the extra `cel`; install kubeplug[cel]. Without it there is no CEL engine, which leaves "
            "device.driver == 'NAME' and device.attributes['DRIVER'].NAME == VALUE, joined by &&",
        )


def no_such_key(key: str, device: PublishedDevice) -> str:
    known = {name: (part, domain) for part in ("capacity", "attributes") for domain, name, _ in device.by_domain(part)}
    for near in get_close_matches(key, list(known), 1, 0.7):
        return f"no such key: {key}; the device has device.{known[near][0]}['{known[near][1]}'].{near}"
    return f"no such key: {key}; guard what only some devices have with has()"
