"""The class that driver authors extend."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from kubeplug.model.device import CounterSet, Device, Note
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Choice, Grant

Finding = Device | CounterSet | Note


class Api(StrEnum):
    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"


@dataclass(frozen=True)
class NoOptions:
    pass


class Driver:
    """Finds one kind of hardware and readies it for containers. Only `name` and `discover` are required.

    A hook is `def`, and then runs on a daemon thread and may block, or `async def`. Calls of `prepare`,
    `release` and `before_start` never overlap for one device. They do overlap with `discover` and `prefer`.
    """

    name: str = ""
    """A DNS name of up to 63 characters, such as `fpga.example.com`."""

    Options: ClassVar[type[Any]] = NoOptions
    """A dataclass or `msgspec.Struct` that types the `options` of the config file."""
    ClaimParameters: ClassVar[type[Any] | None] = None
    """The same for a claim's opaque configuration, which arrives as `Grant.parameters`."""

    apis: Collection[Api | str] | None = None
    """The APIs that may serve it. None means both, but `release` and counters then need DRA."""
    rescan_interval: float | None = None
    """Seconds between unprompted calls of `discover`. None means 10, or 60 if there is a `changes` hook."""
    discovery_grace: float = 30.0
    """Seconds that `discover` may hang or keep failing before the devices' health is Unknown."""
    hook_timeout: float = 25.0
    """Seconds that a device plugin's call waits for a hook. Running out does not interrupt the hook."""

    options: Any = None
    host_root: Path = Path("/")
    """Where this process sees the host's files. Paths in `Edits` never start with it."""
    state_directory: Path | None = None
    """The driver's own directory, kept over reloads, restarts and reboots. Create it when you first write.

    It is set before set-up, and stays None where nothing is served, as in `kubeplug devices`.
    """

    def __init__(self, *, host_root: str | PathLike[str] | None = None, **options: Any) -> None:
        """For tests and scripts: `Simulated(count=2)` sets `options` to `Simulated.Options(count=2)`."""
        if host_root is not None:
            self.host_root = Path(host_root)
        if options or self.options is None:
            self.options = self.Options(**options)

    @classmethod
    def configured(cls, options: Any, host_root: Path) -> Self:
        """Makes an instance whose own `__init__` needs no arguments, and already sees both values."""
        driver = cls.__new__(cls)
        driver.options = options
        driver.host_root = host_root
        cls.__init__(driver)
        return driver

    async def __aenter__(self) -> Self:
        """Sets up, before any other hook. If it raises, it is called again with backoff.

        For set-up that blocks, define `__enter__` and `__exit__` instead.
        """
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Cleans up after the last socket has closed. Pods may still be using the devices."""

    def discover(self) -> Iterable[Finding] | AsyncIterable[Finding] | Awaitable[Iterable[Finding]]:
        """Yields every device that is present now. Runs often, but one call at a time.

        If it raises, the devices that it did not reach stay as they were for `discovery_grace`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a discover() method")

    def changes(self) -> AsyncIterator[object] | Iterator[object] | None:
        """Each item means "discover again now"; `kubeplug.watch` makes such an iterator.

        A plain generator is read on a thread, and may block.
        """
        return None

    def prepare(self, grant: Grant) -> Edits | Awaitable[Edits]:
        """Readies the devices, and returns everything that the container gets.

        A device plugin is never told that a container has ended, so the same device can come again
        without a `release` in between.
        """
        return grant.edits

    def release(self, grant: Grant) -> Awaitable[None] | None:
        """DRA: undoes `prepare`. May repeat, follow a failed `prepare`, or reach a later process."""
        return None

    def before_start(self, grant: Grant) -> Awaitable[None] | None:
        """Device plugin: runs before each start of the container, restarts included."""
        return None

    def prefer(self, choice: Choice) -> Iterable[str] | Awaitable[Iterable[str]]:
        """Device plugin: returns the best IDs of `choice.available`, best first.

        What is missing or invalid in the answer is made up by spreading over the least used devices.
        """
        return ()


def has_hook(driver: Driver, hook: str) -> bool:
    """Whether the driver overrides the hook."""
    return getattr(getattr(driver, hook), "__func__", None) is not getattr(Driver, hook)


def api_problem(driver: Driver, api: Api) -> str | None:
    """Why `api` must not serve this driver, if so."""
    if driver.apis is not None:
        allowed = [driver.apis] if isinstance(driver.apis, str) else list(driver.apis)
        if api not in allowed:
            return f"{driver.name} does not support {api}; set api to {' or '.join(allowed)}"
    elif api is Api.DEVICE_PLUGIN and has_hook(driver, "release"):
        return (
            f"{driver.name} has a release hook, which the device plugin API never calls; use --api dra, "
            "or set apis = ['device-plugin', 'dra'] in the class if it is safe without"
        )
    return None
