"""Kubernetes quantities, such as `80Gi`, `100m` and `1e3`, as exact numbers."""

import math
import re
from fractions import Fraction
from functools import lru_cache

_BINARY = {f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {suffix: Fraction(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)}
_SUFFIXES = _BINARY | _DECIMAL
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}))(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]?))"
)
_LARGEST = 2**63 - 1


@lru_cache(maxsize=1024, typed=True)
def parse_quantity(quantity: int | str) -> Fraction:
    """Rounds up to a billionth, as the API server does. Raises `ValueError`."""
    if not 0 <= (value := parse_signed_quantity(quantity)) <= _LARGEST:
        raise ValueError(f"{quantity!r} is out of range; use a quantity from 0 to below 8Ei")
    return value


def parse_signed_quantity(quantity: int | str) -> Fraction:
    """Also takes what is negative or huge, as a selector may have it. Raises `ValueError`."""
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        raise ValueError(f"{quantity!r} is not a quantity; write it as in 4, '100m', '10G' or '80Gi'")
    number, exponent, suffix = match.groups()
    value = Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix])
    return Fraction(math.ceil(abs(value) * 10**9), 10**9 if value > 0 else -(10**9))


def format_quantity(value: Fraction, *, binary: bool = False) -> str:
    """With the largest suffix that leaves a whole number."""
    suffixes = _BINARY if binary and value % 1024 == 0 else _DECIMAL
    for suffix, factor in reversed(suffixes.items()):
        if value and value % factor == 0:
            return f"{value // factor}{suffix}"
    return "0"


def canonical_quantity(quantity: int | str) -> str:
    """`1024Mi` gives `1Gi`, and `1000` gives `1k`."""
    return format_quantity(parse_quantity(quantity), binary=str(quantity).endswith("i"))
