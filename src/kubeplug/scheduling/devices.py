"""The devices of ResourceSlices, and which pools can be allocated from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from kubeplug.cluster.api import Object

DeviceKey = tuple[str, str, str]
"""The driver, the pool and the device's name."""


@dataclass(frozen=True, eq=False)
class PublishedDevice:
    driver: str
    pool: str
    body: Object
    counter_sets: Mapping[str, Object]

    @property
    def key(self) -> DeviceKey:
        return self.driver, self.pool, self.body["name"]

    @property
    def is_shareable(self) -> bool:
        return bool(self.body.get("allowMultipleAllocations"))

    def attribute(self, name: str) -> object:
        return next(iter(self.typed_attribute(name).values()), None)

    def typed_attribute(self, name: str) -> Object:
        """As in the slice, such as `{"int": 1}`, or empty. A name without a domain is in the driver's."""
        attributes = self.body.get("attributes", {})
        bare = name.removeprefix(f"{self.driver}/")
        return attributes.get(f"{self.driver}/{bare}") or attributes.get(bare) or {}

    def by_domain(self, part: str) -> Iterator[tuple[str, str, Object]]:
        """The domain, the name and the entry of each of its `attributes`, or of its `capacity`."""
        for qualified, entry in self.body.get(part, {}).items():
            domain, _, name = qualified.rpartition("/")
            yield domain or self.driver, name, entry


def is_same(left: object, right: object) -> bool:
    """In Python, but not in Kubernetes or CEL, true equals 1."""
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def current_pools(specs: Iterable[Object]) -> Iterator[list[Object]]:
    """Groups slices' specs by pool, and leaves out all but each pool's newest generation."""
    pools: defaultdict[tuple[str, str], list[Object]] = defaultdict(list)
    for spec in specs:
        pools[spec["driver"], spec["pool"]["name"]].append(spec)
    for members in pools.values():
        newest = max(spec["pool"].get("generation", 0) for spec in members)
        yield [spec for spec in members if spec["pool"].get("generation", 0) == newest]


def published_devices(slices: Iterable[Object]) -> list[PublishedDevice]:
    """The devices of each pool that is whole and valid, in the order in which they are tried."""
    devices = []
    for current in current_pools(each["spec"] for each in sorted(slices, key=lambda each: each["metadata"]["name"])):
        driver, pool = current[0]["driver"], current[0]["pool"]["name"]
        if not _problem(current):
            sets = {found["name"]: found["counters"] for spec in current for found in spec.get("sharedCounters", ())}
            devices += [PublishedDevice(driver, pool, body, sets) for s in current for body in s.get("devices") or ()]
    return devices


def unusable_pools(slices: Iterable[Object]) -> list[str]:
    """What is wrong with each pool that `published_devices` leaves out."""
    return list(filter(None, map(_problem, current_pools(each["spec"] for each in slices))))


def _problem(specs: list[Object]) -> str | None:
    pool, expected = f"the pool {specs[0]['driver']}/{specs[0]['pool']['name']}", specs[0]["pool"]["resourceSliceCount"]
    if len(specs) != expected:
        return f"{pool} has {len(specs)} of its {expected} slices"
    names = Counter(body["name"] for spec in specs for body in spec.get("devices") or ())
    return next((f"{pool} has the device {name} twice" for name, count in names.items() if count > 1), None)
