"""Each fault is a block: entering injects it, and leaving takes its cause away. None waits for recovery."""

import shutil
import signal
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from itertools import count

from kubeplug.plugin.paths import OWN_DIRECTORY
from tests.soak.ledger import Cordon
from tests.soak.schedule import Kind, one_or_all
from tests.support.churn import churning, make_links

KINDS = {}
DISK_KINDS = "full-disk", "read-only-disk"
NEWER_KINDS = "cordon", "upgrade"
"""Those that the first release cannot be put through."""
_YEAR = 365 * 86400
_OTHER_API = {"device-plugin": "dra", "dra": "device-plugin"}
_churns = count()


def fault(**traits):
    def register(function):
        name = function.__name__.replace("_", "-")
        KINDS[name] = Kind(name, asynccontextmanager(function), **traits)

    return register


@fault(depth=0, weight=4)
async def kubelet_restart(rig, rng):
    await rig.target.side.stop_kubelet()
    if rng.random() < 0.6:
        await rig.target.side.start_kubelet()
    yield
    await rig.target.side.start_kubelet()


@fault(depth=0, weight=2)
async def deleted_directory(rig, rng):
    """No kubelet survives this. What the kubelet and kubeplug have recorded there is put back, as from a backup."""
    await rig.target.side.stop_kubelet()
    directory = rig.target.socket_directory
    old = directory.rename(directory.with_name("old"))
    (new := directory.with_name("new")).mkdir()
    for name in "kubelet_internal_checkpoint", OWN_DIRECTORY:
        with suppress(FileNotFoundError):
            (old / name).rename(new / name)
    shutil.rmtree(old)
    await rig.pause(rng)
    for kept in new.iterdir() if directory.exists() else ():  # A DRA driver makes its directory by itself.
        kept.rename(directory / kept.name)
    new.rmdir() if directory.exists() else new.rename(directory)
    yield
    await rig.target.side.start_kubelet()


@fault(weight=6)
async def dropped_stream(rig, rng):
    rig.target.drop_streams(rig.plugin, rng)
    yield


@fault(weight=6)
async def deleted_socket(rig, rng):
    patterns = ["kp-*.sock", "*-reg.sock", *([".kubeplug/*.lock"] if rng.random() < 0.3 else [])]
    with suppress(FileNotFoundError):
        paths = sorted(path for pattern in patterns for path in rig.target.socket_directory.glob(pattern))
        for path in one_or_all(paths, rng):
            path.unlink(missing_ok=True)
    yield


@fault(dra_only=True, weight=1)
async def deleted_cdi_specs(rig, rng):
    shutil.rmtree(rig.target.cdi_directory, ignore_errors=True)
    rig.target.restore_toolkit_spec()
    yield


@fault(ends_process=True, weight=3)
async def kill_9(rig, rng):
    rig.plugin.kill()
    if rng.random() < 0.5:
        rig.plugin.start_if_none()
    yield
    rig.plugin.start_if_none()


@fault()
async def sigstop(rig, rng):
    instance = rig.plugin.current
    instance.send(signal.SIGSTOP)
    try:
        yield
    finally:
        instance.send(signal.SIGCONT)


@fault(ends_process=True, weight=2, depth=0)
async def overlapping_instances(rig, rng):
    old, new = rig.plugin.current, rig.plugin.start()
    await new.wait_until_up()
    await rig.pause(rng)
    if rng.random() < 0.3:  # The update is rolled back.
        old, rig.plugin.current = new, old
    yield
    old.end(rng.choice([signal.SIGTERM, signal.SIGKILL]))


@fault(weight=15)
async def hot_plug(rig, rng):
    for _ in range(rng.choice((1, 1, 3))):
        rng.choice(rig.families).change_one(rng)
    yield


@fault(weight=8, renumbers=True)
async def replug(rig, rng):
    _renumber(rig, rng)
    yield


def _renumber(rig, rng):
    family, which = rig.renumbered, rng.random()
    units = [unit for unit in family.units if any(unit in holder.shares for holder in rig.holders)] or family.units
    unit = units[int(which * len(units))]
    family.move(unit, rng.choice(family.other_numbers(unit)))
    rig.is_behind = True


@fault(weight=8)
async def container_restart(rig, rng):
    """As a liveness probe would, it picks a container with a dead node first."""
    holders = [holder for holder in rig.holders if rig.renumbered not in holder.widths]
    holders = [holder for holder in holders if not rig.ledger.paths_may_meet(holder)]
    if holders := [holder for holder in holders if holder.has_dead_node] or holders:
        await rig.restart_container(rng.choice(holders))
    yield


@fault(weight=10, edits_config=True)
async def config_edit(rig, rng):
    _edit(rig, rng, rig.families)
    yield


def _edit(rig, rng, families):
    family = rig.pick_held(families, rng)
    rig.configure({family: family.edited(rig.config.settings[family], rng)})


@fault(weight=4, edits_config=True)
async def api_switch(rig, rng):
    _switch(rig, rng, rig.families)
    yield


def _switch(rig, rng, families):
    """Moves one driver, or all, to the other API. The next switch moves them back."""
    settings = rig.config.settings
    moving = [family for family in families if settings[family].api != rig.options.api]
    moving = moving or (families if rng.random() < 0.15 else [rig.pick_held(families, rng)])
    rig.configure({family: replace(settings[family], api=_OTHER_API[settings[family].api]) for family in moving})


@fault(weight=5, depth=-1)
async def cordon(rig, rng):
    """Cordons a unit by its node, or lifts its family's cordon. That outlasts the step."""
    await rig.catch_up()
    cordons = rig.ledger.cordons
    family = rng.choice(list(cordons) if cordons and rng.random() < 0.4 else rig.families)
    if lifted := cordons.pop(family, None):
        await rig.command(command="uncordon", id=lifted.id, resource=lifted.resource)
    else:
        unit = rng.choice(rig.ledger.usable(family))
        reply = await rig.command(command="cordon", id=rig.ids[unit], resource=rig.config.offered_as(family)[1])
        cordons[family] = Cordon(unit, reply["resource"], reply["id"], set(unit.plug.paths), {unit})
    yield


@fault(ends_process=True, weight=3, depth=0, edits_config=True, renumbers=True)
async def changed_while_down(rig, rng):
    await rig.plugin.end_all(rng.choice([signal.SIGTERM, signal.SIGKILL]))
    for change in rng.sample(["replug", "edit", "switch", "hot-plug"], rng.choice((1, 2, 3))):
        if change == "replug":
            _renumber(rig, rng)
        elif change == "hot-plug":
            rig.pick_held(rig.families, rng).change_one(rng)
        else:
            (_edit if change == "edit" else _switch)(rig, rng, rig.families)
    yield
    rig.plugin.start_if_none()


@fault(ends_process=True, weight=1, depth=-2, edits_config=True)
async def upgrade(rig, rng):
    """The first release serves an empty node and admits pods. Today's takes over, often with another config."""
    families = [family for family in rig.families if family.is_in_first_release]
    await rig.drain()
    await rig.plugin.end_all(signal.SIGTERM)
    shutil.rmtree(rig.target.root / "device-plugins" / OWN_DIRECTORY, ignore_errors=True)
    rig.ledger.cordons.clear()
    rig.config.forget_earlier()
    rig.config.write(config := rig.directory / "first-release.json", families)
    old = rig.plugin.start(rig.first_release, config)
    await old.wait_until_up()
    await rig.admit_one_of_each(families)
    rng.choice([_edit, _edit, _switch, lambda *_: None])(rig, rng, families)
    if rng.random() < 0.5:  # A surge.
        await rig.plugin.start().wait_until_up()
    old.end(signal.SIGTERM)
    await rig.plugin.wait_for_ends()
    rig.plugin.start_if_none()
    await rig.catch_up()  # That release recorded only paths, so today's must see them before any replug.
    yield


@fault(weight=4)
async def link_churn(rig, rng):
    """Links that a driver's watch must follow, and that are no devices."""
    directory, prefix = rig.cards.directory, f"link{next(_churns)}-"
    make_links(directory, [rng.choice(rig.cards.names) for _ in range(50)], prefix)
    try:
        with churning(directory, rng.choice((100, 5000)), prefix):
            yield
    finally:
        for link in directory.glob(f"{prefix}*"):
            link.unlink()


@fault(weight=4)
async def blocked_log(rig, rng):
    """It outlasts its step, so that the invariants must hold while it does. The next one ends it."""
    if (instance := rig.plugin.current).up:
        instance.send(signal.SIGRTMIN)
    yield


@fault(weight=6)
async def exhausted_descriptors(rig, rng):
    instance, spare = rig.plugin.current, rng.choice((0, 0, 1, 3))
    with instance.short_of_descriptors(spare):
        rig.cards.prompt_discovery()
        yield


@fault()
async def hanging_hook(rig, rng):
    with _misbehaving(rig, rng, "hang"):
        yield


@fault()
async def raising_hook(rig, rng):
    with _misbehaving(rig, rng, "raise"):
        yield


@contextmanager
def _misbehaving(rig, rng, how):
    is_dra = rig.config.settings[rig.cards].api == "dra"
    hooks = ["discover", "prepare", *(["release"] if is_dra else ["prefer", "before_start"])]
    order = rig.directory / f"{rng.choice(hooks)}.{how}"
    order.touch()
    rig.cards.prompt_discovery()
    try:
        yield
    finally:
        order.unlink(missing_ok=True)


@fault(dra_only=True, weight=6)
async def api_outage(rig, rng):
    with rig.target.proxy.outage(rng.choice(["reset", "503", "silence", "lost replies"])):
        yield


@fault(dra_only=True, weight=6)
async def api_410(rig, rng):
    """The slices go while the watch is blind, so only a new list can tell."""
    with rig.target.proxy.expiring_watches(refuse_next=rng.randrange(2)):
        drivers = sorted(await rig.target.side.drivers_with_slices()) or ["none.test"]
        await rig.target.side.delete_slices(rng.choice(drivers))
        yield


@fault(weight=5)
async def full_disk(rig, rng):
    with rig.plugin.unable_to_start(), rig.target.disk.full(rng):
        yield


@fault(weight=5)
async def read_only_disk(rig, rng):
    with rig.plugin.unable_to_start():
        async with rig.target.disk.read_only(rng):
            yield


@fault(weight=5)
async def stepped_clock(rig, rng):
    rig.plugin.set_clock(rng.choice([-1, 1]) * rng.choice([0, 2, 3600, _YEAR, 40 * _YEAR]))
    yield
