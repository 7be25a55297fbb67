import math

import pytest

from kubeplug.scheduling.taints import tolerated_for, untolerated, written_out

TAINT = {"key": "k", "value": "v", "effect": "NoExecute"}
ANY = {"operator": "Exists", "effect": "NoExecute"}


@pytest.mark.parametrize(
    ("tolerations", "is_scheduled", "seconds"),
    [
        ([], False, None),
        (["k"], True, math.inf),
        (["other"], False, None),
        ([{"key": "k"}], False, None),
        ([{"key": "k", "value": "v"}], True, None),
        ([{"key": "k", "value": "v", "effect": "NoSchedule"}], False, None),
        ([ANY | {"tolerationSeconds": 30}, ANY | {"tolerationSeconds": 5}], True, 5),
        ([ANY | {"tolerationSeconds": -1}], True, 0),
        ([ANY | {"tolerationSeconds": 5}, ANY], True, math.inf),
    ],
)
def test_who_gets_a_tainted_device_and_for_how_long(tolerations, is_scheduled, seconds):
    tolerations = written_out(tolerations)
    assert (not untolerated([TAINT], tolerations), tolerated_for(tolerations, TAINT)) == (is_scheduled, seconds)
