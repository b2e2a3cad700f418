"""Lossy: replace an activation scale that calibration left absent, zero or not a number."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from vmend.checkpoint.modules import FUSION_OF
from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.repair.draft import Draft
from vmend.repair.offers import ACTIVATION_SCALES
from vmend.repair.result import Repair
from vmend.repair.scalars import is_divisor, is_scalar, is_usable, taking_value, value_of
from vmend.repair.shard import Piece
from vmend.wording import count

_EXPERT = re.compile(r"(?<=\.experts\.)[0-9]+(?=\.)")
_LAYER = re.compile(r"(?<=\.)[0-9]{1,6}(?=\.)")
_LAYERS_AROUND = 4  # hybrid models have one attention layer in four
_MOST_NOTES = 5


def replace_scales(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    neighbourhood = _Neighbourhood(draft)
    new: dict[str, Piece] = {}
    notes, spreads = [], []
    for name in finding.tensors:
        if name.endswith(ACTIVATION_SCALES) and (found := neighbourhood.nearest(name)):
            who, values = found
            # The widest range clips nothing that any neighbour sees.
            chosen = (min if is_divisor(name) else max)(values, key=values.__getitem__)
            new[name] = taking_value(name, draft.piece(chosen))
            if len(values) > 1:
                spreads.append(max(values.values()) / min(values.values()))
            notes.append(f"{name} becomes {values[chosen]:.4g}, from {who}")
    if not new:
        raise RefusedError("no neighbour has a usable scale")

    absent = [piece for name, piece in new.items() if name not in draft.tensors]
    draft = draft.with_pieces_changed(new, lambda _, piece: new[piece.name])
    if absent:
        draft = draft.with_side_file("scales", absent)
    spread = max(spreads, default=None)
    doubt = f"; the neighbours differ from each other up to {spread:.3g}-fold" if spread else ""
    notes[_MOST_NOTES:] = [f"only calibration can tell the true value{doubt}"]
    description = f"take {count(len(new), 'activation scale')} from the neighbours"
    return draft, Repair("replace-scales", description, tuple(new), (*notes,), {"spread": spread})


class _Neighbourhood:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._value = cache(self._read)
        self._experts: dict[str, list[str]] = {}
        for name in draft.tensors:
            if name.endswith(ACTIVATION_SCALES) and _EXPERT.search(name):
                self._experts.setdefault(_EXPERT.sub("*", name), []).append(name)

    def nearest(self, name: str) -> tuple[str, dict[str, float]] | None:
        """The closest kind of neighbour with usable scales, if this one needs replacing."""
        if name in self._draft.tensors and (
            not is_scalar(self._draft.piece(name)) or self._value(name)
        ):
            return None
        for who, names in self._circles(name):
            if values := {other: value for other in names if (value := self._value(other))}:
                return who, values
        return None

    def _circles(self, name: str) -> Iterator[tuple[str, list[str]]]:
        module, _, part = name.rpartition(".")
        parent, dot, leaf = module.rpartition(".")
        partners = FUSION_OF[leaf][1] if leaf in FUSION_OF else ()
        yield "a module that reads the same input", [f"{parent}{dot}{p}.{part}" for p in partners]
        yield "the other experts of its layer", self._experts.get(_EXPERT.sub("*", name), [])
        if layer := _LAYER.search(name):
            before, after = name[: layer.start()], name[layer.end() :]
            for step in range(1, _LAYERS_AROUND + 1):
                numbers = (int(layer[0]) - step, int(layer[0]) + step)
                yield "the nearest layers", [f"{before}{number}{after}" for number in numbers]

    def _read(self, name: str) -> float | None:
        if name not in self._draft.tensors or not is_scalar(piece := self._draft.piece(name)):
            return None
        return value if is_usable(value := value_of(piece)) else None
