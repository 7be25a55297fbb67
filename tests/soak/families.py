"""For each driver: its hardware, the ways in which that can change, and the configs that an operator moves between."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from tests.drivers.amd.machines import RADEON, AmdMachine
from tests.drivers.intel.machine import add_gpu
from tests.drivers.nvidia import standin
from tests.soak.machine import Unit

_PROBES_AT_ONCE = 63  # An Xid that is otherwise ignored.


@dataclass(frozen=True)
class Setting:
    """What the config says of one family."""

    api: str
    width: int = 1
    """How many containers may hold each unit."""
    is_renamed: bool = False
    leaves_one_out: bool = False
    style: str = ""


class Family:
    """Unit 0 is never away for longer than a replug takes, so that there is always a resource."""

    use = ""
    names = ()
    knobs: ClassVar = {}
    """The values that an edit may give to each field of the `Setting`."""
    first_number = 0
    can_renumber = can_sicken = False
    can_leave = True
    is_in_first_release = False
    is_granted_by_name = False
    shares_what_is_held = False
    """Whether a higher width also applies to a unit that a pod has to itself, as the driver's page says."""

    def __init__(self, machine):
        self.machine = machine
        self.units = [Unit(self, index, name, self.first_number + index) for index, name in enumerate(self.names)]
        machine.units += self.units
        for unit in self.units:
            self.plug(unit)

    def __repr__(self):
        return type(self).__name__

    def first_setting(self, api):
        return Setting(api, style=self.knobs.get("style", [""])[0])

    def edited(self, setting, rng):
        knob = rng.choice(list(self.knobs))
        return replace(setting, **{knob: rng.choice([v for v in self.knobs[knob] if v != getattr(setting, knob)])})

    def renamed(self, setting):
        return replace(setting, is_renamed=True)

    def selected(self, setting):
        return self.units[:-1] if setting.leaves_one_out else self.units

    def plug(self, unit):
        if not unit.is_present:
            self.machine.note_arrival(unit, self._add(unit))

    def unplug(self, unit):
        if unit.is_present:
            unit.is_present = False
            self._remove(unit)

    def change_one(self, rng):
        """Plugs, unplugs, sickens or heals."""
        ailing = [unit for unit in self.units if not (unit.is_present and unit.is_healthy)]
        unit = rng.choice(ailing if ailing and rng.random() < 0.7 else self.units[1:])  # Or few would be left.
        if not unit.is_present:
            self.plug(unit)
        elif not unit.is_healthy or not self.can_leave or (self.can_sicken and rng.random() < 0.5):
            unit.is_healthy = not unit.is_healthy
            self._show_health(unit)
        else:
            self.unplug(unit)

    def other_numbers(self, unit):
        return [number for number in range(self.first_number, self.first_number + 4) if number != unit.number]

    def move(self, unit, number):
        """Replugs it at a spare number, or at another unit's, which gets its number in turn."""
        others = [other for other in self.units if other.number == number]
        moving = [each for each in (unit, *others) if each.is_present]
        for each in moving:
            self.unplug(each)
        for other in others:
            other.number = unit.number
        unit.number = number
        for each in moving:
            self.plug(each)


class _Gpus(Family):
    """Those that take `sharing.timeSlicing` and `exclude`."""

    plain_resource = ""

    def resource(self, setting):
        return self.plain_resource + ".shared" * (setting.is_renamed and setting.width > 1)

    def renamed(self, setting):
        return replace(setting, is_renamed=True, width=2, style=self.knobs.get("style", [""])[-1])

    def options(self, setting):
        sliced = {"renameByDefault": setting.is_renamed, "resources": [{"name": self.plain_resource}]}
        sliced["resources"][0]["replicas"] = setting.width
        return ({"sharing": {"timeSlicing": sliced}} if setting.width > 1 else {}) | (
            {"exclude": [self.names[-1]]} if setting.leaves_one_out else {}
        )

    def _dri_nodes(self, unit):
        return [f"/dev/dri/card{unit.number}", f"/dev/dri/renderD{128 + unit.number}"]


class Sticks(Family):
    """USB serial sticks, selected in four ways. Beside them is a node that comes and goes, as a modem's does."""

    use = "host"
    names = "A50285BI", "B71936CK", "C82047DL"
    knobs: ClassVar = {"width": [1, 2], "is_renamed": [False, True], "style": ["usb", "tty", "by-id", "optional"]}
    can_renumber = is_in_first_release = shares_what_is_held = True
    _OPTIONAL = "/dev/cdc-wdm0"

    def resource(self, setting):
        return f"{'b' if setting.is_renamed else 'a'}.soak.test/stick"

    def options(self, setting):
        group = {
            "usb": {"each": True, "usb": [{"vendor": "0403", "node": "tty", "mountPath": "/dev/stick"}]},
            "tty": {"paths": ["/dev/ttyUSB*"]},
            "by-id": {"paths": ["/dev/serial/by-id/*"]},
            "optional": {"paths": ["/dev/ttyUSB*", {"path": self._OPTIONAL, "optional": True, "limit": 3}]},
        }[setting.style]
        domain, name = self.resource(setting).split("/")
        return {"domain": domain, "devices": [{"name": name, "groups": [group | {"count": setting.width}]}]}

    def change_one(self, rng):
        if rng.random() < 0.7:
            super().change_one(rng)
        elif self.machine.path(self._OPTIONAL).exists():
            self.machine.remove_node(self._OPTIONAL)
        else:
            self.machine.touch(self._OPTIONAL)

    def _add(self, unit):
        self.machine.plug(f"1-{unit.index + 1}", "0403:6001", unit.name, [("tty", tty := f"ttyUSB{unit.number}")])
        self.machine.link(f"/dev/serial/by-id/usb-FTDI_{unit.name}", f"../../{tty}")
        return [f"/dev/{tty}"]

    def _remove(self, unit):
        self.machine.path(f"/dev/serial/by-id/usb-FTDI_{unit.name}").unlink()
        self.machine.unplug(f"1-{unit.index + 1}")


class Nvidia(_Gpus):
    use, plain_resource = "nvidia", "nvidia.com/gpu"
    names = tuple(map(standin.gpu_uuid, range(3)))
    knobs: ClassVar = {
        "width": [1, 2, 3],
        "is_renamed": [False, True],
        "leaves_one_out": [False, True],
        "style": ["envvar", "volume-mounts", "cdi-cri"],
    }
    can_sicken = is_in_first_release = is_granted_by_name = True
    can_leave = False

    def __init__(self, machine):
        """It must be the first on the machine."""
        self.nvml = standin.Machine(machine.root, standin.build(machine.root))
        super().__init__(machine)
        devices = [{"name": name, "containerEdits": {"env": [f"GPU_{name[-1]}={name}"]}} for name in self.names]
        spec = {"cdiVersion": "0.5.0", "kind": self.plain_resource, "devices": devices}
        self.cdi_spec = machine.write("/etc/cdi/nvidia.json", json.dumps(spec))

    def options(self, setting):
        own = {"flags": {"plugin": {"deviceListStrategy": setting.style}}, "health": {"probeInterval": 2}}
        return {"version": "v1"} | own | super().options(setting)

    def _add(self, unit):
        self.machine.touch(node := f"/dev/nvidia{unit.number}")
        self.nvml.add_gpu(recovery_action=0)
        return [node]

    def _show_health(self, unit):
        self.nvml.set(unit.index, recovery_action=int(not unit.is_healthy))
        self.nvml.xid(unit.index, _PROBES_AT_ONCE)


class Amd(_Gpus):
    use, plain_resource = "amd", "amd.com/gpu"
    names = "0000:03:00.0", "0000:04:00.0", "0000:05:00.0"
    knobs: ClassVar = {"width": [1, 2], "is_renamed": [False, True], "leaves_one_out": [False, True]}
    can_renumber = True

    def __init__(self, machine):
        self._host, self._cards = AmdMachine(machine, links=False), {}
        super().__init__(machine)

    def _add(self, unit):
        self._host._minors = iter([unit.number])
        self._cards[unit] = self._host.add(RADEON, unit.name)
        return self._dri_nodes(unit)

    def _remove(self, unit):
        self._host.remove(self._cards.pop(unit))


class Intel(_Gpus):
    use, plain_resource = "intel", "gpu.intel.com/i915"
    names = "0000:13:00.0", "0000:14:00.0", "0000:15:00.0"
    knobs: ClassVar = {**Amd.knobs, "style": ["sharedDevNum", "timeSlicing"]}
    first_number = 4
    can_renumber = shares_what_is_held = True

    def resource(self, setting):
        return super().resource(self._sliced(setting))

    def options(self, setting):
        own = {"sharedDevNum": setting.width} if setting.style == "sharedDevNum" else {}
        return own | {"claimSharing": "replicas"} | super().options(self._sliced(setting))

    def _sliced(self, setting):
        return setting if setting.style == "timeSlicing" else replace(setting, width=1)

    def _add(self, unit):
        add_gpu(self.machine, unit.name, unit.number)
        return self._dri_nodes(unit)

    def _remove(self, unit):
        self.machine.unplug(unit.name)


class VirtualFunctions(Family):
    """They come and go by being bound to vfio-pci."""

    use = "sriov"
    names = "0000:41:10.0", "0000:41:10.1", "0000:41:10.2"
    knobs: ClassVar = {"is_renamed": [False, True], "leaves_one_out": [False, True]}
    is_granted_by_name = True

    def __init__(self, machine):
        machine.add_uplink()
        machine.add_nic("41", "pf0", len(self.names), None)
        super().__init__(machine)

    def resource(self, setting):
        return "intel.com/dpdk" if setting.is_renamed else "intel.com/vf"

    def options(self, setting):
        selectors = {"drivers": ["vfio-pci"], "pciAddresses": [unit.name for unit in self.selected(setting)]}
        return {"resourceList": [{"resourceName": self.resource(setting).partition("/")[2], "selectors": selectors}]}

    def _add(self, unit):
        self.machine.bind(unit.name, "vfio-pci")
        return [f"/dev/vfio/{unit.number}"]

    def _remove(self, unit):
        self.machine.path(f"/dev/vfio/{unit.number}").unlink()
        self.machine.bind(unit.name, None)


class Cards(Family):
    """Those of `driver.py`, whose hooks can be made to fail."""

    use = f"{Path(__file__).with_name('driver.py')}:Soak"
    names = "card0", "card1", "card2", "card3"
    knobs: ClassVar = {"is_renamed": [False, True]}
    can_sicken = is_in_first_release = True

    def __init__(self, machine):
        self.directory = machine.path("/dev/soak")
        super().__init__(machine)

    def resource(self, setting):
        return "soak.test/board" if setting.is_renamed else "soak.test/card"

    def options(self, setting):
        return {"resource": self.resource(setting)}

    def prompt_discovery(self):
        (self.directory / "prompt").write_text("")

    def _add(self, unit):
        self.machine.touch(node := f"/dev/soak/{unit.name}")
        return [node]

    def _remove(self, unit):
        (self.directory / unit.name).unlink()

    def _show_health(self, unit):
        path = self.directory / f"sick-{unit.name}"
        path.unlink() if unit.is_healthy else path.touch()


FAMILIES = Nvidia, Sticks, Amd, Intel, VirtualFunctions, Cards


class Config:
    """The config file, and each setting that a process may still be serving."""

    def __init__(self, path, families, api, own_options):
        """`own_options` are for the soak's driver."""
        self.path, self.edit = path, 0
        self._own_options = own_options
        self.first = {family: family.first_setting(api) for family in families}
        self.settings, self._possible = {}, {family: [] for family in families}
        self.change(self.first)

    def change(self, settings):
        self.settings |= settings
        self.edit += 1
        for family, setting in settings.items():
            self._possible[family].append(setting)
        self.write(self.path, self.settings)

    def write(self, path, families):
        entries = []
        for family in families:
            options = family.options(setting := self.settings[family])
            if isinstance(family, Cards):
                options |= self._own_options | {"edit": self.edit}
            entries.append({"use": family.use, "api": setting.api, "options": options})
        (new := path.with_suffix(".new")).write_text(json.dumps({"drivers": entries}))
        new.replace(path)

    def offered_as(self, family):
        return self.settings[family].api, family.resource(self.settings[family])

    def widths(self, family):
        """Those under which a pod that starts now may have got its grant."""
        return {setting.width for setting in self._possible[family]}

    def styles(self, family):
        return {setting.style for setting in self._possible[family]}

    def forget_earlier(self):
        self._possible = {family: [setting] for family, setting in self.settings.items()}
