"""Full-size NVFP4 checkpoints that take no room: true headers and configs over sparse files.

Global scales are 1. All else is a hole, which reads as zeros, unless block scales are asked for.
"""

from __future__ import annotations

import json
import lzma
import math
import struct
from pathlib import Path
from typing import Any

Entry = tuple[str, str, list[int]]  # a tensor's name, dtype and shape

_WIDTHS = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}  # in the order in which they are stored
_ONE = {"F32": struct.pack("<f", 1), "F8_E4M3": b"\x38"}


def dense(folder: Path, *, block_scales: bool = False) -> Path:
    """A 27B Qwen3.5 with its MTP head: 2,399 tensors. Its block scales take 1.5 GB."""
    return _write(folder / "dense", *_recorded("qwen35-27b-nvfp4"), block_scales)


def moe(folder: Path, *, block_scales: bool = False) -> Path:
    """A 30B Qwen3 MoE: 74,739 tensors. Its block scales take 1.9 GB."""
    return _write(folder / "moe", *_recorded("qwen3-30b-a3b-nvfp4"), block_scales)


def write_sharded(model: Path, documents: dict[str, Any], shards: list[list[Entry]]) -> Path:
    count = len(shards)
    files = {f"model-{n:05}-of-{count:05}.safetensors": s for n, s in enumerate(shards, 1)}
    weight_map = {entry[0]: file for file, shard in files.items() for entry in shard}
    documents = {**documents, "model.safetensors.index.json": {"weight_map": weight_map}}
    _write_texts(model, {name: json.dumps(document) for name, document in documents.items()})
    for file, shard in files.items():
        _write_shard(model / file, shard, block_scales=False)
    return model


def _recorded(name: str) -> tuple[dict[str, str], list[Entry]]:
    packed = Path(__file__).with_name("large.json.xz").read_bytes()
    model = json.loads(lzma.decompress(packed))[name]
    return model["files"], model["tensors"]


def _write(model: Path, files: dict[str, str], tensors: list[Entry], block_scales: bool) -> Path:
    _write_shard(_write_texts(model, files) / "model.safetensors", tensors, block_scales)
    return model


def _write_texts(model: Path, files: dict[str, str]) -> Path:
    model.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (model / name).write_text(text, encoding="utf-8")
    return model


def _write_shard(path: Path, tensors: list[Entry], block_scales: bool) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    filled, end = [], 0
    order = [*_WIDTHS]
    for name, dtype, shape in sorted(tensors, key=lambda entry: order.index(entry[1])):
        start, end = end, end + math.prod(shape) * _WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        if dtype == "F32" or (block_scales and dtype == "F8_E4M3"):
            filled.append((start, _ONE[dtype], math.prod(shape)))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        data = file.tell()
        for start, one, count in filled:
            file.seek(data + start)
            file.write(one * count)
        file.truncate(data + end)
