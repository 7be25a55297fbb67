"""The names that devices and resources have under DRA. Claims store them, so these rules never change."""

import hashlib
import re

from kubeplug.model.device import Device
from kubeplug.model.names import DNS_LABEL

RESOURCE_ATTRIBUTE = "resource"
PARENT_ATTRIBUTE = "parent"
CLASS_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
"""Every DeviceClass is also an extended resource, under this prefix."""
LONGEST_ATTRIBUTE_BYTES = 64

_LONGEST_LABEL = 63
_DIGEST_LENGTH = 10


def dns_label(text: str) -> str:
    """`text` if it is a DNS label. Otherwise its letters and digits, and a digest that keeps look-alikes apart."""
    if DNS_LABEL.fullmatch(text):
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH]
    readable = "-".join(re.findall(r"[a-z0-9]+", text.lower()))[: _LONGEST_LABEL - _DIGEST_LENGTH - 1].rstrip("-")
    return f"{readable}-{digest}" if readable else digest


def dra_device_name(device: Device, replica_id: str | None = None) -> str:
    """The name in ResourceSlices, claims and PodResources of one of `device.replica_ids`, or of the device itself."""
    return dns_label(device.id if replica_id is None else replica_id)


def qualified_device_name(device: Device, replica_id: str) -> str:
    """Used instead when the driver has already listed that ID under another resource."""
    return dns_label(f"{device.resource}/{replica_id}")


def resource_attribute(resource: str) -> str:
    """The value of the attribute by which a DeviceClass selects the resource's devices."""
    return resource if len(resource) <= LONGEST_ATTRIBUTE_BYTES else dns_label(resource)


def device_class_name(resource: str) -> str:
    """`example.com/gpu` gives `gpu.example.com`."""
    domain, _, name = resource.partition("/")
    readable = f"{dns_label(name)}.{domain}"
    return readable if len(readable) <= 253 else dns_label(resource)
