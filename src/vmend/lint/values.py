"""Scalar scales as numbers, without numpy, whose import would take longer than reading them."""

from __future__ import annotations

import math
import struct
from typing import Literal

Flaw = Literal["NaN", "infinite", "zero", "denormal", "negative"]

FLOAT_DTYPES = frozenset({"F64", "F32", "F16", "BF16"})
SMALLEST_NORMAL = 2.0**-126  # of F32 and BF16. What F16 calls denormal is a fair scale.

_CODES = {"F64": "<d", "F32": "<f", "F16": "<e"}


def decode(dtype: str, data: bytes) -> list[float]:
    if dtype == "BF16":  # the upper half of an F32
        dtype, data = "F32", b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack(_CODES[dtype], data)]


def flaw_of(value: float) -> Flaw | None:
    if SMALLEST_NORMAL <= value < math.inf:
        return None
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "infinite"
    if value == 0:
        return "zero"
    return "negative" if value < 0 else "denormal"
