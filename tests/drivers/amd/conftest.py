import os

import pytest

from tests.drivers.amd.machines import AmdMachine


@pytest.fixture
def host(machine):
    return AmdMachine(machine)


@pytest.fixture
def refused(monkeypatch):
    """A dict of the ends of paths that cannot be opened, each with its errno. Root may read any real file."""
    errors, real_open = {}, os.open

    def open_unless_refused(path, *arguments, **keywords):
        for end, number in errors.items():
            if str(path).endswith(end):
                raise OSError(number, os.strerror(number), path)
        return real_open(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", open_unless_refused)
    return errors
