"""The messages are spelt out as bytes, so that a wrong field number or route of ours cannot cancel itself out."""

import grpc
import pytest

from kubeplug import DeviceNode, Edits, Mount
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.kubelet import TIMEOUT


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


async def test_every_call_has_the_right_bytes_for_another_grpc_library(kubelet, served):
    edits = Edits(
        nodes=[DeviceNode("/dev/out", "/dev/in")],
        mounts=[Mount("/out", "/in", read_only=True)],
        env={"K": "V"},
        annotations={"k": "v"},
        cdi_devices=["a.b/c=d"],
    )
    async with served(Scripted(card("a", edits=edits, numa_nodes=[1]))):
        plugin = await kubelet.plugin(RESOURCE)
        channel, endpoint, options = plugin.connection.channel, plugin.request.endpoint.encode(), b"\x10\x01"

        def call(method, message):
            return channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")(message, timeout=TIMEOUT)

        assert plugin.request_bytes == (
            field(1, b"v1beta1") + field(2, endpoint) + field(3, b"example.com/card") + field(4, options)
        )
        assert await call("GetDevicePluginOptions", b"") == options
        stream = channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"")
        assert await stream.read() == field(1, field(1, b"a") + field(2, b"Healthy") + field(3, field(1, b"\x08\x01")))
        stream.cancel()
        assert await call("GetPreferredAllocation", field(1, field(1, b"a") + b"\x18\x01")) == field(1, field(1, b"a"))
        assert await call("PreStartContainer", field(1, b"a")) == b""
        assert await call("Allocate", field(1, field(1, b"a"))) == field(
            1,
            field(1, field(1, b"K") + field(2, b"V"))
            + field(2, field(1, b"/in") + field(2, b"/out") + b"\x18\x01")
            + field(3, field(1, b"/dev/in") + field(2, b"/dev/out") + field(3, b"rw"))
            + field(4, field(1, b"k") + field(2, b"v"))
            + field(5, field(1, b"a.b/c=d")),
        )
        for method, message, status in [
            ("Allocate", field(1, field(1, b"z")), "NOT_FOUND"),
            ("Allocate", b"\xff", "INVALID_ARGUMENT"),
            ("Release", b"", "UNIMPLEMENTED"),
        ]:
            with pytest.raises(grpc.RpcError) as refused:
                await call(method, message)
            assert refused.value.code().name == status
