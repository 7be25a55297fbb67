"""A mapping that knows how it differs from its predecessors, so that a follower's work is that of the change."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
W = TypeVar("W")

_STEPS_KEPT = 32


class TrackedMap(dict[K, V]):
    """Never changed in place. A successor shares the values, and copies only the table of pointers."""

    __slots__ = ("_steps", "_version")

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        super().__init__(items)
        self._version = object()
        self._steps: tuple[tuple[object, tuple[K, ...]], ...] = ()
        """The last predecessors' versions, each with the keys in which its successor differs."""

    def updated(self, changes: Mapping[K, V | None]) -> "TrackedMap[K, V]":
        """Returns a successor. None removes a key, a known key keeps its place, and a new one comes last."""
        if not (differing := {key: value for key, value in changes.items() if value is not self.get(key)}):
            return self
        new = TrackedMap(self)
        for key, value in differing.items():
            if value is None:
                del new[key]
            else:
                new[key] = value
        new._steps = (*self._steps, (self._version, tuple(differing)))[-_STEPS_KEPT:]
        return new

    def touched_since(self, old: "TrackedMap[K, V]") -> Collection[K] | None:
        """Returns the keys that updates have set or removed since `old`, or None if that is no recent ancestor."""
        if old is self:
            return ()
        for number, (version, _) in enumerate(self._steps):
            if version is old._version:
                return dict.fromkeys(key for _, keys in self._steps[number:] for key in keys)
        return None

    def changed_since(self, old: "TrackedMap[K, V]") -> list[K]:
        """Returns the keys whose values differ. It compares all of them only if it must."""
        keys = self.touched_since(old)
        pairs = ((key, self.get(key), old.get(key)) for key in ({**self, **old} if keys is None else keys))
        return [key for key, now, before in pairs if now is not before and now != before]


@dataclass(frozen=True)
class Derived(Generic[K, V, W]):
    """What a function gives for each item of a `TrackedMap`, where that is not None."""

    results: TrackedMap[K, W] = field(default_factory=TrackedMap)
    _source: TrackedMap[K, V] = field(default_factory=TrackedMap)
    _given: object = None

    def renewed(
        self,
        source: TrackedMap[K, V],
        derive: Callable[[K, V], W | None],
        *,
        given: object = None,
        doubted: Iterable[K] = (),
    ) -> "Derived[K, V, W]":
        """Derives only the touched and `doubted` items, unless `given`, on which `derive` depends too, has changed."""
        touched = source.touched_since(self._source) if given == self._given else None
        keys = source if touched is None else (*touched, *doubted)
        found = ((key, derive(key, source[key]) if key in source else None) for key in keys)
        if touched is None:
            results = TrackedMap((key, result) for key, result in found if result is not None)
        else:
            results = self.results.updated({key: result for key, result in found if result != self.results.get(key)})
        return Derived(results, source, given)


class MappedValues(Mapping[K, W]):
    """A view that converts each value when it is read, so making it costs nothing."""

    def __init__(self, source: Mapping[K, V], convert: Callable[[V], W]) -> None:
        self._source: Collection[K] = source
        self._read: Callable[[K], W] = lambda key: convert(source[key])

    def __getitem__(self, key: K) -> W:
        return self._read(key)

    def __iter__(self) -> Iterator[K]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)
