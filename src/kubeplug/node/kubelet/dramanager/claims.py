"""Prepares and unprepares claims, and remembers them in the checkpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from msgspec import UNSET

from kubeplug.cluster.api import RESOURCE_CLAIMS, Object
from kubeplug.errors import KubeplugError, describe
from kubeplug.model.grant import Claim
from kubeplug.node.context import Context
from kubeplug.node.kubelet.dramanager.checkpoint import ClaimState, DeviceRecord, DriverRecord, decode, encode
from kubeplug.node.kubelet.dramanager.drivers import DraPluginManager
from kubeplug.node.pods import ClaimedDevice, ClaimUse, ContainerSpec, PodSpec, Rejection
from kubeplug.scheduling.claims import is_reserved_for, results_of
from kubeplug.system.files import read_regular_file, write_atomically
from kubeplug.wire.proto import dra_pb2 as pb

Answer = TypeVar("Answer", pb.Prepared, pb.Unprepared)


class ClaimManager:
    def __init__(self, context: Context, drivers: DraPluginManager) -> None:
        self._context, self._drivers = context, drivers
        self.cache = {(claim.Namespace, claim.ClaimName): claim for claim in self._load()}
        self._prepared: set[str] = set()
        """UIDs. They are not stored, so the next sandbox after a restart prepares its claims again."""
        self._ending: set[str] = set()
        self._save()

    async def prepare(self, pod: PodSpec) -> None:
        """Has the drivers prepare the pod's claims. Raises `Rejection`, and as in the kubelet rolls nothing back."""
        with _rejecting("FailedPrepareDynamicResources"):
            names = dict.fromkeys(claim.claim_name for claim in pod.claims)
            found = [await self._context.cluster.get(RESOURCE_CLAIMS, name, namespace=pod.namespace) for name in names]
            claims = [self._validated(claim, pod) for claim in found]
            for claim in claims:
                claim.PodUIDs[pod.uid] = {}
                self.cache[claim.Namespace, claim.ClaimName] = claim
            self._save()
            for driver, batch in _by_driver([each for each in claims if each.ClaimUID not in self._prepared]).items():
                reply = await self._drivers.endpoint(driver).prepare(map(_reference, batch))
                for claim, result in _checked(driver, "prepare", batch, reply.claims):
                    self._keep(claim.DriverState[driver], result.devices)
            self._prepared.update(claim.ClaimUID for claim in claims)
            self._save()

    async def unprepare(self, pod_uid: str) -> None:
        """Unprepares the claims whose last pod this is, even if their prepare failed. Raises `Rejection`."""
        held = [claim for claim in self.cache.values() if pod_uid in claim.PodUIDs]
        last = [claim for claim in held if len(claim.PodUIDs) == 1]
        for claim in held:
            if len(claim.PodUIDs) > 1:
                del claim.PodUIDs[pod_uid]
        uids = {claim.ClaimUID for claim in last}
        self._ending |= uids
        self._prepared -= uids
        try:
            with _rejecting("FailedUnprepareDynamicResources"):
                for driver, batch in _by_driver(last).items():
                    reply = await self._drivers.endpoint(driver).unprepare(map(_reference, batch))
                    list(_checked(driver, "unprepare", batch, reply.claims))
                self.cache = {key: claim for key, claim in self.cache.items() if claim.ClaimUID not in uids}
                if held:
                    self._save()
        finally:
            self._ending -= uids

    def pods_other_than(self, uids: Collection[str]) -> set[str]:
        return {uid for claim in self.cache.values() for uid in claim.PodUIDs if uid not in uids}

    def used_by(self, pod: PodSpec, container: ContainerSpec) -> list[ClaimState] | None:
        """The container's claims, or None if any of them is unknown."""
        names = {claim.name: claim.claim_name for claim in pod.claims}
        keys = [(pod.namespace, names[use.name]) for use in container.claims]
        return [self.cache[key] for key in keys] if all(key in self.cache for key in keys) else None

    def devices(self, pod: PodSpec, container: ContainerSpec) -> list[ClaimedDevice]:
        if (claims := self.used_by(pod, container)) is None:
            raise Rejection(f"{container.name}: the kubelet has lost its claims", "CreateContainerConfigError")
        release = self._context.release
        return [
            ClaimedDevice(
                use=use,
                granted=_is_granted(device, use),
                driver=driver,
                pool=device.PoolName,
                name=device.DeviceName,
                cdi_ids=tuple(device.CDIDeviceIDs or ()),
                in_status=bool(release.health_services)
                and (release.shows_health_of_renamed_claims or use.name == claim.ClaimName),
            )
            for use, claim in zip(container.claims, claims, strict=True)
            for driver, state in claim.DriverState.items()
            for device in state.Devices or ()
            if _is_granted(device, use) or not release.filters_status_by_request
        ]

    def _validated(self, found: Object, pod: PodSpec) -> ClaimState:
        name, uid = found["metadata"]["name"], found["metadata"]["uid"]
        if not is_reserved_for(found, pod.uid):
            raise KubeplugError(f"the claim {name} is not reserved for this pod")
        if not (drivers := dict.fromkeys(result["driver"] for result in results_of(found))):
            raise KubeplugError(f"the claim {name} is not allocated")
        for driver in drivers:
            self._drivers.endpoint(driver)
        if (cached := self.cache.get((pod.namespace, name))) is None:
            return ClaimState(uid, name, pod.namespace, {}, {driver: DriverRecord() for driver in drivers})
        if cached.ClaimUID != uid:
            raise KubeplugError(f"an earlier claim named {name} has not been unprepared yet")
        if uid in self._ending:
            raise KubeplugError(f"the claim {name} is being unprepared")
        return cached

    def _keep(self, state: DriverRecord, devices: Sequence[pb.Device]) -> None:
        release = self._context.release
        earlier = state.Devices if release.appends_repeated_prepares else None
        state.Devices = (earlier or []) + [
            DeviceRecord(
                PoolName=device.pool_name,
                DeviceName=device.device_name,
                RequestNames=list(device.request_names) or None,
                CDIDeviceIDs=list(device.cdi_device_ids) or None,
                ShareID=(device.share_id or None) if release.knows_share_ids else UNSET,
            )
            for device in devices
        ]

    def _load(self) -> list[ClaimState]:
        path = self._context.layout.dra_checkpoint
        try:
            return decode(read_regular_file(path))
        except FileNotFoundError:
            return []
        except KubeplugError as error:
            raise KubeplugError(
                f"{path} is corrupt ({error}), which stops a real kubelet too; move it away to start with no claims"
            ) from error

    def _save(self) -> None:
        write_atomically(self._context.layout.dra_checkpoint, encode(self.cache.values()), durable=False)


@contextmanager
def _rejecting(reason: str) -> Iterator[None]:
    try:
        yield
    except (KubeplugError, OSError) as error:
        raise Rejection(describe(error), reason) from error


def _is_granted(device: DeviceRecord, use: ClaimUse) -> bool:
    return not use.request or not device.RequestNames or use.request in device.RequestNames


def _reference(claim: ClaimState) -> Claim:
    return Claim(namespace=claim.Namespace, name=claim.ClaimName, uid=claim.ClaimUID)


def _by_driver(claims: Sequence[ClaimState]) -> dict[str, list[ClaimState]]:
    drivers = sorted({driver for claim in claims for driver in claim.DriverState})
    return {driver: [claim for claim in claims if driver in claim.DriverState] for driver in drivers}


def _checked(
    driver: str, verb: str, asked: Sequence[ClaimState], results: Mapping[str, Answer]
) -> Iterator[tuple[ClaimState, Answer]]:
    """Pairs each claim with its result, and raises at the first that is missing or has an error."""
    if unknown := results.keys() - {claim.ClaimUID for claim in asked}:
        raise KubeplugError(f"{driver} answered for the UID {min(unknown)!r}, which it was not asked to {verb}")
    for claim in asked:
        if claim.ClaimUID not in results:
            raise KubeplugError(f"{driver} left the claim {claim.ClaimName} out of its answer to {verb}")
        if error := results[claim.ClaimUID].error:
            raise KubeplugError(f"{driver} cannot {verb} the claim {claim.ClaimName}: {error}")
        yield claim, results[claim.ClaimUID]
