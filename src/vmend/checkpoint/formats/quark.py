"""AMD Quark: exact names or `re:`."""

from collections.abc import Iterator

from vmend.checkpoint.documents import Json, section
from vmend.checkpoint.formats.base import Quantization, agreed
from vmend.checkpoint.formats.entries import Entries
from vmend.checkpoint.formats.storage import FP8_DTYPES, WHOLE, Storage, size_from
from vmend.knowledge.layers import Layer

# By Quark's dtype: our name for it, how it is stored, and its bits.
_KINDS = {"fp4": ("MXFP4", ("U8",), 4), "fp8_e4m3": ("FP8", FP8_DTYPES, 8)}


class Quark(Quantization):
    name = "quark"
    methods = ("quark",)
    _uses_regexes = True
    exclusion_key = "exclude"
    matching = "as an exact name, or as a regex after `re:`"

    def scales(self, layer: Layer) -> tuple[str, ...]:
        inputs = self._common("input_tensors")
        static = inputs.get("is_dynamic") is False and inputs.get("qscheme") == "per_tensor"
        return ("weight_scale", "input_scale") if static else ("weight_scale",)

    def storage(self, layer: Layer) -> Storage:
        weight = self._common("weight")
        blocks = {
            "per_tensor": (WHOLE, WHOLE),
            "per_channel": (1, WHOLE),
            "per_group": (1, size_from(weight.get("group_size"))),
        }
        _, dtypes, bits = self._kind
        return Storage(dtypes, bits, blocks.get(str(weight.get("qscheme")), (None, None)))

    def label(self, layer: Layer) -> str:
        return self._kind[0]

    def flaws(self) -> Iterator[str]:
        yield from super().flaws()
        if self.block.get("export") is None:
            yield "it has no `export` settings"

    @property
    def _kind(self) -> tuple[str, tuple[str, ...], int | None]:
        return _KINDS.get(str(self._common("weight").get("dtype")), (self.name, (), None))

    def _common(self, tensor: str) -> Json:
        """The settings of every layer's weight or input; none if some layers have their own."""
        common = section(self.block, "global_quant_config", tensor)
        own = (
            section(self.block, key) for key in ("layer_quant_config", "layer_type_quant_config")
        )
        others = (section(settings, tensor) for by_name in own for settings in by_name.values())
        return common if all(other == common for other in others) else {}

    def _matches(self, layer: Layer, entries: Entries) -> bool | None:
        return agreed(entries.names(name, self.regexes) for name in layer.unfused)

    def _matches_later(self, layer: Layer, entries: Entries) -> bool:
        # Also match an entry with the fused name, or with the name of any one expert.
        one_expert = layer.is_experts and f"\n{layer.prefix}." in f"\n{entries.about_experts}"
        return one_expert or entries.names(layer.prefix, self.regexes)
