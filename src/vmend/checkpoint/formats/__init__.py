"""Quantization formats, one file a quantizer, and which of a checkpoint's configs vLLM reads."""

import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module

from vmend.checkpoint.documents import CONFIG, Json, section
from vmend.checkpoint.formats.base import SIDE_FILE, Documents, Place, Quantization
from vmend.checkpoint.formats.modelopt import LEGACY_KEY, ModelOpt

__all__ = ["CONFIG_FILES", "Place", "Quantization", "declared_places", "read_quantization"]

# In vLLM's order. It copies ModelOpt's side file into an absent `quantization_config` before
# it looks anywhere else.
_PLACES = (
    Place(CONFIG, ("quantization_config",)),
    Place(SIDE_FILE, ()),
    Place(CONFIG, ("text_config", "quantization_config")),
    Place(CONFIG, ("compression_config",)),
)
# Every subclass of Quantization in this folder is a format.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
_FORMATS = Quantization.__subclasses__()
_BY_METHOD = {method: each for each in _FORMATS for method in each.methods}
_BY_SIDE_FILE = {each.side_file: each for each in reversed(_FORMATS) if each.side_file}
CONFIG_FILES = (CONFIG, SIDE_FILE, *_BY_SIDE_FILE)


def read_quantization(documents: Documents, stored: Mapping[str, bool]) -> Quantization | None:
    """The settings that vLLM will use. `stored` says which modules are stored quantized."""
    place = next(declared_places(documents), None)
    if place is None:
        return None
    block = place.block(documents)
    if _is_modelopt(block):
        return ModelOpt(documents, ModelOpt.place_read(documents, place), stored)
    default = _BY_SIDE_FILE.get(place.file, Quantization)
    method = str(block.get("quant_method", "")).lower()
    return _BY_METHOD.get(method, default)(documents, place, stored)


def declared_places(documents: Documents) -> Iterator[Place]:
    """Every block of settings, in vLLM's order. vLLM uses the first, even if it is empty."""
    for place in (*_PLACES, *(Place(file, ()) for file in _BY_SIDE_FILE)):
        if place.exists(documents):
            yield place


def _is_modelopt(block: Json) -> bool:
    method = str(block.get("quant_method", "")).lower()
    producer = block.get("producer")
    by_modelopt = isinstance(producer, dict) and producer.get("name") == "modelopt"
    by_modelopt |= LEGACY_KEY in section(block, "quantization")
    return method.startswith("modelopt") or (by_modelopt and "quantization" in block)
