"""Catches the one loss that shows on none of our sockets.

Up to 1.36, when another program registers our resource after us and then ends, the kubelet marks every
device unhealthy and leaves our stream open. Only its PodResources API tells.
"""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kubeplug.plugin.deviceplugin.registration import Registration, is_foreign_socket
from kubeplug.plugin.holdings.podresources import read_allocatable_resources
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.state import Phase
from kubeplug.system.latest import Latest
from kubeplug.wire.rpc import RpcError

AUDIT_INTERVAL = 60.0
_SETTLING_TIME = 0.2


async def audit(
    registrations: Collection[Registration], paths: KubeletPaths, directory_changes: Latest[object]
) -> NoReturn:
    while True:
        with suppress(TimeoutError):  # A program that is killed leaves its socket.
            async with asyncio.timeout(AUDIT_INTERVAL):
                await _foreign_socket_removed(paths.plugin_directory, directory_changes)
                await asyncio.sleep(_SETTLING_TIME)
        if suspects := await _written_off(registrations, paths):
            await asyncio.sleep(_SETTLING_TIME)  # Our last list may still have been on its way.
            for registration, _ in suspects & await _written_off(registrations, paths):
                registration.renew("the kubelet counts none of our healthy devices")


async def _foreign_socket_removed(directory: Path, changes: Latest[object]) -> None:
    before: set[str] = set()
    async for _ in changes.follow():
        try:
            now = set(filter(is_foreign_socket, os.listdir(directory)))
        except OSError:
            now = set()
        if before - now:
            return
        before = now


async def _written_off(registrations: Collection[Registration], paths: KubeletPaths) -> set[tuple[Registration, int]]:
    expected = [
        (registration, registration.registrations)
        for registration in registrations
        if registration.state.value.phase is Phase.REGISTERED and registration.resource.listing.value.healthy_count
    ]
    try:
        allocatable = await read_allocatable_resources(paths.pod_resources_socket) if expected else set()
    except RpcError:
        return set()
    return {(registration, count) for registration, count in expected if registration.resource.name not in allocatable}
