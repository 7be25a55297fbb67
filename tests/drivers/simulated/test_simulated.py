import os

import pytest

from kubeplug import Device, Grant, Health, Note
from kubeplug.drivers.simulated import GpuConfig, Sharing, Simulated, SpacePartitioning, TimeSlicing
from kubeplug.plugin.dra.pool import build_catalog
from kubeplug.plugin.inventory.inventory import run_inventory
from kubeplug.plugin.inventory.snapshot import Snapshot, from_findings
from tests.support.waiting import eventually


def devices(driver):
    return {found.id: found for found in driver.discover() if isinstance(found, Device)}


@pytest.mark.parametrize("partitions", [0, 1, 3, 32])
@pytest.mark.parametrize("shareable", [False, True])
def test_every_shape_can_be_published(partitions, shareable):
    driver = Simulated(count=2, partitions=partitions, shareable=shareable)
    catalog = build_catalog(from_findings(driver.discover(), Snapshot()), driver.name)
    assert (len(catalog.entries), catalog.rejections) == (2 * (partitions + 1), [])


def test_uuids_are_stable_and_differ_between_gpus_and_nodes(monkeypatch):
    def uuids(node):
        monkeypatch.setenv("NODE_NAME", node)
        return [device.attributes["uuid"] for device in devices(Simulated(count=2)).values()]

    assert uuids("a") == uuids("a")
    assert len({*uuids("a"), *uuids("b")}) == 4


@pytest.mark.parametrize(
    ("parameters", "extra"),
    [
        (None, {}),
        (GpuConfig(), {"SHARING_STRATEGY": "TimeSlicing", "TIMESLICE_INTERVAL": "Default"}),
        (
            GpuConfig(sharing=Sharing("SpacePartitioning", space_partitioning_config=SpacePartitioning(3))),
            {"SHARING_STRATEGY": "SpacePartitioning", "PARTITION_COUNT": "3"},
        ),
    ],
)
async def test_parameters_and_shares_become_variables(parameters, extra):
    driver = Simulated(count=2)
    grant = Grant(
        devices=[devices(driver)["gpu-1"]], parameters=parameters, consumed_capacity={"gpu-1": {"memory": "2Gi"}}
    )
    expected = {f"GPU_DEVICE_1_{suffix}": value for suffix, value in (extra | {"MEMORY": "2Gi"}).items()}
    assert (await driver.prepare(grant)).env == {"GPU_DEVICE_1": "gpu-1", **expected}


def test_contradictions_are_refused():
    with pytest.raises(ValueError, match="strategy: TimeSlicing"):
        Sharing("SpacePartitioning", time_slicing_config=TimeSlicing())
    with pytest.raises(ValueError, match="shareable"):
        Simulated(partitions=2, replicas=2)


def test_overrides_are_read_as_people_type_them(tmp_path):
    lines = [
        "\ufeffhealth.example.com/gpu-0 = unhealthy\r",
        'health.example.com/gpu-0-full="Unknown"',
        'other="x"',
        "health.example.com/gpu-1=sick",
        "health.example.com/gpu-9=Healthy",
    ]
    (tmp_path / "file").write_text("\n".join(lines))
    driver = Simulated(count=2, partitions=1, overrides=tmp_path / "file")
    assert [device.health for device in devices(driver).values()] == ["Unhealthy", "Unknown", "Healthy", "Healthy"]
    assert devices(driver)["gpu-0-partition-0"].message == "set to Unhealthy by health.example.com/gpu-0"
    sick, absent = (found.text for found in driver.discover() if isinstance(found, Note))
    assert "=sick' is ignored" in sick
    assert "no device 'gpu-9'" in absent


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_text("health.example.com/gpu-0=Unhealthy", encoding="utf-16"), "save it as UTF-8"),
        (lambda file: file.write_text("health.example.com/gpu-0=Unhealthy", encoding="utf-16-be"), "save it as UTF-8"),
        (lambda file: file.write_text("# gpu-1=Unhealthy\ngpu-0=Unhealthy"), "file:2: 'gpu-0=Unhealthy' is ignored"),
        (lambda file: file.symlink_to("/dev/zero"), "limit of 4 MiB"),
        (os.mkfifo, "it is a pipe"),
    ],
)
def test_overrides_that_cannot_be_read_are_named(tmp_path, make, cause):
    make(tmp_path / "file")
    note, gpu = Simulated(count=1, overrides=tmp_path / "file").discover()
    assert cause in note.text
    assert gpu.id == "gpu-0"


async def test_the_downward_apis_symlink_swap_is_noticed(tmp_path):
    (tmp_path / "annotations").symlink_to("..data/annotations")
    async with run_inventory(Simulated(count=1, overrides=tmp_path / "annotations")) as inventory:
        await inventory.first_snapshot()
        for number, health in enumerate([Health.UNHEALTHY, Health.UNKNOWN, Health.HEALTHY]):
            (tmp_path / f"..{number}").mkdir()
            (tmp_path / f"..{number}/annotations").write_text(f'health.example.com/gpu-0="{health}"')
            (tmp_path / "..data_tmp").symlink_to(f"..{number}")
            (tmp_path / "..data_tmp").rename(tmp_path / "..data")
            await eventually(lambda: inventory.snapshot.value.devices[0].health is health)  # noqa: B023


@pytest.mark.parametrize("options", [{}, {"replicas": 3}, {"partitions": 2}, {"resource": "a.example/b"}])
def test_a_gpu_is_the_same_hardware_however_it_is_offered(options):
    found = devices(Simulated(count=2, **options)).values()
    pairs = {(device.attributes["index"], device.hardware) for device in found}
    assert pairs == {(0, ("simulated/gpu-0",)), (1, ("simulated/gpu-1",))}


@pytest.mark.parametrize("count", [1, 2])
def test_a_claims_status_names_its_gpus(node, count):
    node.serve(driver := Simulated(count=2), "dra")
    entries = node.device_status(node.admit({"example.com/gpu": count}))
    uuids = [device.attributes["uuid"] for device in devices(driver).values()]
    expected = {
        "uuid": {"string": uuids[0]} if count == 1 else {"strings": uuids},
        "model": {"string": "LATEST-GPU-MODEL"},
        "driverVersion": {"version": "1.0.0"},
    }
    assert [entry["data"] for entry in entries] == [expected] * count


def test_parts_say_what_they_are_and_how_much_a_share_may_take():
    _, second, _, whole = devices(Simulated(count=1, partitions=3, shareable=True)).values()
    assert second.attributes.items() >= {"partitionable": True, "partition": 1}.items()
    assert whole.attributes.items() >= {"partitionable": True, "full": True}.items()
    assert [part.capacity["memory"].maximum for part in (second, whole)] == ["26Gi", "80Gi"]
    assert second.capacity["compute"].maximum == 33
