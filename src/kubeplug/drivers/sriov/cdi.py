"""The CDI names and specs of the plugin's --use-cdi."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kubeplug import Device, Edits, KubeplugError, Note
from kubeplug.drivers import cdi_specs
from kubeplug.drivers.sriov.options import Resource

_CLASSES = {"netDevice": "net-pci", "accelerator": "net-accel", "auxNetDevice": "net-sf"}


def kinds_of(resources: Mapping[str, Resource]) -> dict[str, str]:
    return {name: f"{name.partition('/')[0]}/{_CLASSES[each.device_type]}" for name, each in resources.items()}


def renew_specs(kinds: Mapping[str, str], devices: Sequence[Device], root: Path) -> Iterator[Note]:
    """Keeps one spec for each kind."""
    for kind in dict.fromkeys(kinds.values()):
        nodes = {device.id: device.edits.nodes for device in devices if kinds[device.resource] == kind}
        try:
            directory = cdi_specs.directory(root)
            cdi_specs.write(directory / f"sriov-kubeplug-{kind.replace('/', '-')}.json", kind, nodes)
        except OSError as error:
            problem = f"cannot write to the host's {cdi_specs.DIRECTORY} ({error.strerror})"
            raise KubeplugError(f"useCdi: {problem}; mount it under --host-root") from error
        yield from cdi_specs.note_rivals(directory, "sriov-dp-*", kind)


def by_names(edits: Edits, kinds: Mapping[str, str], devices: Iterable[Device]) -> Edits:
    names = [f"{kinds[device.resource]}={device.id}" for device in devices if device.edits.nodes]
    return replace(edits, nodes=(), cdi_devices=names)
