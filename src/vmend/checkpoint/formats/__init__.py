"""Quantization formats, one file a quantizer, and which of a checkpoint's configs vLLM reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from vmend.checkpoint.documents import CONFIG, Json
from vmend.checkpoint.formats.autoround import AutoRound
from vmend.checkpoint.formats.awq import Awq
from vmend.checkpoint.formats.base import Documents, Place, Quantization
from vmend.checkpoint.formats.compressed_tensors import CompressedTensors
from vmend.checkpoint.formats.fp8 import Fp8
from vmend.checkpoint.formats.gptq import Gptq
from vmend.checkpoint.formats.modelopt import SIDE_FILE, ModelOpt
from vmend.checkpoint.formats.quark import Quark

__all__ = ["CONFIG_FILES", "Place", "Quantization", "declared_places", "read_quantization"]

# In vLLM's order. It copies ModelOpt's side file into an absent `quantization_config` before
# it looks anywhere else.
_PLACES = (
    Place(CONFIG, ("quantization_config",)),
    Place(SIDE_FILE, ()),
    Place(CONFIG, ("text_config", "quantization_config")),
    Place(CONFIG, ("compression_config",)),
)
# vLLM reads these only when `--quantization` names the method.
_LAST_RESORTS = {"quantize_config.json": Gptq, "quant_config.json": Awq}
CONFIG_FILES = (CONFIG, SIDE_FILE, *_LAST_RESORTS)

_BY_METHOD: dict[str, type[Quantization]] = {
    "compressed-tensors": CompressedTensors,
    "compressed_tensors": CompressedTensors,
    "fp8": Fp8,
    "quark": Quark,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
}


def read_quantization(documents: Documents, stored: Mapping[str, bool]) -> Quantization | None:
    """The settings that vLLM will use. `stored` says which modules are stored quantized."""
    place = next(declared_places(documents), None)
    if place is None:
        return None
    block = place.block(documents)
    if _is_modelopt(block):
        return ModelOpt(documents, ModelOpt.place_read(documents, place), stored)
    default = _LAST_RESORTS.get(place.file, Quantization)
    method = str(block.get("quant_method", "")).lower()
    return _BY_METHOD.get(method, default)(documents, place, stored)


def declared_places(documents: Documents) -> Iterator[Place]:
    """Every block of settings, the one that wins first. An empty block still hides the rest."""
    for place in (*_PLACES, *(Place(file, ()) for file in _LAST_RESORTS)):
        if place.exists(documents):
            yield place


def _is_modelopt(block: Json) -> bool:
    method = str(block.get("quant_method", "")).lower()
    producer = block.get("producer")
    by_modelopt = isinstance(producer, dict) and producer.get("name") == "modelopt"
    return method.startswith("modelopt") or (by_modelopt and "quantization" in block)
