import pytest

from kubeplug.config import settings


@pytest.fixture(autouse=True)
def etc(tmp_path, monkeypatch):
    """Stands for /etc, beside an empty working directory."""
    directories = [tmp_path / "etc" / directory.name for directory in settings.SYSTEM_DIRECTORIES]
    for directory in *directories, tmp_path / "work":
        directory.mkdir(parents=True)
    monkeypatch.setattr(settings, "SYSTEM_DIRECTORIES", directories)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("CONFIG_FILE", raising=False)
    return tmp_path / "etc"
