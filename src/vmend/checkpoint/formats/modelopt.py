"""NVIDIA ModelOpt: two files, two spellings, and mixed precision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from vmend.checkpoint.documents import CONFIG, Json, section, strings
from vmend.checkpoint.formats.base import SIDE_FILE, Documents, Edit, Place, Quantization
from vmend.checkpoint.formats.entries import Entries
from vmend.checkpoint.formats.fp8 import is_layer_skipped
from vmend.checkpoint.formats.storage import FP8_DTYPES, WHOLE, Storage, size_from
from vmend.errors import RefusedError
from vmend.knowledge.layers import Layer, layer_of
from vmend.knowledge.releases import READS_EXCLUDE_MODULES, Change

MIXED = "MIXED_PRECISION"

_SCALES = {
    "FP8": ("weight_scale", "input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("weight_scale",),
    "FP8_PB_WO": ("weight_scale",),
    "MXFP8": ("weight_scale",),
    "NVFP4": ("weight_scale", "weight_scale_2", "input_scale"),
    "W4A16_NVFP4": ("weight_scale", "weight_scale_2"),
}
_REQUIRED_IN_SIDE_FILE = {
    "NVFP4": ("group_size", "kv_cache_quant_algo", "exclude_modules"),
    "MXFP8": ("kv_cache_quant_algo", "exclude_modules"),
}
_FP8_BLOCKS = {"FP8": (WHOLE, WHOLE), "FP8_PER_CHANNEL_PER_TOKEN": (1, WHOLE), "MXFP8": (1, 32)}
_NEVER_QUANTIZED = ("vision_tower", "vision_model", "vit_large_projector")


def settings_at(documents: Documents, place: Place) -> tuple[Place, str]:
    """Where that block keeps its settings, and their exclusion key: it has two spellings."""
    if "quantization" in place.block(documents):
        return Place(place.file, (*place.path, "quantization")), "exclude_modules"
    return place, "exclude_modules" if place.path[-1:] == ("quantization",) else "ignore"


class ModelOpt(Quantization):
    name = "modelopt"
    methods = ("modelopt",)
    matching = "as a substring, or as a glob over its own fused names (qkv_proj, not q_proj)"

    def __init__(self, documents: Documents, place: Place, stored: Mapping[str, bool]) -> None:
        place, self.exclusion_key = settings_at(documents, place)
        super().__init__(documents, place, stored)
        self.algo = str(self.block.get("quant_algo") or "").upper()

    @staticmethod
    def place_read(documents: Documents, place: Place) -> Place:
        """vLLM reads the side file if a mixed-precision block lacks its map of layers."""
        block = place.block(documents)
        mixed = str(block.get("quant_algo")).upper() == MIXED
        if mixed and "quantized_layers" not in block and SIDE_FILE in documents:
            return Place(SIDE_FILE, ())
        return place

    @property
    def twin(self) -> ModelOpt | None:
        """The same settings in the other of ModelOpt's two files."""
        in_config = Place(CONFIG, ("quantization_config",))
        other = Place(SIDE_FILE, ()) if self.place.file == CONFIG else in_config
        return ModelOpt(self.documents, other, self.stored) if other.block(self.documents) else None

    def algo_of(self, layer: Layer) -> str | None:
        if self.algo != MIXED:
            return self.algo
        return min(self._algos(layer), default=None)

    def skipped_from(self, layer: Layer) -> Change | None:
        return READS_EXCLUDE_MODULES if self._touches(layer, self._newer_entries) else None

    def scales(self, layer: Layer) -> tuple[str, ...]:
        return _SCALES.get(self.algo_of(layer) or "", ())

    def storage(self, layer: Layer) -> Storage:
        algo = self.algo_of(layer) or ""
        if algo not in _SCALES:
            return Storage()
        if "FP4" not in algo:
            return Storage(FP8_DTYPES, 8, _FP8_BLOCKS.get(algo, (None, None)))
        group = None if self.algo == MIXED else size_from(self.block.get("group_size") or 16)
        return Storage(("U8",), 4, (1, group))

    def label(self, layer: Layer) -> str:
        return self.algo_of(layer) or self.name

    def flaws(self) -> Iterator[str]:
        yield from super().flaws()
        if not self.algo:
            yield "it has no `quant_algo`"
        if not isinstance(self.block.get(self.exclusion_key, []), list):
            yield f"`{self.exclusion_key}` must be a list"
        if self.exclusion_key == "exclude_modules":
            for key in _REQUIRED_IN_SIDE_FILE.get(self.algo, ()):
                if key not in self.block:
                    yield f"it has no `{key}`"
        if self.algo == MIXED and not section(self.block, "quantized_layers"):
            yield f"{MIXED} needs a `quantized_layers` map"

    @cached_property
    def _newer_entries(self) -> Entries:
        absent = self.exclusion_key not in self.block
        return Entries(strings(self.block.get("exclude_modules")) if absent else ())

    def _matches(self, layer: Layer, entries: Entries) -> bool | None:
        exactly = is_layer_skipped(layer, entries)
        if exactly is not False:
            return exactly
        return entries.has_part_of(layer.prefix) or entries.glob_for(layer.prefix) is not None

    def _matches_later(self, layer: Layer, entries: Entries) -> bool:
        # A model that renames its weights also reads `name*` as `name`, which shards can match.
        return bool(layer.shards) and all(f"{name}*" in entries.exact for name in layer.unfused)

    def _leaves_out(self, layer: Layer) -> bool | None:
        if self.algo != MIXED:
            return any(part in layer.prefix for part in _NEVER_QUANTIZED)
        algos = self._algos(layer)
        return None if len(algos) > 1 else not algos

    def _algos(self, layer: Layer) -> set[str]:
        name = layer.renamed().prefix
        algos = self._algos_by_layer
        if name in algos or not layer.is_experts:
            return algos.get(name, set())
        # Unlisted experts get the settings of any other listed module of their block.
        block = name.removesuffix("experts")
        return next((algos[other] for other in algos if other.startswith(block)), set())

    @cached_property
    def _algos_by_layer(self) -> dict[str, set[str]]:
        algos: dict[str, set[str]] = {}
        for module, settings in section(self.block, "quantized_layers").items():
            algo = str(section(settings).get("quant_algo")).upper()
            layer = layer_of(module, self.stored).renamed()
            for name in {layer.prefix, Layer(module).renamed().prefix}:
                algos.setdefault(name, set()).add(algo)
        return algos

    def _candidates(self, layer: Layer) -> Iterator[list[str]]:
        yield layer.unfused
        # As a glob, `mlp.gat[e]` is no substring of `mlp.gate_up_proj`.
        yield [f"{layer.prefix[:-1]}[{layer.prefix[-1:]}]"]

    def _write(self, documents: dict[str, Json], edit: Edit) -> None:
        entries = edit.apply([*self.exclusions, *self._newer_entries.all])
        layers = self._edited_layer_map(edit)
        for each in filter(None, (self, self.twin)):
            block = each.place.block(documents)
            if edit.added or edit.removed:
                still_valid = [
                    entry
                    for entry in each.exclusions
                    if not any(self.hits([entry], layer) for layer in edit.included)
                ]
                block[each.exclusion_key] = Edit(added=entries).apply(still_valid)
            if "quantized_layers" in block and layers != self.block.get("quantized_layers", {}):
                block["quantized_layers"] = layers

    def _edited_layer_map(self, edit: Edit) -> Json:
        excluded = set(edit.excluded)
        layers = {
            module: settings
            for module, settings in section(self.block, "quantized_layers").items()
            if layer_of(module, self.stored) not in excluded
        }
        for layer in edit.included:
            if self.algo == MIXED and not self._algos(layer):
                layers.update(dict.fromkeys(layer.unfused, self._settings_like(layer)))
        return layers

    def _settings_like(self, layer: Layer) -> Json:
        """The settings of the same module in the other layers, provided that they agree."""
        kind = layer.prefix.split(".")[-2:]
        alike = [
            section(settings)
            for module, settings in section(self.block, "quantized_layers").items()
            if layer_of(module, self.stored).prefix.split(".")[-2:] == kind
        ]
        if not alike or any(settings != alike[0] for settings in alike):
            raise RefusedError(f"cannot tell which quant_algo {layer.prefix} is stored in")
        return alike[0]
