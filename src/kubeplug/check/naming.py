"""What the names of resources, IDs and nodes say about sharing. Nothing on the wire says more."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from posixpath import basename

MOST_CARDS = 16
"""More devices than this are likely replicas."""

# Nodes that any number of containers may open.
_MADE_FOR_SHARING = (
    *("/dev/fuse", "/dev/kvm", "/dev/net/tun", "/dev/vhost-*", "/dev/vsock", "/dev/uinput", "/dev/vfio/vfio"),
    *("/dev/kfd", "/dev/dxg", "/dev/dri", "/dev/nvidia-uvm*", "/dev/nvidia-modeset", "/dev/*ctl", "/dev/*control"),
    *("/dev/infiniband*", "/dev/snd*", "/dev/sgx*", "/dev/sev", "/dev/tpmrm*", "/dev/*random", "/dev/dma_heap*"),
)
_SAYS_SHARED = re.compile(r"shar(e|ing)|replica|slice|slicing|slot|(?<![a-z])fuse|vgpu|token|seat|licen[cs]e", re.I)
_REPLICA = re.compile(r"(.+)::\d+")
_NUMBERED = re.compile(r"(.+?)[-_:.#]+(?:r|rep|ts)?\d+")
_INDEXED = re.compile(r"[a-z]+[-_]?\d\d?", re.I)
_PCI_ADDRESS = r"[0-9a-f]{4}[-:][0-9a-f]{2}[-:][0-9a-f]{2}[-.][0-7]"
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = re.compile(r"[0-9a-f]{32,}")
# Such as foo0 and sda, and the nodes that stand in for hardware in tests.
_ONE_OF_SEVERAL = re.compile(r".*\d.*|(s|v|xv)d[a-z]+|.*[-_][a-z]|null|zero|full")
_FIRST_DEVICE = re.compile(rf"0|[a-z_-]+0*[01]|.*({_PCI_ADDRESS}|{_UUID})", re.I)


def are_made_for_sharing(nodes: Collection[str]) -> bool:
    return bool(nodes) and all(any(fnmatchcase(node, glob) for glob in _MADE_FOR_SHARING) for node in nodes)


def says_shared(subject: str, nodes: Collection[str]) -> bool:
    """Whether a resource or driver is for sharing, by its name without the vendor's domain, or by its nodes."""
    return are_made_for_sharing(nodes) or bool(_SAYS_SHARED.search(_own_name(subject)))


def is_named_after(subject: str, host_paths: Collection[str]) -> bool:
    """As example.com/video0 is. A path in a container says nothing, since any device may be put there."""
    return any(_plain(_own_name(subject)) == _plain(basename(path)) for path in host_paths)


def are_replicas(ids: Collection[str], nodes: Collection[str], values: Collection[str]) -> bool:
    """Whether IDs count the users of one device, which gives these nodes and variables."""
    if all(map(_REPLICA.fullmatch, ids)):
        return True
    stem, *others = {found[1] if (found := _NUMBERED.fullmatch(id)) else id for id in ids}
    is_named = any(_plain(stem).endswith(_plain(basename(node))) for node in nodes)
    is_named |= set(ids) != {stem} and bool(re.search(f"({_PCI_ADDRESS}|{_UUID})$", stem, re.I))
    # A plain word in a variable, as in KIND=gpu, is the kind and not the device.
    return not others and (is_named or bool(_INDEXED.fullmatch(stem)) or (stem in values and not stem.isalpha()))


def are_slots(ids: Collection[str]) -> bool:
    """Whether a word in each says so. A card can be named after its slot too."""
    return all(map(_SAYS_SHARED.search, ids))


def are_too_many(ids: Collection[str]) -> bool:
    """Whether there are more of them than a node is likely to have cards."""
    return len(ids) > MOST_CARDS and not all(re.search(_PCI_ADDRESS, id) for id in ids)


def device_of(id: str) -> str:
    """`GPU-a` for its replica `GPU-a::1`."""
    return found[1] if (found := _REPLICA.fullmatch(id)) else id


def are_hashes(ids: Collection[str]) -> bool:
    """generic-device-plugin names replicas and devices alike in this way, so such IDs say nothing."""
    return all(map(_HASH.fullmatch, ids))


def is_one_of_several(nodes: Collection[str], values: Collection[str]) -> bool:
    """Whether an answer picks a device of a kind that a machine may have more of."""
    pattern = _ONE_OF_SEVERAL if nodes else _FIRST_DEVICE
    return any(pattern.fullmatch(basename(text)) for text in nodes or values)


def has_word(text: str, word: str) -> bool:
    return bool(word.strip("0123456789")) and bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text))


def _own_name(subject: str) -> str:
    return subject.partition("/")[2] or subject.partition(".")[0]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
