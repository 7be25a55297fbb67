"""What a USB device or a PCI function is to a selector, and to a claim."""

from collections.abc import Mapping

from kubeplug.drivers.attributes import cut_to_fit
from kubeplug.linux import PciFunction, UsbDevice

Attributes = dict[str, str | int]
Hardware = UsbDevice | PciFunction

_PROPERTIES = {"class": "pci_class"}
"""Of the criteria that `kubeplug.linux` calls by another name."""


def fact(hardware: Hardware, criterion: str) -> str:
    """Returns its value for one of a selector's criteria."""
    value: str = getattr(hardware, _PROPERTIES.get(criterion, criterion))
    return value


def has(hardware: Hardware, criterion: str, wanted: str) -> bool:
    if fact(hardware, criterion) == wanted:
        return True
    if isinstance(hardware, UsbDevice):
        return False
    if criterion == "address":
        return hardware.address == wanted.lower()
    return hardware.matches(**{_PROPERTIES.get(criterion, criterion): wanted})


def is_hub(device: UsbDevice) -> bool:
    return device.read("bDeviceClass") == "09"


def is_bridge(function: PciFunction) -> bool:
    return function.pci_class.startswith("06")


def attributes(values: Mapping[str, str | int | None]) -> Attributes:
    """Drops the unknown values, and cuts text to what a ResourceSlice takes."""
    return {
        name: cut_to_fit(value) if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None and value != ""
    }


def attributes_of(hardware: Hardware) -> Attributes:
    if isinstance(hardware, UsbDevice):
        return attributes(
            {
                "bus": "usb",
                "vendor": hardware.vendor,
                "product": hardware.product,
                "serial": hardware.serial,
                "port": hardware.port,
                "productName": hardware.read("product"),
                "manufacturer": hardware.read("manufacturer"),
            }
        )
    return attributes(
        {
            "bus": "pci",
            "vendor": hardware.vendor,
            "device": hardware.device,
            "class": hardware.pci_class,
            "address": hardware.address,
            "driver": hardware.driver,
            "numaNode": hardware.numa_node,
            "iommuGroup": hardware.iommu_group,
            **hardware.standard_attributes,
        }
    )
