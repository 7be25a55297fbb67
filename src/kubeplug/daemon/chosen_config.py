"""Follows the label by which our Node chooses among named configs, and remembers the choice for the next start."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import aclosing, suppress
from glob import escape
from pathlib import Path

from kubeplug.cluster.api import NODES, ApiError, Cluster, Expired, Object
from kubeplug.cluster.http import connect
from kubeplug.config.named import EMPTY, EMPTY_CONFIG, NamedConfigs
from kubeplug.config.settings import Flags
from kubeplug.daemon.followed_file import FollowedFile
from kubeplug.daemon.systemd import ServiceManager
from kubeplug.errors import KubeplugError, describe
from kubeplug.model.dra_names import dns_label
from kubeplug.model.names import QUALIFIED_NAME
from kubeplug.plugin import counters
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.containment import keep_trying
from kubeplug.system.files import make_directories
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.stored import Stored, read_stored, store
from kubeplug.system.tasks import background
from kubeplug.system.watch import on_change

log = logging.getLogger(__name__)

FORMAT = 1

_TIMEOUT_WITH_A_LAST_CHOICE = 2.0
_TIMEOUT = 10.0
_SHORTEST_WATCH = 1.0


class _Stored(Stored):
    name: str = ""


class ChosenConfig:
    """Reads like a `FollowedFile`, from whichever file is chosen now."""

    def __init__(
        self, configs: NamedConfigs, node: str, kubeconfig: Path | None, paths: KubeletPaths, profile: str | None
    ) -> None:
        self.owner = profile or str(configs.directory.absolute())
        """What tells it from other kubeplugs of the node."""
        self._configs, self._node, self._kubeconfig = configs, node, kubeconfig
        self._plugin_directory = paths.plugin_directory
        self._store = paths.own_directory / "choice" / f"{dns_label(self.owner)}.json"
        self._value: str | None = None
        """The label's. It is empty for no label, and None until the API server has told."""
        self._name = ""
        self._file: FollowedFile | None = None

    def applied_to(self, flags: Flags) -> Flags:
        return self._configs.applied_to(flags, self._name)

    async def choose_first(self) -> None:
        """If the label cannot be read or is wrong, takes the last choice, or waits: a default may expose more."""
        self._configs.names()
        last, backoff, logged = self._last_choice(), Backoff(0.2, 5.0), ""
        manager = ServiceManager.take_from(dict(os.environ))
        async with connect(self._kubeconfig, counters.API_REQUESTS) as cluster:
            while not self._name:
                try:
                    async with asyncio.timeout(_TIMEOUT_WITH_A_LAST_CHOICE if last else _TIMEOUT):
                        await self._list(cluster)
                    self._choose()
                except (KubeplugError, TimeoutError) as error:
                    problem = str(error) or "the API server does not answer"
                    if last:
                        log.warning("the last choice of config, %s, is served for now: %s", last, problem)
                        self._name = last
                        return
                    if logged != (logged := problem):
                        log.error("nothing is served until a config is chosen: %s", problem)
                    if manager:  # The kubelet starts after us. It makes the Node, and may run the API server.
                        await manager.notify(READY=1, WATCHDOG=1, STATUS=problem)
                    await asyncio.sleep(backoff.next())

    def _choose(self) -> None:
        if self._value is not None and (name := self._configs.choose(self._value)) != self._name:
            reason = f"the label {self._configs.label}" if self._value else f"no label {self._configs.label}"
            log.info("the config %s is chosen, since the Node has %s", name, reason)
            self.close()
            self._name = name

    def read(self) -> bytes | None:
        self._choose()
        if self._name == EMPTY:
            return EMPTY_CONFIG
        self._file = self._file or FollowedFile(self._configs.directory / self._name)
        return self._file.read()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    async def follow(self, changed: Callable[[], None]) -> None:
        """Calls `changed` when the label or a config may have changed, until it is cancelled."""
        async with background(keep_trying("following the Node's config label", self._follow_label, changed)):
            await on_change(os.path.join(escape(os.fspath(self._configs.directory)), "*"), changed)

    async def _follow_label(self, changed: Callable[[], None]) -> None:
        async with connect(self._kubeconfig, counters.API_REQUESTS) as cluster:
            while True:
                version = await self._list(cluster)
                changed()
                with suppress(Expired):
                    async with aclosing(cluster.watch(NODES, version, fields=self._fields)) as changes:
                        async for change in changes:
                            # A deleted Node has not asked for the default. It comes back, or we end with it.
                            if change.type in ("ADDED", "MODIFIED") and self._value != self._label_of(change.object):
                                self._value = self._label_of(change.object)
                                changed()
                await asyncio.sleep(_SHORTEST_WATCH)

    @property
    def _fields(self) -> dict[str, str]:
        return {"metadata.name": self._node}

    def _label_of(self, node: Object) -> str:
        return str((node["metadata"].get("labels") or {}).get(self._configs.label, ""))

    async def _list(self, cluster: Cluster) -> str:
        listing = await cluster.list(NODES, fields=self._fields)
        if not listing.items:
            raise ApiError(f"there is no Node {self._node!r}; if the kubelet has joined the cluster, set --node-name")
        self._value = self._label_of(listing.items[0])
        return listing.version

    def remember(self, served: Path | None) -> None:
        """Takes the file of a config that is being served."""
        if not served:
            return
        try:
            make_directories(self._plugin_directory)
            store(self._store, _Stored(FORMAT, served.name))
        except OSError as error:
            log.warning("cannot keep the choice of config in %s: %s", self._store, error.strerror)

    def _last_choice(self) -> str | None:
        if not os.path.exists(self._store):
            return None
        try:
            stored = read_stored(self._store, _Stored, FORMAT)
            if not (stored.name == EMPTY or QUALIFIED_NAME.fullmatch(stored.name)):
                raise KubeplugError("it is damaged")
        except (OSError, KubeplugError) as error:
            log.error("the last choice of config, %s, cannot be used: %s", self._store, describe(error))
            return None
        return stored.name
