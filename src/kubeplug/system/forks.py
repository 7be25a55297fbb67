"""Keeps our sockets and locks out of processes that a driver forks, which could hold them after our death."""

import os
import weakref
from contextlib import suppress
from typing import Protocol, TypeVar


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=_HasDescriptor)

_private: weakref.WeakSet[_HasDescriptor] = weakref.WeakSet()


def close_on_fork(holder: T) -> T:
    """Marks a socket or a file, and returns it. In a forked child, its descriptor leads to /dev/null."""
    _private.add(holder)
    return holder


def _disown() -> None:
    # Replaced rather than closed, since the child's copy of the holder will close that number some day.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for holder in _private:
        with suppress(ValueError, OSError):  # It has been closed.
            os.dup2(nothing, holder.fileno(), inheritable=False)
    os.close(nothing)


os.register_at_fork(after_in_child=_disown)
