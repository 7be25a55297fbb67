"""What a probe pod sees of its device, and whether two see the same one. It never opens a device."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kubeplug.check.scenario import some

PROGRAMS = "sh, env, find, ls, cat and sleep"

# The argument is the seconds to stay for. As a container's first process, a shell takes SIGTERM only with a trap.
SCRIPT = """\
trap 'exit 0' TERM
echo '#variables'; env
echo '#nodes'; find /dev / -xdev '(' -type c -o -type b ')' -exec ls -ln '{}' + 2>/dev/null
echo '#mounts'; cat /proc/self/mountinfo
echo '#links'; for link in /sys/class/net/*/; do echo "$link `cat "$link/address" 2>/dev/null`"; done
echo '#end'
sleep "$1" & wait
"""

_SECTIONS = {
    "#variables": re.compile(r"(?P<name>[^=\s]+)=(?P<value>.*)"),
    "#nodes": re.compile(r"(?P<value>[cb])\S+\s+\d+\s+\d+\s+\d+\s+(\d+),\s*(\d+)\s[^/]*(?P<name>/.*)"),
    "#mounts": re.compile(r"\d+ \d+ (?P<value>\d+:\d+ \S+) (?P<name>\S+) .*"),
    "#links": re.compile(r"/sys/class/net/(?P<name>[^/]+)/ (?P<value>.*)"),
}
_NULL = "c 1:3"
# Each open of these makes a thing of its own: fuse, tun, kvm, vhost-net, vhost-vsock, uinput and VFIO's container.
_FOR_ALL = frozenset(f"c 10:{minor}" for minor in (229, 200, 232, 238, 241, 223, 196))
_FOR_ALL_BY_NAME = re.compile(r"/dev/(sgx[_/](enclave|provision)|vsock|infiniband/rdma_cm|u?random)")


@dataclass(frozen=True)
class ContainerView:
    variables: Mapping[str, str]
    nodes: Mapping[str, str]
    """The type and the numbers, by path."""
    mounts: Mapping[str, str]
    """The file system and the path in it, by mount point."""
    links: Mapping[str, str]
    """Each network interface's address."""

    @classmethod
    def parse(cls, log: str, own_names: Iterable[str] = ()) -> "ContainerView | None":
        """None until the log is whole. `own_names`, such as the pod's UID, say nothing of a device and are dropped."""
        for name in own_names:
            log = log.replace(name, "*")
        if "#end" not in (lines := log.splitlines()):
            return None
        found: dict[str, dict[str, str]] = {heading: {} for heading in _SECTIONS}
        heading = ""
        for line in lines:
            if line in _SECTIONS:
                heading = line
            elif heading and (match := _SECTIONS[heading].fullmatch(line)):
                numbers = f" {match[2]}:{match[3]}" if heading == "#nodes" else ""
                found[heading][match["name"]] = match["value"] + numbers
        return cls(*found.values())

    @property
    def is_plausible(self) -> bool:
        """Whether the image has the programs that it takes: every container has these three."""
        return bool(self.variables and self.mounts) and _NULL in self.nodes.values()

    def beyond(self, plain: "ContainerView") -> "ContainerView":
        """Without what a pod with no device has too."""
        return ContainerView(
            {name: value for name, value in self.variables.items() if plain.variables.get(name) != value},
            {path: value for path, value in self.nodes.items() if plain.nodes.get(path) != value},
            {path: value for path, value in self.mounts.items() if path not in plain.mounts},
            {name: value for name, value in self.links.items() if name not in plain.links},
        )

    @property
    def hardware(self) -> frozenset[str]:
        """The numbers of the nodes that stand for one piece of hardware."""
        return frozenset(
            numbers
            for path, numbers in self.nodes.items()
            if numbers not in _FOR_ALL and not _FOR_ALL_BY_NAME.fullmatch(path)
        )

    @property
    def is_for_all(self) -> bool:
        """Whether it has nodes, and only such as the kernel makes for any number of users."""
        return bool(self.nodes) and not self.hardware

    def is_same_device(self, other: "ContainerView") -> bool:
        """Nodes decide where there are any, since a plugin may well put each pod's ID in a variable.

        Two devices may have some nodes in common, such as /dev/kfd, but not all.
        """
        if self.hardware or other.hardware:
            return self.hardware == other.hardware
        return self == other

    def __bool__(self) -> bool:
        return bool(self.variables or self.nodes or self.mounts or self.links)

    def __str__(self) -> str:
        return some(
            [
                *(f"{path} ({numbers})" for path, numbers in sorted(self.nodes.items())),
                *(f"the interface {name}" for name in sorted(self.links)),
                *(f"{name}={value[:60]}" for name, value in sorted(self.variables.items())),
                *(f"the mount {path}" for path in sorted(self.mounts)),
            ]
        )
