"""The options, which are the RDMA shared device plugin's config file and its flags."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from kubeplug import KeyRules, Slip, resource_name_problem

_PCI_ID = re.compile(r"[0-9a-f]{4}")
_LINK_TYPES = "ether", "infiniband"
_INTERFACE_NAME = re.compile(r"[^\s/:,*?\[\]]{1,15}")


def pci_id(text: str) -> str:
    return text.strip().lower().removeprefix("0x")


class Selector(Struct, frozen=True, rename="camel"):
    """Each list that is not empty must hold, by any of its values."""

    key_rules: ClassVar[KeyRules] = KeyRules(
        restricting=("vendors", "deviceIds", "drivers", "ifNames", "linkTypes"),
        selects=True,
        synonyms={"devices": "deviceIds", "pfNames": "ifNames", "interfaces": "ifNames"},
        slips=f"{__name__}:Selector.slips",
    )

    vendors: tuple[str, ...] = ()
    device_ids: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    if_names: tuple[str, ...] = ()
    link_types: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not any(asdict(self).values())

    def slips(self) -> Iterator[Slip]:
        """The plugin runs with a value that can match nothing, so such a one is only a warning."""
        for key, ids in ("vendors", self.vendors), ("deviceIds", self.device_ids):
            for index, id in enumerate(ids):
                if not _PCI_ID.fullmatch(pci_id(id)):
                    yield "warning", (key, index), "matches nothing; write four hex digits, as `lspci -n` does"
        for index, link_type in enumerate(self.link_types):
            if link_type.strip().lower() not in _LINK_TYPES:
                yield "warning", ("linkTypes", index), "matches nothing; write ether, for RoCE too, or infiniband"
        yield from _interface_slips("ifNames", self.if_names)


def _interface_slips(key: str, names: tuple[str, ...]) -> Iterator[Slip]:
    for index, name in enumerate(names):
        if not _INTERFACE_NAME.fullmatch(name.strip()):
            yield "warning", (key, index), "matches nothing; give each interface's whole name as an item of its own"


class ResourceConfig(Struct, frozen=True, rename="camel"):
    key_rules: ClassVar[KeyRules] = KeyRules(
        lenient=True,
        trims=True,
        restricting=("selectors", "devices", "rdmaHcaMax", "each"),
        narrowing="narrow its selectors",
        slips=f"{__name__}:ResourceConfig.slips",
    )

    resource_name: str
    resource_prefix: str = "rdma"
    rdma_hca_max: Annotated[int, Meta(ge=0)] = 0
    """How many containers may hold it at once."""
    selectors: tuple[Selector, ...] = ()
    devices: tuple[str, ...] = ()
    """The old form of `selectors.ifNames`."""
    each: bool = False
    """Whether each match is a device with slots of its own. Otherwise a slot gives all matches."""
    require_active_ports: Literal["any", "all", "none"] = "any"

    def __post_init__(self) -> None:
        if problem := resource_name_problem(self.resource):
            raise ValueError(f"resourcePrefix and resourceName: {problem}")
        has_selectors = not all(selector.is_empty for selector in self.selectors)
        if has_selectors and self.devices:
            raise ValueError("it has both selectors and devices; move the devices to selectors.ifNames")
        if not has_selectors and not self.devices:
            raise ValueError('it selects nothing; add selectors, as in "selectors": {"vendors": ["15b3"]}')

    @property
    def resource(self) -> str:
        return f"{self.resource_prefix}/{self.resource_name}"

    @property
    def alternatives(self) -> list[Selector]:
        """The selectors, of which a device must meet one."""
        return [each for each in self.selectors if not each.is_empty] or [Selector(if_names=self.devices)]

    def slips(self) -> Iterator[Slip]:
        if not self.rdma_hca_max:
            yield "warning", (), "offers nothing; set rdmaHcaMax to the number of containers that may share it"
        yield from _interface_slips("devices", self.devices)


_EVERY_DEVICE = ResourceConfig("hca", rdma_hca_max=100, selectors=(Selector(link_types=_LINK_TYPES),))


class RdmaOptions(Struct, frozen=True, rename="camel"):
    key_rules: ClassVar[KeyRules] = KeyRules(
        lenient=True,
        restricting=("configList",),
        never_blank=("configList",),
        narrowing="narrow the selectors",
        sized_by="configList",
    )

    config_list: Annotated[tuple[ResourceConfig, ...], Meta(min_length=1)] = (_EVERY_DEVICE,)
    periodic_update_interval: Annotated[int, Meta(ge=0, le=10**9)] = 60
    """Seconds between scans that no event prompted."""
    use_cdi: bool = False
    cdi_directory: str | None = None
    """Where this process writes the spec for `use_cdi`. The default is the host's /run/cdi."""
    config_file: str | None = None
    """Refused, since kubeplug's own --config takes that file."""

    def __post_init__(self) -> None:
        if self.config_file is not None:
            raise ValueError("configFile: give that file to kubeplug itself with --config, or put its configList here")
        for name, count in Counter(config.resource_name for config in self.config_list).items():
            if count > 1:
                raise ValueError(f"configList has the resourceName {name!r} {count} times; give each entry its own")

    def sizes(self) -> Iterator[tuple[str, int, int]]:
        return ((config.resource, 1, config.rdma_hca_max) for config in self.config_list)
