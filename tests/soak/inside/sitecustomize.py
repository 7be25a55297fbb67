"""Moves this process's wall clock by the seconds in the file SOAK_CLOCK, which may change at any time."""

import datetime
import mmap
import os
import struct
import time

with open(os.environ["SOAK_CLOCK"], "rb") as _file:
    _offset = mmap.mmap(_file.fileno(), 8, prot=mmap.PROT_READ)
_real_time_ns, _real_datetime = time.time_ns, datetime.datetime


class _AnyDatetime(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _real_datetime)


class _Datetime(_real_datetime, metaclass=_AnyDatetime):
    @classmethod
    def now(cls, tz=None):
        return _real_datetime.fromtimestamp(time.time(), tz)


time.time_ns = lambda: _real_time_ns() + struct.unpack("q", _offset)[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
datetime.datetime = _Datetime
