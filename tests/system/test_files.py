import pytest

from kubeplug import write_atomically


@pytest.mark.parametrize(("name", "kind"), [("missing/file", FileNotFoundError), ("directory", IsADirectoryError)])
def test_a_failed_write_names_the_file_and_not_a_temporary_one(tmp_path, name, kind):
    """A name that differs each time would have a lasting problem logged at each retry."""
    (tmp_path / "directory").mkdir()
    with pytest.raises(kind) as failure:
        write_atomically(tmp_path / name, b"")
    assert str(failure.value).endswith(f"{failure.value.strerror}: '{tmp_path / name}'")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]
