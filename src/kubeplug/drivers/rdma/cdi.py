"""The CDI spec and the annotation of the plugin's --use-cdi."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path

from kubeplug import DeviceNode, Edits, Note
from kubeplug.drivers import cdi_specs
from kubeplug.drivers.rdma.adapters import Adapter

_KIND = "nvidia.com/net-rdma"
_ANNOTATION = "cdi.k8s.io/nvidia.com_net-rdma"
_FILE = "kubeplug-net-rdma.json"


def cdi_edits(resource: str, adapters: Iterable[Adapter]) -> Edits:
    """Each resource has its own key, since the kubelet keeps only the first value of one."""
    key = f"{_ANNOTATION}-{sha256(resource.encode()).hexdigest()[:16]}"
    return Edits(annotations={key: ",".join(f"{_KIND}={adapter.name}" for adapter in adapters)})


def write_spec(directory: Path, adapters: Sequence[Adapter]) -> None:
    """Describes every adapter, whatever the config selects, so that the two instances of a reload agree."""
    cdi_specs.write(directory / _FILE, _KIND, {each.name: [*map(DeviceNode, each.nodes)] for each in adapters})


def note_rivals(directory: Path) -> Iterator[Note]:
    return cdi_specs.note_rivals(directory, "nvidia.com_*", _KIND)
