"""A device plugin names CDI devices in its answer's own field, or in annotations."""

import json

import pytest

from kubeplug import Edits
from kubeplug.node import PodError

STUB = "example.com/stub"
WAYS = [lambda names: Edits(cdi_devices=names), lambda names: Edits(annotations={"cdi.k8s.io/any": ",".join(names)})]


async def admit(bench, edits):
    node = await bench.start()
    devices = [{"name": name, "containerEdits": {"env": [f"HAS_{name}=1"]}} for name in "abc"]
    spec = {"cdiVersion": "0.5.0", "kind": "vendor.com/card", "devices": devices}
    (node.layout.cdi / "vendor.json").write_text(json.dumps(spec))
    await bench.serve(respond=lambda _: edits)
    return await node.admit(STUB)


@pytest.mark.parametrize("naming", WAYS)
async def test_a_name_gives_what_the_nodes_specs_say_and_any_other_is_the_hosts(bench, naming):
    answer = naming(["vendor.com/card=a", "elsewhere.com/card=a", "vendor.com/card=b"])
    answer |= Edits(annotations={"vendor.cdi.k8s.io/any": "vendor.com/card=c"})
    assert (await admit(bench, answer)).edits == answer | Edits(env={"HAS_a": "1", "HAS_b": "1"})


@pytest.mark.parametrize("naming", WAYS)
@pytest.mark.parametrize(
    ("name", "problem"), [(" vendor.com/card=b", "is not a CDI name"), ("k8s.kubeplug/grant=a", "no CDI spec")]
)
async def test_a_name_that_no_host_could_resolve_stops_the_container(bench, naming, name, problem):
    with pytest.raises(PodError, match=f"CreateContainerError.*{problem}"):
        await admit(bench, naming(["vendor.com/card=a", name]))
