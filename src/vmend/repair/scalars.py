"""Scales that are one number."""

import math

from vmend.checkpoint.floats import decode
from vmend.errors import RefusedError
from vmend.knowledge.dtypes import UNQUANTIZED_DTYPES
from vmend.repair.shard import Piece


def is_scalar(piece: Piece) -> bool:
    return piece.tensor.dtype in UNQUANTIZED_DTYPES and math.prod(piece.tensor.shape) == 1


def is_divisor(name: str) -> bool:
    """compressed-tensors divides by its global scales, and ModelOpt multiplies."""
    return name.endswith("global_scale")


def value_of(piece: Piece) -> float:
    if not is_scalar(piece):
        raise RefusedError(f"{piece.name} is {piece.tensor.describe()}, not one number")
    return float(decode(piece.tensor.dtype, b"".join(piece.chunks()))[0])


def taking_value(name: str, model: Piece) -> Piece:
    """A tensor of this name that equals `model`, to the bit."""
    return model._replace(name=name, data=b"".join(model.chunks()))
