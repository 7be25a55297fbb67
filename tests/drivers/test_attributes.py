from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.model.dra_names import LONGEST_ATTRIBUTE_BYTES


def test_drivers_cut_attributes_where_dra_does():
    """Drivers import only public names, so they have a copy of the limit."""
    assert LONGEST_ATTRIBUTE == LONGEST_ATTRIBUTE_BYTES
