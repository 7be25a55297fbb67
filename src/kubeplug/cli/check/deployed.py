"""`kubeplug check --deployed`."""

from collections.abc import Callable


def or_deployed(check: Callable[..., None]) -> Callable[..., None]:
    """The place of `--deployed` and its flags, which `check` itself never sees."""
    return check
