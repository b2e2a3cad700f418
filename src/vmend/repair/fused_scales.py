"""Lossy: give the shards of a fused NVFP4 layer one global scale, which is all that vLLM keeps.

A weight is its 4-bit code, times its block's FP8 scale, times the global scale. So a change of the
global scale can be made up for in the block scales, to within FP8's rounding.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.progress import task
from vmend.repair.draft import Draft
from vmend.repair.result import Repair
from vmend.repair.scalars import is_divisor, is_usable, taking_value, value_of
from vmend.repair.shard import Piece
from vmend.wording import count

_NAN = 0x7F
# What each FP8 E4M3 byte below NaN stands for. The top bit is the sign.
_FP8 = [
    math.ldexp(8 + (code & 7), (code >> 3) - 10) if code > 7 else math.ldexp(code, -9)
    for code in range(_NAN)
]


@dataclass
class _Error:
    """The relative error of the weights, taking the codes of all blocks to be alike in size."""

    largest: float = 0.0
    noise: float = 0.0
    signal: float = 0.0

    def add(self, counts: Sequence[int], factor: float, table: bytes, scale: float) -> None:
        for code in range(1, _NAN):
            if blocks := counts[code] + counts[code | 0x80]:
                wanted, got = _FP8[code] * factor, _FP8[table[code]]
                self.largest = max(self.largest, abs(got - wanted) / wanted)
                self.noise += blocks * ((got - wanted) * scale) ** 2
                self.signal += blocks * (wanted * scale) ** 2

    @property
    def rms(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else 0.0


def unify_scales(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    groups: list[list[str]] = finding._facts["groups"]
    new: dict[str, Piece] = {}
    error = _Error()
    with task("Rescaling blocks", total=len(groups)) as advance:
        for group in groups:
            new.update((piece.name, piece) for piece in _unify(draft, group, error))
            advance()
    if not new:
        raise RefusedError("one of the global scales is itself unusable")
    draft = draft.with_pieces_changed(new, lambda _, piece: new[piece.name])
    description = f"rescale {count(len(new) // 2, 'module')} to the global scale of the fused layer"
    note = f"the weights change by {error.rms:.2%} (RMS), and by {error.largest:.2%} at most"
    measured = {"rms": error.rms, "max": error.largest}
    return draft, Repair("unify-scales", description, tuple(sorted(new)), (note,), measured)


def _unify(draft: Draft, group: Sequence[str], error: _Error) -> list[Piece]:
    values = {name: value_of(draft.piece(name)) for name in group}
    if not all(map(is_usable, values.values())):
        return []
    scales = {name: 1 / value if is_divisor(name) else value for name, value in values.items()}
    # With the largest, block scales only shrink: none can overflow.
    widest = max(group, key=scales.__getitem__)
    pieces = []
    for name in group:
        if (factor := scales[name] / scales[widest]) != 1:
            blocks, table = _block_scales(draft, name), rescaling_table(factor)
            error.add(_count_bytes(blocks), factor, table, scales[widest])
            recode = blocks.recode.translate(table) if blocks.recode else table
            pieces += [blocks._replace(recode=recode), taking_value(name, draft.piece(widest))]
    return pieces


def rescaling_table(factor: float) -> bytes:
    """For each FP8 byte, the one nearest to `factor` times its value. NaN stays NaN."""
    positive = [_nearest(value * factor) for value in _FP8] + [_NAN]
    return bytes([*positive, *(code | 0x80 for code in positive)])


def _nearest(value: float) -> int:
    above = min(bisect_left(_FP8, value), _NAN - 1)
    # Ties go to the even code, as in a cast.
    return min(above, max(above - 1, 0), key=lambda code: (abs(_FP8[code] - value), code % 2))


def _block_scales(draft: Draft, global_scale: str) -> Piece:
    name = global_scale.rpartition(".")[0] + ".weight_scale"
    if name == global_scale or name not in draft.tensors or draft.tensors[name].dtype != "F8_E4M3":
        raise RefusedError(f"{global_scale} has no FP8 block scales that could make up for it")
    return draft.piece(name)


def _count_bytes(piece: Piece) -> list[int]:
    import numpy as np

    counts = np.zeros(256, np.int64)
    for chunk in piece.chunks():
        codes = np.frombuffer(chunk, np.uint8)
        for start in range(0, len(codes), 1 << 20):  # bincount widens each byte to eight
            counts += np.bincount(codes[start : start + (1 << 20)], minlength=256)
    return [*map(int, counts)]
