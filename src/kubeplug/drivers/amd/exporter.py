"""A client of the health service of AMD's metrics exporter."""

import asyncio
import os
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2, message_factory
from google.protobuf.message import DecodeError
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

TIMEOUT = 5.0
ROUTE = "/metricssvc.MetricsService/List"


class NoAnswer(Exception):
    pass


def _reply_class() -> Any:
    """Declares the fields that we read. The others are skipped."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="exporter.proto", syntax="proto3")
    gpu = file.message_type.add(name="Gpu")
    gpu.field.add(name="health", number=3, type=field.TYPE_STRING)
    gpu.field.add(name="device", number=5, type=field.TYPE_STRING)
    file.message_type.add(name="Reply").field.add(name="gpus", number=1, label=field.LABEL_REPEATED, type_name="Gpu")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Reply"))


_Reply = _reply_class()


def ask(path: str) -> dict[str, bool]:
    """Returns whether each device is sick, by its ID. It blocks for `TIMEOUT` at most."""
    try:
        socket = os.open(path, os.O_PATH)  # Under a host root, its path can be too long to connect to.
        try:
            return asyncio.run(_list(f"/proc/self/fd/{socket}"))
        finally:
            os.close(socket)
    except TimeoutError:
        raise NoAnswer(f"nothing came in {TIMEOUT:g} s") from None
    except OSError as error:
        raise NoAnswer(error.strerror or "the connection failed") from None
    except GRPCError as error:
        raise NoAnswer(f"it replied {error.status.name}") from None
    except (DecodeError, H2Error, ProtocolError, StreamTerminatedError, AssertionError, NotImplementedError):
        raise NoAnswer("its reply was cut off or unreadable") from None  # grpclib has all these for that.


async def _list(path: str) -> dict[str, bool]:
    async with asyncio.timeout(TIMEOUT), Channel(path=path) as channel:
        reply = await UnaryUnaryMethod(channel, ROUTE, empty_pb2.Empty, _Reply)(empty_pb2.Empty())
    return {gpu.device: gpu.health == "unhealthy" for gpu in reply.gpus}
