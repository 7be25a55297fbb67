"""The SR-IOV network device plugin's config file, with its flags as further keys."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from kubeplug import KeyRules, domain_problem, resource_name_problem

DeviceType = Literal["netDevice", "accelerator", "auxNetDevice"]


def _shape(pattern: str, expected: str) -> Meta:
    return Meta(pattern=rf"^\s*({pattern})\s*$", description=expected)


_HEX = "[0-9a-fA-F]"
_ADDRESS = rf"({_HEX}{{4,8}}:)?{_HEX}{{2}}:{_HEX}{{2}}\.[0-7]"
_RANGE = " *[0-9]{1,10}( *- *[0-9]{1,10})?"
_INDEXES = f"( *#{_RANGE}( *,{_RANGE})*)?"

_Hex = Annotated[str, _shape(f"(0[xX])?{_HEX}{{1,4}}", "up to four hex digits, such as 8086")]
_Driver = Annotated[str, _shape(r"[^\s,]+", "one kernel driver's name, such as vfio-pci")]
_Address = Annotated[str, _shape(_ADDRESS, "an address such as 0000:81:10.0")]
_PfName = Annotated[str, _shape(rf"[^\s#/,]+{_INDEXES}", "an interface, and optionally its VFs, as in eth0#0,2-5")]
_RootDevice = Annotated[
    str, _shape(_ADDRESS + _INDEXES, "an address, and optionally its VFs, as in 0000:81:00.0#0,2-5")
]
_Number = Annotated[str, _shape("[0-9]{1,10}", "a number")]

_COMMON = ("vendors", "devices", "drivers")
_NETWORK = (*_COMMON, "pfNames", "rootDevices", "linkTypes", "isRdma", "needVhostNet")
_SELECTOR_KEYS: dict[DeviceType, tuple[str, ...]] = {
    "netDevice": (*_NETWORK, "pciAddresses", "acpiIndexes", "pKeys", "vdpaType"),
    "accelerator": (*_COMMON, "pciAddresses"),
    "auxNetDevice": (*_NETWORK, "auxTypes"),
}

# The plugin accepts any key, so its users' files have strays. A near miss of one of ours is still an error.
_RULES = KeyRules(lenient=True, trims=True, narrowing="select only what may be given, as in pfNames: [eth0#2-7]")


def parse_parent(entry: str) -> tuple[str, list[range]]:
    """Splits `eth0#0,2-5` into the parent and the ranges of its functions. With no range, it means all."""
    parent, _, indexes = entry.partition("#")
    ends = [[int(end) for end in part.split("-")] for part in indexes.split(",") if part]
    return parent.strip(), [range(each[0], each[-1] + 1) for each in ends]


class _Section(Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Selector(_Section, frozen=True, kw_only=True):
    """Every key that is given must hold, by any of its values."""

    vendors: tuple[_Hex, ...] = ()
    devices: tuple[_Hex, ...] = ()
    drivers: tuple[_Driver, ...] = ()
    pci_addresses: tuple[_Address, ...] = ()
    pf_names: tuple[_PfName, ...] = ()
    root_devices: tuple[_RootDevice, ...] = ()
    link_types: tuple[Literal["ether", "infiniband"], ...] = ()
    acpi_indexes: tuple[_Number, ...] = ()
    p_keys: tuple[_Hex, ...] = ()
    aux_types: tuple[Literal["sf"], ...] = ()
    ddp_profiles: tuple[str, ...] = ()
    vdpa_type: Annotated[str, Meta(pattern="^(virtio|vhost)?$", description="virtio or vhost")] = ""
    is_rdma: bool = False
    need_vhost_net: bool = False

    key_rules: ClassVar[KeyRules] = replace(
        _RULES,
        selects=True,
        trims=False,  # Or `pfNames: ""` would select all.
        restricting=(*_SELECTOR_KEYS["netDevice"], "auxTypes", "ddpProfiles"),
        synonyms={"deviceIDs": "devices", "ifNames": "pfNames", "rdma": "isRdma"},
    )

    def __post_init__(self) -> None:
        if self.ddp_profiles:
            raise ValueError(
                "ddpProfiles cannot be evaluated, since sysfs does not show a NIC's DDP profile; "
                "select the PFs that have it by pfNames or rootDevices"
            )
        if self.is_rdma and self.vdpa_type:
            raise ValueError("isRdma and vdpaType exclude each other; keep one")
        for key, entries in ("pfNames", self.pf_names), ("rootDevices", self.root_devices):
            for entry in entries:
                if not all(parse_parent(entry)[1]):
                    raise ValueError(f"{key} has {entry!r}, with a range that runs backwards; put the lower end first")

    @property
    def given_keys(self) -> list[str]:
        names = zip(self.__struct_encode_fields__, self.__struct_fields__, strict=True)
        return [key for key, name in names if getattr(self, name)]


class Resource(_Section, frozen=True, kw_only=True):
    """One resource. A device goes to the first that selects it."""

    resource_name: Annotated[str, _shape("[-A-Za-z0-9_]+", "letters, digits, '_' and '-'")]
    selectors: Selector | Annotated[tuple[Selector, ...], Meta(min_length=1)]
    resource_prefix: str | None = None
    device_type: DeviceType = "netDevice"
    exclude_topology: bool = False
    additional_info: dict[str, dict[str, str | None] | None] | None = None
    link_health: bool = True
    spread_over_pfs: bool = False
    # The SR-IOV operator writes one of these two, as null.
    selector_obj: Any = None
    selector_objs: Any = None

    key_rules: ClassVar[KeyRules] = replace(
        _RULES,
        restricting=(
            *("resourceName", "resourcePrefix", "selectors", "deviceType", "excludeTopology", "additionalInfo"),
            *("linkHealth", "spreadOverPfs", "selectorObj", "selectorObjs"),
        ),
    )

    def __post_init__(self) -> None:
        if self.selector_obj or self.selector_objs:
            raise ValueError("SelectorObj selects nothing; move what it has to selectors")
        known = _SELECTOR_KEYS[self.device_type]
        for selector in self.all_selectors:
            if foreign := [key for key in selector.given_keys if key not in known]:
                raise ValueError(
                    f"the selector {foreign[0]} cannot be evaluated for deviceType {self.device_type}; "
                    f"change the type, or select by {', '.join(known)}"
                )
            if self.device_type == "auxNetDevice" and not selector.aux_types:
                raise ValueError('each selector of an auxNetDevice needs auxTypes; add "auxTypes": ["sf"]')

    @property
    def all_selectors(self) -> tuple[Selector, ...]:
        return (self.selectors,) if isinstance(self.selectors, Selector) else tuple(self.selectors)


class SriovOptions(_Section, frozen=True, kw_only=True):
    resource_list: Annotated[tuple[Resource, ...], Meta(max_length=1000)] = ()
    resource_prefix: str = "intel.com"
    use_cdi: bool = False

    key_rules: ClassVar[KeyRules] = replace(_RULES, restricting=("resourceList", "resourcePrefix", "useCdi"))

    def __post_init__(self) -> None:
        if problem := domain_problem(self.resource_prefix):
            raise ValueError(f"resourcePrefix: {problem}")
        for name, count in Counter(map(self._full_name, self.resource_list)).items():
            if problem := resource_name_problem(name):
                raise ValueError(f"resourceList: {problem}")
            if count > 1:
                raise ValueError(f"resourceList has {name} {count} times; give it once, with a list of selectors")

    @property
    def resources(self) -> dict[str, Resource]:
        """By their full names, in the file's order."""
        return {self._full_name(resource): resource for resource in self.resource_list}

    def _full_name(self, resource: Resource) -> str:
        return f"{resource.resource_prefix or self.resource_prefix}/{resource.resource_name}"
