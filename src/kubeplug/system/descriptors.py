"""The process's file descriptors: shared out so that no use can take them all, and kept from forked children."""

import os
import resource
import weakref
from contextlib import suppress
from typing import Protocol, TypeVar

_FEWEST = 4


def descriptor_limit() -> int:
    """Returns the soft limit, which may be changed from outside while we run."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def descriptor_share(most: int) -> int:
    """Returns how many a passing use, such as one server's clients, may have: `most`, or fewer under a low limit."""
    return min(most, max(_FEWEST, descriptor_limit() // 32))


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=_HasDescriptor)

_private: weakref.WeakSet[_HasDescriptor] = weakref.WeakSet()


def close_on_fork(holder: T) -> T:
    """Marks a socket or a file, and returns it. In a forked child, its descriptor leads to /dev/null.

    A process that a driver forks could otherwise hold our sockets and locks after our death.
    """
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
