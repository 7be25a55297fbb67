"""How each device stands, as metrics, Events and `kubeplug status` all tell it. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kubeplug.driver import Api
from kubeplug.model.device import Device, Health
from kubeplug.plugin.holdings.account import Account
from kubeplug.plugin.holdings.availability import Holding
from kubeplug.plugin.holdings.cordons import Cordon
from kubeplug.plugin.inventory.snapshot import DeviceKey


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceCondition:
    api: Api
    plugin: str
    driver: str
    resource: str
    id: str
    ids: Collection[str]
    """Those that its API knows it by."""
    device: Device | None = None
    """None for one that is gone, while a pod holds it."""
    health: Health = Health.UNHEALTHY
    message: str = "it is no longer offered"
    waits_for: Sequence[Holding] = ()
    withheld_count: int = 0
    cordon: Cordon | None = None


def device_conditions(account: Account, only: Collection[DeviceKey] | None = None) -> Iterator[DeviceCondition]:
    """Yields the devices that the kubelet is told of. Of those on offer, it may yield `only` some."""
    for plugin, table in account.tables.items():
        withheld, cordons = account.withheld.get(plugin, {}), account.cordons_of(table)
        for key in table.devices if only is None else filter(table.devices.__contains__, only):
            offer, ids = table.devices[key]
            device, waiting = offer.device, [withheld[id] for id in ids if id in withheld] if withheld else []
            taints = [taint.key for taint in device.taints if taint.effect != "None" and table.api is Api.DEVICE_PLUGIN]
            is_tainted = taints and device.health is Health.HEALTHY  # That API knows only health.
            yield DeviceCondition(
                api=table.api,
                plugin=table.plugin,
                driver=offer.inventory.driver.name,
                resource=device.resource,
                id=device.id,
                ids=ids,
                device=device,
                health=Health.UNHEALTHY if is_tainted else device.health,
                message=f"tainted {taints[0]}" if is_tainted else device.message,
                waits_for=waiting[0] if waiting else (),
                withheld_count=len(waiting),
                cordon=cordons.get(key),
            )
        yield from (each for each in gone_devices(account, plugin) if (each.resource, each.id) not in table.devices)


def gone_devices(account: Account, plugin: tuple[Api, str]) -> Iterator[DeviceCondition]:
    """Yields the devices of a plugin that pods hold under IDs which are not offered."""
    by_device: dict[tuple[str, str], list[Holding]] = {}
    for holding in account.gone.get(plugin, {}).values():
        by_device.setdefault((holding.resource, holding.device or holding.id), []).append(holding)
    for (resource, id), holdings in sorted(by_device.items()):
        ids = [holding.id for holding in holdings]
        yield DeviceCondition(
            api=plugin[0], plugin=plugin[1], driver=holdings[0].driver, resource=resource, id=id, ids=ids
        )
