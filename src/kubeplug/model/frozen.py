"""Copies what a driver passes in, so that changing it later cannot change a published snapshot.

None of this raises. An exception inside `discover` would hide the devices after the bad one, so values
of the wrong type pass through, and `validation` names them.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn


class FrozenMap(dict[Any, Any]):
    """A dict that is hashable and refuses changes."""

    __slots__ = ()

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; use dataclasses.replace() to make a changed copy")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __eq__(self, other: object) -> bool:
        # To Python, 1 == True and "1.0.0" == Version("1.0.0"); to a claim's selector they differ.
        if not isinstance(other, FrozenMap):
            return super().__eq__(other)
        return super().__eq__(other) and all(type(value) is type(other[key]) for key, value in self.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenMap, (dict(self),)


EMPTY = FrozenMap()

# Each scan makes every device afresh, and a check for an abstract class is slow. So the usual types come first.
_FROZEN = FrozenMap, str, int
_MAPPINGS = dict, Mapping
_SEQUENCES = tuple, list


def freeze_mapping(value: object) -> object:
    if isinstance(value, _FROZEN) or not isinstance(value, _MAPPINGS):
        return value
    return FrozenMap({key: freeze_mapping(item) for key, item in value.items()}) if value else EMPTY


def freeze_sequence(value: object) -> tuple[object, ...]:
    """A single value stands for a list of one, so a lone string is not split into letters."""
    if isinstance(value, _SEQUENCES) or (isinstance(value, Iterable) and not isinstance(value, str | bytes)):
        return tuple(value)
    return (value,)


def freeze_path(value: object) -> object:
    return os.fspath(value) if type(value) is not str and isinstance(value, os.PathLike) else value


def assign(instance: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(instance, name, value)
