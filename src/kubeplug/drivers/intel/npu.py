"""The `intel-npu` driver."""

import re
from collections.abc import AsyncIterator, Iterator
from functools import cached_property

from kubeplug import Api, Device, DeviceClass, Driver, Edits, Grant, Label, Note, linux
from kubeplug.drivers.drm import CardWatch
from kubeplug.drivers.intel.cards import VENDOR, Card, describe, device_nodes, left_out, offer, without_vendor
from kubeplug.drivers.intel.options import NPU_RESOURCE, NpuOptions

DEVICE_IDS = "643e", "7d1d", "7e4c", "ad1d", "b03e", "d71d", "fd3e"
KERNEL_DRIVER = "intel_vpu"
_MINOR = re.compile(r"accel[0-9]+")


class IntelNpu(Driver[NpuOptions]):
    name = "npu.intel.com"
    keeps_resource_classes = True

    @property
    def resources(self) -> list[str]:
        return self.options.resources

    @cached_property
    def _watch(self) -> CardWatch:
        return CardWatch(self.options.root(self.host_root), self.state_directory)

    def changes(self) -> AsyncIterator[object]:
        return self._watch.changes(subsystems=["accel", "pci"], paths=["/dev/accel/*"])

    def discover(self) -> list[Device | Label | Note]:
        findings = linux.scan(self.options.root(self.host_root), self._find)
        # Most signs of a sick card send no uevent, and a new card does.
        self.rescan_interval = 10.0 if any(isinstance(found, Device) for found in findings) else None
        return findings or [Note("this node has no Intel NPU")]

    def _find(self, sysfs: linux.Sysfs) -> Iterator[Device | Label | Note]:
        cards, is_labelled = [], False
        yield from without_vendor(sysfs, [KERNEL_DRIVER])
        for function in sysfs.pci_functions(vendor=VENDOR):
            with sysfs.unreadable:
                if function.device in (*DEVICE_IDS, *self.options.extra_ids):
                    is_labelled |= bool(function.driver == KERNEL_DRIVER or sysfs.entry("/sys/module/intel_vpu"))
                    if isinstance(found := self._examine(function, sysfs), Note):
                        yield found
                    else:
                        cards.append(found)
                elif function.driver == KERNEL_DRIVER:
                    advice = f"if it is an NPU, set `extraIDs: 0x{function.device}`"
                    yield left_out(function, f"its ID is unknown; {advice}" if function.device else "sysfs has no ID")
        if is_labelled:
            yield Label("intel.feature.node.kubernetes.io/npu")
        yield from offer(cards, self.options, for_claims=self.served_through is Api.DRA)

    def _examine(self, function: linux.PciFunction, sysfs: linux.Sysfs) -> Card | Note:
        if not (minor := next(filter(_MINOR.fullmatch, function.names("accel")), None)):
            reason = f"no kernel driver has it; load {KERNEL_DRIVER}, and see dmesg for missing firmware"
            reason = f"{function.driver} has given it no accel node" if function.driver else reason
            return left_out(function, reason, resource=NPU_RESOURCE)
        if not sysfs.file(node := f"/dev/accel/{minor}"):
            return left_out(function, f"{node} is missing", minor=minor, resource=NPU_RESOURCE)
        edits = Edits(nodes=device_nodes([node], self.options))
        return Card(describe(function, NPU_RESOURCE, edits, self._watch.problem(function)), minor)

    def classes(self) -> Iterator[DeviceClass]:
        yield DeviceClass(self.name)
        yield DeviceClass(f"accel.{self.name}", resource=NPU_RESOURCE, extended_resource=NPU_RESOURCE)

    async def prepare(self, grant: Grant) -> Edits:
        self.options.require_allowed(grant)
        return self.options.adapt(grant.edits)
