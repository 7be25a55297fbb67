"""Which devices each request could have if it were alone, and what rules out the others."""

from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field

from kubeplug.model.dra_names import RESOURCE_ATTRIBUTE, resource_attribute
from kubeplug.model.text import printable, truncated
from kubeplug.scheduling import selectors
from kubeplug.scheduling.claims import Request
from kubeplug.scheduling.devices import PublishedDevice, is_same
from kubeplug.scheduling.taints import untolerated, written_out
from kubeplug.scheduling.usage import IN_USE, UNCOUNTABLE, Usage, Use

_LONGEST_SELECTOR = 200
_DEVICES_BETWEEN_PAUSES = 32


@dataclass(frozen=True)
class Failure:
    """A device on which a selector fails. As in Kubernetes, that matters only once a search comes to it."""

    device: PublishedDevice
    message: str
    is_certain: bool
    """False if Kubernetes may well be able to evaluate it."""


@dataclass(eq=False)
class Option:
    """A request, or one of the subrequests of `firstAvailable`."""

    request: Request
    claim: int
    candidates: list[Use | Failure] = field(default_factory=list)
    """In the order in which they are tried."""
    failures: list[Failure] = field(default_factory=list)
    obstacles: Counter[str] = field(default_factory=Counter)
    """How many of the devices that it selects are out of reach, by the reason."""
    ruled_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names of its class's devices, by the first of its own selectors that each does not meet."""
    is_class_empty: bool = False
    """Whether its class's selectors rule out every device that they were tried on."""
    is_blocked: bool = False
    """Whether it asks for all, and one of them is out of reach."""

    @property
    def wants_all(self) -> bool:
        return self.request.allocation_mode == "All"

    @property
    def count(self) -> int:
        return len(self.candidates) if self.wants_all else self.request.count

    @property
    def uses(self) -> list[Use]:
        return [each for each in self.candidates if isinstance(each, Use)]


class OptionFinder:
    """Looks at every device for every request, and evaluates the same selectors on a device only once."""

    def __init__(self, devices: Sequence[PublishedDevice], usage: Usage) -> None:
        self._devices, self._usage = devices, usage
        self._verdicts: defaultdict[Hashable, dict[PublishedDevice, int | Failure | None]] = defaultdict(dict)

    def option(self, request: Request, claim: int) -> Generator[None, None, Option]:
        option, tolerations = Option(request, claim), written_out(request.tolerations)
        texts = (*request.class_selectors, *request.selectors)
        verdicts = self._verdicts[texts, len(request.class_selectors), request.device_class]
        for index, device in enumerate(self._devices, 1):
            if not index % _DEVICES_BETWEEN_PAUSES:
                yield
            if not _has_values(request, device):
                continue
            if device not in verdicts:
                verdicts[device] = _verdict(request, texts, device)
            if isinstance(verdict := verdicts[device], Failure):
                if option.wants_all or request.admin_access or not self._usage.is_held(device.key):
                    option.candidates.append(verdict)
                    option.failures.append(verdict)
            elif verdict is None:
                self._consider(option, device, bool(untolerated(device.body.get("taints", ()), tolerations)))
            elif verdict >= len(request.class_selectors):
                option.ruled_out[texts[verdict]].append(device.body["name"])
        of_class = range(len(request.class_selectors))
        option.is_class_empty = bool(verdicts) and all(verdict in of_class for verdict in verdicts.values())
        return option

    def _consider(self, option: Option, device: PublishedDevice, is_tainted: bool) -> None:
        try:
            use = Use.of(option.request, device, option.claim)
        except ValueError:  # A real API server also stores negative and huge quantities.
            option.obstacles[UNCOUNTABLE] += 1
            return
        if use is None:
            lacking = option.request.capacity.keys() - device.body.get("capacity", {}).keys()
            option.obstacles[f"without the capacity {printable(min(lacking)[:100])}" if lacking else "too small"] += 1
        elif obstacle := "tainted" if is_tainted else self._usage.obstacle(use):
            option.obstacles[obstacle] += 1
            # To Kubernetes, a device without the capacity is not one of "all".
            option.is_blocked |= option.wants_all and (obstacle == IN_USE or not self._usage.lacks_capacity(use))
        else:
            option.candidates.append(use)


def shortened(selector: str) -> str:
    return truncated(" ".join(selector.split()), _LONGEST_SELECTOR)


def _has_values(request: Request, device: PublishedDevice) -> bool:
    return (
        request.driver in (None, device.driver)
        and request.device in (None, device.body["name"])
        and (not request.resource or device.attribute(RESOURCE_ATTRIBUTE) == resource_attribute(request.resource))
        and all(is_same(device.attribute(name), value) for name, value in request.attributes.items())
    )


def _verdict(request: Request, texts: Sequence[str], device: PublishedDevice) -> int | Failure | None:
    try:
        return selectors.first_unmet(texts, device)
    except selectors.SelectorError as error:
        whose = "its class's" if error.expression in request.class_selectors else "the"
        where = f"`{shortened(error.expression)}` fails on the device {device.body['name']}"
        return Failure(device, f"{whose} selector {where}: {error}", not isinstance(error, selectors.CannotEvaluate))
