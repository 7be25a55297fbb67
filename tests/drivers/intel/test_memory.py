"""The queries, against a stand-in that reads and writes them by the kernel's structures."""

import ctypes
import errno
import os
from ctypes import c_int32, c_uint16, c_uint32, c_uint64

import pytest

from kubeplug import Api
from kubeplug.drivers.intel import memory
from tests.drivers.intel.conftest import Found
from tests.drivers.intel.machine import ARC, ARC_NAME, add_both, sysfs

GIB = 2**30
REGIONS = (0, 64 * GIB), (1, 8 * GIB), (1, 4 * GIB)  # The machine's own memory, and two tiles.


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


I915Query = structure(count=c_uint32, flags=c_uint32, items=c_uint64)
I915Item = structure(id=c_uint64, length=c_int32, flags=c_uint32, data=c_uint64)
I915Region = structure(kind=c_uint16, instance=c_uint16, pad=c_uint32, size=c_uint64, free=c_uint64, rest=c_uint64 * 8)
I915Answer = structure(count=c_uint32, pad=c_uint32 * 3, regions=I915Region * 3)
XeQuery = structure(extensions=c_uint64, id=c_uint32, length=c_uint32, data=c_uint64, rest=c_uint64 * 2)
XeRegion = structure(kind=c_uint16, instance=c_uint16, page=c_uint32, size=c_uint64, used=c_uint64, rest=c_uint64 * 8)
XeAnswer = structure(count=c_uint32, pad=c_uint32, regions=XeRegion * 3)


def read_write(number, argument):
    return 3 << 30 | ctypes.sizeof(argument) << 16 | ord("d") << 8 | 0x40 + number


@pytest.fixture
def asked(monkeypatch):
    asked = []

    def ioctl(descriptor, request, argument):
        asked.append(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))
        if request == read_write(0x39, I915Query):
            query, kind, id = I915Item.from_address(I915Query.from_buffer(argument).items), I915Answer, 4
        else:
            assert request == read_write(0, XeQuery)
            query, kind, id = XeQuery.from_buffer(argument), XeAnswer, 1
        assert query.id == id
        if query.length:
            assert query.length == ctypes.sizeof(kind)
            answer = kind.from_address(query.data)
            answer.count = len(REGIONS)
            for region, values in zip(answer.regions, REGIONS, strict=True):
                region.kind, region.size = values
        query.length = ctypes.sizeof(kind)

    monkeypatch.setattr(memory, "ioctl", ioctl)
    return asked


@pytest.mark.parametrize("kernel_driver", ["i915", "xe"])
def test_a_card_is_asked_once_for_its_own_memory(machine, configure, asked, kernel_driver):
    add_both(machine)
    machine.bind(ARC, kernel_driver)
    driver = configure()
    driver.served_through = Api.DRA
    for _ in range(2):
        assert Found(driver).devices[ARC_NAME].capacity == {"memory": "12288Mi", "millicores": 1000}
    assert asked.count("renderD129") == 2


def test_a_device_plugin_opens_no_node(machine, look, asked):
    add_both(machine)
    assert look().devices
    assert not asked


def test_a_card_that_cannot_be_asked_is_published_with_a_note(machine, look, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(memory, "ioctl", refuse)
    add_both(machine)
    found = look(api="dra")
    assert found.devices[ARC_NAME].capacity["memory"] == "0Mi"
    (note,) = found.notes.splitlines()  # An integrated GPU has none anyway.
    assert "card1" in note
    assert "must be privileged" in note

    machine.write(sysfs(ARC, "drm/card1/lmem_total_bytes"), f"{16 * GIB}\n")
    assert look(api="dra").devices[ARC_NAME].capacity["memory"] == "16384Mi"
