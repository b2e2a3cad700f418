"""What a card's kernels do with a scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmend.checkpoint.documents import section
from vmend.checkpoint.modules import layer_of, matrix_of

if TYPE_CHECKING:
    from vmend.cards import Card
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags

ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale")

# Below these capabilities vLLM runs the format through Marlin, with 16-bit activations.
_NATIVE_FROM = {"U8": ("NVFP4", 100), "F8_E4M3": ("FP8", 89)}


def ignores_activation_scale(checkpoint: Checkpoint, name: str, card: Card) -> str | None:
    """Why this tensor is an activation scale that goes unused on this card, if it is."""
    module, _, part = name.rpartition(".")
    matrix = matrix_of(checkpoint.modules.get(module, {}))
    if not part.endswith(ACTIVATION_SCALES) or matrix is None:
        return None
    quantization = checkpoint.quantization
    needed = quantization.scales(layer_of(module, checkpoint.stored)) if quantization else ()
    if "weight_scale_2" in needed and "input_scale" not in needed:
        return "the config declares 16-bit activations, so no kernel uses this scale"
    kind, native_from = _NATIVE_FROM.get(matrix.dtype, ("", 0))
    if card.sm >= native_from:
        return None
    return (
        f"on {card.capability}, {kind} runs weight-only and ignores activation scales; "
        f"from sm{native_from} on this is an error"
    )


def ignores_kv_scales(checkpoint: Checkpoint, flags: Flags) -> str | None:
    """Why the scales of keys and values go unused, if they do."""
    dtype = str(flags.get("kv-cache-dtype", "auto"))
    settings = section(checkpoint.quantization.block if checkpoint.quantization else None)
    declared = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    quantized = bool(declared) if dtype == "auto" else "fp" in dtype and "per_token" not in dtype
    return None if quantized else "only a quantized KV cache uses this scale; it is an error then"
