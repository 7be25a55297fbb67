from hypothesis import given
from hypothesis import strategies as st

from kubeplug.plugin.inventory.tracked import TrackedMap

CHANGES = st.dictionaries(st.sampled_from("abcdef"), st.none() | st.integers(1, 3), max_size=3)


@given(st.lists(CHANGES, max_size=50))
def test_any_two_versions_differ_in_just_the_keys_that_are_named(steps):
    versions, plain = [TrackedMap({"a": 1})], [{"a": 1}]
    for changes in steps:
        versions.append(versions[-1].updated(changes))
        plain.append({key: value for key, value in (plain[-1] | changes).items() if value})
    assert [list(version.items()) for version in versions] == [list(each.items()) for each in plain]
    for old in versions:
        differing = {key for key in "abcdef" if old.get(key) != versions[-1].get(key)}
        assert set(versions[-1].changed_since(old)) == set(old.changed_since(versions[-1])) == differing


def test_a_successor_names_what_was_touched_and_a_stranger_cannot():
    first = TrackedMap({"a": 1, "b": 2, "c": 3})
    last = first.updated({"a": None}).updated({"d": 4, "b": 2})
    assert list(last.touched_since(first)) == ["a", "d"]
    assert last.touched_since(TrackedMap(first)) is None
