"""The `amd` driver."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from kubeplug import (
    Api,
    Choice,
    Device,
    DeviceClass,
    Driver,
    Edits,
    Grant,
    Health,
    KubeplugError,
    Label,
    Note,
    Update,
    Updater,
    linux,
)
from kubeplug.drivers.amd import devices, kfd, preference
from kubeplug.drivers.amd.cards import Card, CardFinder, gpu_functions
from kubeplug.drivers.amd.health import EXPORTER_SOCKET, ExporterSigns, KernelSigns
from kubeplug.drivers.amd.labels import labels
from kubeplug.drivers.amd.models import ProductNames
from kubeplug.drivers.amd.options import RESOURCE, AmdOptions, GpuConfig
from kubeplug.drivers.drm import CardWatch, cards_with_news
from kubeplug.drivers.polling import Poller

DEFAULT_PULSE = 10


class Amd(Driver[AmdOptions, GpuConfig]):
    name = "gpu.amd.com"
    keeps_resource_classes = True
    reboot_releases = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._pulse = DEFAULT_PULSE if self.options.pulse is None else self.options.pulse
        self._product_names = ProductNames(self.host_root)
        self._exporter = ExporterSigns(self.host_root)
        self._poller = Poller(self.host_root)
        self._updater = Updater()
        self._cards: dict[str, tuple[Card, str | None]] = {}
        """Each with what the kernel shows to be wrong with it, by address."""
        self._topology: kfd.Topology | None = None
        self._offered: list[Device] = []
        self._closeness: tuple[dict[str, str], preference.Costs] = {}, {}
        """Each GPU's card, and the cards' costs."""
        self._closeness_of: object = None

    @property
    def resources(self) -> list[str]:
        if self.options.resource_naming_strategy == "mixed":
            raise AttributeError("with resourceNamingStrategy mixed, only a node can tell its resources")
        return self.options.resources

    @cached_property
    def _watch(self) -> CardWatch:
        return CardWatch(self.host_root, self.state_directory)

    @cached_property
    def _kernel(self) -> KernelSigns:
        return KernelSigns(self._watch, self.options)

    def changes(self) -> AsyncIterator[Update | None]:
        events = self._watch.changes(subsystems=["pci", "kfd"], paths=["/dev/dri", kfd.CONTROL_NODE, EXPORTER_SOCKET])
        return self._updater.changes(self._rescan, events, self._poller.changes())

    def discover(self) -> Iterator[Device | Label | Note]:
        return self._updater.discover(self._scan())

    def _scan(self) -> Iterator[tuple[str, Iterable[Device | Label | Note]]]:
        findings = linux.scan(self.host_root, self._find)
        yield "cards", [found for found in findings if isinstance(found, Note)]
        self._cards = {found[0].address: found for found in findings if not isinstance(found, Note)}
        self.rescan_interval = self._pulse if self._cards and self._pulse else None
        yield "exporter", self._exporter.refresh() if self.rescan_interval else ()
        yield "offer", self._offer()

    def _rescan(self, changes: set[linux.Change]) -> dict[str, list[Device | Label | Note]] | None:
        """Judges only the cards that the kernel has spoken of."""

        def judge(sysfs: linux.Sysfs) -> Iterator[tuple[Card, str | None]]:
            for card, _ in (self._cards[address] for address in addresses or ()):
                if self._topology and (function := sysfs.pci_function(card.address)):
                    yield card, self._problem(function, card, self._topology)

        if (addresses := cards_with_news(changes, self._cards)) is None:
            return None
        judged = {each[0].address: each for each in linux.scan(self.host_root, judge) if not isinstance(each, Note)}
        self._cards |= judged
        return {"offer": list(self._offer())} if judged.keys() == addresses else None

    def _offer(self) -> Iterator[Device | Label | Note]:
        """Reads nothing."""
        options, for_claims = self.options, self.served_through is Api.DRA
        cards = [card for card, _ in self._cards.values()]
        problems = {gpu.id: problem for card, problem in self._cards.values() if problem for gpu in card.gpus}
        if self._pulse:
            problems = {id: text for card in cards for id, text in self._exporter.problems(card)} | problems
        kept = _not_excluded(cards, options)
        yield from labels(kept, options)
        if not for_claims and (conflict := devices.conflict(kept, options)):
            # A discovery that fails would leave them as they were.
            yield from (replace(device, health=Health.UNHEALTHY, message=conflict) for device in self._offered)
            raise KubeplugError(conflict)
        offer = list(devices.offer(cards, kept, problems, options, for_claims=for_claims))
        self._offered = [device for device in offer if isinstance(device, Device)]
        yield from offer

    def _problem(self, function: linux.PciFunction, card: Card, topology: kfd.Topology) -> str | None:
        return self._kernel.problem(function, card, topology) if self._pulse else None

    def _find(self, sysfs: linux.Sysfs) -> Iterator[tuple[Card, str | None] | Note]:
        functions = {function.address: function for function in gpu_functions(sysfs)}
        if not functions:
            self._poller.follow({})
            yield Note("this node has no AMD GPU")
            return
        topology, cards = kfd.Topology(sysfs), []
        finder = CardFinder(sysfs, topology, self._product_names, firmware=self.options.firmware)
        for card in finder.find(list(functions.values())):
            if isinstance(card, Note):
                yield card
            else:
                cards.append(card)
                yield card, self._problem(functions[card.address], card, topology)
        self._topology = topology
        # Only partitions come without a uevent, so a node with plain, finished cards need not wake to poll.
        plain = {card.address for card in cards if card.gpus[0].kfd and not card.mode}
        is_settled = False
        with linux.Unreadable():
            is_settled = all(address in plain or each.driver != "amdgpu" for address, each in functions.items())
        self._poller.follow({} if is_settled else {f"{kfd.TOPOLOGY}/{kfd.GENERATION}": topology.generation})
        if self.served_through is not Api.DRA and self._closeness_of != (topology.generation, cards):
            with linux.Unreadable():  # Links cost only the preference, and are tried again.
                card_of = {gpu.id: card.address for card in cards for gpu in card.gpus}
                self._closeness = card_of, preference.pair_costs(cards, topology)
                self._closeness_of = topology.generation, cards

    def classes(self) -> Iterator[DeviceClass]:
        """AMD's one class. What the config renames leaves it, but with `mixed` nothing else would be in it."""
        resource = RESOURCE if self.options.resource_naming_strategy == "single" else None
        yield DeviceClass(self.name, resource=resource, extended_resource=RESOURCE)

    async def prepare(self, grant: Grant[GpuConfig]) -> Edits:
        self.options.require_allowed(grant)
        return self.options.adapt(grant.edits)

    async def prefer(self, choice: Choice) -> list[str]:
        card_of, costs = self._closeness
        if not choice.available.keys() <= card_of.keys():  # They are replicas, which are spread by default.
            return []
        return preference.closest(choice, card_of, costs)


def _not_excluded(cards: Sequence[Card], options: AmdOptions) -> list[Card]:
    if not options.exclude:
        return list(cards)
    left = [[gpu for gpu in card.gpus if not options.excludes(devices.names(card, gpu))] for card in cards]
    return [replace(card, gpus=gpus) for card, gpus in zip(cards, left, strict=True) if gpus]
