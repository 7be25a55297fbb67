"""What is kept on disk about a claim. Later releases must read these, so fields are only ever added."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import Struct

from kubeplug.model.device import CounterSet, Device, Version
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Claim
from kubeplug.plugin.dra.pool import Entry

FORMAT = 1
WHOLE_CLAIM = "*"
"""Stands where a request's name would, and cannot be one."""


class Result(Struct, frozen=True, omit_defaults=True):
    """One device of an allocation."""

    name: str
    share_id: str | None = None
    consumed: dict[str, str] = {}


class Request(Struct, frozen=True, omit_defaults=True):
    """One request's part of an allocation."""

    name: str
    """Without its subrequest, as pods name it."""
    results: list[Result]
    admin_access: bool = False
    parameters: Any = None
    parameters_source: str = "claim"


class Held(Struct, omit_defaults=True):
    """A device as it was when it was granted."""

    device: Device
    replica_id: str
    versions: list[str] = []
    """The attributes that are a `Version`, which JSON cannot tell from a string."""

    @classmethod
    def of(cls, entry: Entry) -> "Held":
        versions = [name for name, value in entry.device.attributes.items() if isinstance(value, Version)]
        return cls(entry.device, entry.replica_id, versions)

    def __post_init__(self) -> None:
        attributes = self.device.attributes
        if plain := [name for name in self.versions if type(attributes.get(name)) is str]:
            self.device = replace(self.device, attributes={**attributes, **{n: Version(attributes[n]) for n in plain}})


class Record(Struct, frozen=True):
    """Says that the claim holds its devices. It is on disk before any hook runs, and until all have been undone."""

    version: int
    claim: Claim
    requests: list[Request]
    devices: dict[str, Held]
    counter_sets: list[CounterSet] = []

    def __post_init__(self) -> None:
        if any(result.name not in self.devices for request in self.requests for result in request.results):
            raise ValueError("a request names a device that is not stored")

    def entries(self, *, admin_access: bool) -> Iterator[Entry]:
        """With `admin_access`, also those that the claim only looks at."""
        for request in self.requests:
            for result in request.results if admin_access or not request.admin_access else ():
                held = self.devices[result.name]
                yield Entry(result.name, held.device, held.replica_id)


class Outcome(Struct, frozen=True):
    """What `prepare` returned. Losing it only means that the hook runs again."""

    version: int
    boot_id: str
    edits: dict[str, Edits]
    """By request."""
    joined: dict[str, dict[str, str]] = {}
    """By request or `WHOLE_CLAIM`: variables that also list what the same containers get from other requests."""
