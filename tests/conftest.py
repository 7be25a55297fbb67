import asyncio
import gc
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.kubelet import grpcio_settled, start_grpcio
from tests.support.waiting import until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Or each of the many processes that the tests start would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all the imported modules again.


@pytest.fixture
def root():
    """A kubelet's root directory. `tmp_path` is too long for sockets."""
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        yield Path(directory)


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    inherited = {"DOMAIN", "PLUGIN_DIRECTORY", "LISTEN", "LOG_LEVEL", "NODE_NAME", "KUBECONFIG", "CONFIG_FILE"}
    for name in list(os.environ):
        if name.startswith("KUBEPLUG_") or name in inherited:
            monkeypatch.delenv(name)


def open_descriptors():
    targets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.add((descriptor.name, os.readlink(descriptor)))
    return targets


@pytest.fixture(scope="session", autouse=True)
def _grpcio_started_once():
    """Or what it keeps for itself would look like a leak of the first test that uses it."""
    return asyncio.run(start_grpcio())


@pytest.fixture(autouse=True)
def _no_leaked_threads_or_descriptors():
    threads, descriptors = set(threading.enumerate()), open_descriptors()
    yield

    def leaks():
        return (set(threading.enumerate()) - threads) | (open_descriptors() - descriptors)

    if leaks():
        gc.collect()  # Anything that needed this to close raises a ResourceWarning.
        until(lambda: not leaks(), timeout=5, explain=lambda: f"leaked: {leaks()}")


@pytest.fixture
async def _task_check():
    yield
    await grpcio_settled()
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.fixture(autouse=True)
def _no_leaked_tasks(request, _no_leaked_threads_or_descriptors):
    if request.node.get_closest_marker("asyncio"):
        request.getfixturevalue("_task_check")
