"""AMD Quark: exact names or `re:`."""

from __future__ import annotations

from collections.abc import Iterator

from vmend.checkpoint.documents import section
from vmend.checkpoint.formats.base import Entries, Quantization, agreed
from vmend.checkpoint.modules import Layer


class Quark(Quantization):
    name = "quark"
    understood = True
    _uses_regexes = True
    exclusion_key = "exclude"
    matching = "as an exact name, or as a regex after `re:`"

    def scales(self, layer: Layer) -> tuple[str, ...]:
        return ("weight_scale",) if self._weight_dtype.startswith(("fp", "mx")) else ()

    def label(self, layer: Layer) -> str:
        return {"fp4": "MXFP4", "fp8_e4m3": "FP8"}.get(self._weight_dtype, self.name)

    def flaws(self) -> Iterator[str]:
        yield from super().flaws()
        if self.block.get("export") is None:
            yield "it has no `export` settings"

    @property
    def _weight_dtype(self) -> str:
        """The dtype of every quantized weight; empty where single layers may have their own."""
        if self.block.get("layer_quant_config") or self.block.get("layer_type_quant_config"):
            return ""
        return str(section(self.block, "global_quant_config", "weight").get("dtype", ""))

    def _names(self, name: str, entries: Entries) -> bool:
        return name in entries.exact or any(
            self.regexes.match(pattern, name) for pattern in entries.regexes
        )

    def _matches(self, layer: Layer, entries: Entries) -> bool | None:
        return agreed(self._names(name, entries) for name in layer.unfused)

    def _matches_later(self, layer: Layer, entries: Entries) -> bool:
        # The fused name, and the name of any one expert.
        one_expert = layer.is_experts and f"\n{layer.prefix}." in f"\n{entries.about_experts}"
        return one_expert or self._names(layer.prefix, entries)
