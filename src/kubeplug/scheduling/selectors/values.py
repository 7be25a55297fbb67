"""Quantities and semantic versions, as values of CEL."""

import re
from functools import lru_cache

from kubeplug.model.quantity import parse_signed_quantity
from kubeplug.wire.proto.cel_pb2 import Quantity, Semver

BILLION = 10**9

_NUMBER = r"(?:0|[1-9][0-9]{0,18})"
_IDENTIFIER = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"({_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_IDENTIFIER}(?:\.{_IDENTIFIER})*)?)(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


@lru_cache(1024)
def quantity(text: str) -> Quantity:
    return Quantity(billionths=str(int(parse_signed_quantity(text) * BILLION)))


@lru_cache(1024)
def semver(text: str, normalize: bool = False) -> Semver:
    """With `normalize`, it also takes a leading `v`, leading zeros, and a missing minor or patch number."""
    spelt = text
    if normalize:
        parts = [re.sub(r"^0+(?=[0-9])", "", part) for part in text.removeprefix("v").split(".", 2)]
        spelt = ".".join(parts + ["0"] * (3 - len(parts)))
    if not (match := _SEMVER.fullmatch(spelt)):
        raise ValueError(f"{text[:80]!r} is not a semantic version; write it as in '1.2.0'")
    return Semver(without_build=match[1])


def release(version: Semver) -> list[int]:
    """The major, the minor and the patch number."""
    return list(map(int, version.without_build.partition("-")[0].split(".")))


def compare(left: object, right: object) -> int:
    """-1, 0 or 1."""
    if isinstance(left, Quantity) and isinstance(right, Quantity):
        return (int(left.billionths) > int(right.billionths)) - (int(left.billionths) < int(right.billionths))
    if isinstance(left, Semver) and isinstance(right, Semver):
        return (_precedence(left) > _precedence(right)) - (_precedence(left) < _precedence(right))
    raise TypeError("no such overload: a version and a quantity cannot be compared")


def _precedence(version: Semver) -> tuple[list[int], bool, list[tuple[bool, int, str]]]:
    prerelease = version.without_build.partition("-")[2]
    parts = [(False, int(part), "") if part.isdecimal() else (True, 0, part) for part in prerelease.split(".")]
    return release(version), not prerelease, parts
