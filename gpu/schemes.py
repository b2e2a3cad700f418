"""Quantize a weight into each exporter's layout, and keep the value that the result stands for."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

Tensors = dict[str, torch.Tensor]

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# One range for all tensors, so that the parts of a fused layer share their global scales.
WEIGHT_RANGE, ACTIVATION_RANGE = 0.2, 8.3
PROJECTION = re.compile(r"layers\.\d+\.(self_attn|mlp)\.[\w.]+_proj\w*\.weight$")


def _groups(weight: torch.Tensor, size: int) -> torch.Tensor:
    return weight.float().view(len(weight), -1, size)


def _to_fp4(scaled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest E2M1 values: packed two to a byte, and as floats."""
    values = scaled.new_tensor(FP4_VALUES)
    steps = torch.bucketize(scaled.abs(), (values[1:] + values[:-1]) / 2)
    codes = (steps + 8 * scaled.signbit()).to(torch.uint8).flatten(1)
    return codes[:, 0::2] + 16 * codes[:, 1::2], values[steps].copysign(scaled)


def _fp8_static(weight):
    scale = WEIGHT_RANGE / FP8_MAX
    stored = (weight.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    scales = {"weight_scale": scale, "input_scale": ACTIVATION_RANGE / FP8_MAX}
    tensors = {name: torch.tensor(value) for name, value in scales.items()}
    return {"weight": stored, **tensors}, stored.float() * scale


def _fp8_dynamic(weight):
    scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-6) / FP8_MAX
    stored = (weight.float() / scale).to(FP8)
    return {"weight": stored, "weight_scale": scale}, stored.float() * scale


def _fp8_block(weight):
    blocks = weight.float().view(len(weight) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    stored = (blocks / scale).to(FP8)
    tensors = {"weight": stored.view_as(weight), "weight_scale_inv": scale[:, 0, :, 0]}
    return tensors, (stored.float() * scale).view_as(weight)


def _nvfp4(weight):
    groups, overall = _groups(weight, 16), WEIGHT_RANGE / (6 * FP8_MAX)
    scale = (groups.abs().amax(2) / (6 * overall)).clamp(2**-9, FP8_MAX).to(FP8)
    step = scale.float().unsqueeze(2) * overall
    packed, values = _to_fp4(groups / step)
    tensors = {
        "weight": packed,
        "weight_scale": scale,
        "weight_scale_2": torch.tensor(overall),
        "input_scale": torch.tensor(ACTIVATION_RANGE / (6 * FP8_MAX)),
    }
    return tensors, (values * step).view_as(weight)


def _mxfp4(weight, name="weight"):
    groups = _groups(weight, 32)
    exponent = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    packed, values = _to_fp4(groups / exponent.exp2())
    tensors = {name: packed, "weight_scale": (exponent[..., 0] + 127).to(torch.uint8)}
    return tensors, (values * exponent.exp2()).view_as(weight)


def _w4a16(weight):
    groups = _groups(weight, 128)
    scale = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    steps = (groups / scale).round().clamp(-8, 7)
    nibbles = (steps + 8).to(torch.uint8).flatten(1)
    packed = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).view(torch.int32)
    tensors = {
        "weight_packed": packed,
        "weight_scale": scale[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }
    return tensors, (steps * scale).view_as(weight)


def _modelopt(algorithm):
    producer = {"name": "modelopt", "version": "0.49.0"}
    return {"quant_method": "modelopt", "quant_algo": algorithm, "producer": producer}


def _compressed_tensors(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": {**group, "format": layout}},
    }


def _quark_mxfp4():
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    fp4 |= {"ch_axis": -1, "scale_calculation_mode": "even"}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {
            "weight": {**fp4, "is_dynamic": False},
            "input_tensors": {**fp4, "is_dynamic": True},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }


@dataclass(frozen=True)
class Scheme:
    encode: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]
    declaration: dict
    exclusion_key: str = "ignore"

    def config(self, excluded: list[str]) -> dict:
        return {**self.declaration, self.exclusion_key: excluded}

    def quantize(self, weights: Tensors) -> tuple[Tensors, Tensors]:
        """The tensors to store, and the weights that they stand for."""
        stored, dequantized = {}, dict(weights)
        for name, weight in weights.items():
            if PROJECTION.search(name):
                tensors, dequantized[name] = self.encode(weight)
                stored |= {name.removesuffix("weight") + key: t for key, t in tensors.items()}
            else:
                stored[name] = weight
        return stored, dequantized


_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
_MX = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_MX |= {"scale_dtype": "torch.uint8"}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}

SCHEMES = {
    "modelopt-fp8": Scheme(_fp8_static, _modelopt("FP8")),
    "modelopt-nvfp4": Scheme(_nvfp4, {**_modelopt("NVFP4"), "group_size": 16}),
    "ct-fp8-dynamic": Scheme(
        _fp8_dynamic,
        _compressed_tensors(
            "float-quantized",
            {**_FLOAT8, "strategy": "channel"},
            {**_FLOAT8, "strategy": "token", "dynamic": True},
        ),
    ),
    "ct-mxfp4": Scheme(
        lambda weight: _mxfp4(weight, "weight_packed"),
        _compressed_tensors("mxfp4-pack-quantized", _MX, {**_MX, "dynamic": True}),
    ),
    "ct-w4a16": Scheme(_w4a16, _compressed_tensors("pack-quantized", _INT4)),
    "fp8-block": Scheme(
        _fp8_block,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "ignored_layers",
    ),
    "quark-mxfp4": Scheme(_mxfp4, _quark_mxfp4(), "exclude"),
}
