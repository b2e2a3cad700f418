"""Scales that are one number."""

from __future__ import annotations

import math
import struct

from vmend.errors import RefusedError
from vmend.repair.shard import Piece

_CODES = {"F64": "<d", "F32": "<f", "F16": "<e", "BF16": "<f"}
_SMALLEST_NORMAL = 2.0**-126


def is_scalar(piece: Piece) -> bool:
    return piece.tensor.dtype in _CODES and math.prod(piece.tensor.shape) == 1


def is_usable(value: float) -> bool:
    return _SMALLEST_NORMAL <= value < math.inf


def is_divisor(name: str) -> bool:
    """compressed-tensors divides by its global scales, and ModelOpt multiplies."""
    return name.endswith("global_scale")


def value_of(piece: Piece) -> float:
    if not is_scalar(piece):
        raise RefusedError(f"{piece.name} is {piece.tensor.describe()}, not one number")
    data = b"".join(piece.chunks())
    if piece.tensor.dtype == "BF16":  # the upper half of an F32
        data = b"\0\0" + data
    return float(struct.unpack(_CODES[piece.tensor.dtype], data)[0])


def taking_value(name: str, model: Piece) -> Piece:
    """A tensor of this name that equals `model`, to the bit."""
    return model._replace(name=name, data=b"".join(model.chunks()))
