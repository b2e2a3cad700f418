"""A minimal config of each quantization format, and a small model's modules to try it on."""

import copy

from vmend.checkpoint.formats import read_quantization

FP8_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
BLOCKS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_WEIGHTS}},
    },
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "quark": {
        "quant_method": "quark",
        "exclude": [],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}},
    },
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "auto-round": {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True},
}
KEYS = {
    "modelopt": "ignore",
    "compressed-tensors": "ignore",
    "fp8": "modules_to_not_convert",
    "quark": "exclude",
    "awq": "modules_to_not_convert",
}

ATTENTION = [f"self_attn.{x}_proj" for x in "qkvo"]
MLP = ["gate_proj", "up_proj", "down_proj"]
EXPERTS = [f"mlp.experts.{number}.{leaf}" for number in range(3) for leaf in MLP]
MODULES = [
    *(f"model.layers.{n}.{leaf}" for n in (1, 10) for leaf in ATTENTION),
    *(f"model.layers.{n}.mlp.{leaf}" for n in (1, 10) for leaf in MLP),
    *(f"{stack}.layers.2.{leaf}" for stack in ("model", "mtp") for leaf in (*ATTENTION, *EXPERTS)),
    "model.layers.2.mlp.gate",
    "mtp.fc",
]


def block_with(method, exclusions=(), **settings):
    """The format's config, with the exclusions where it keeps them."""
    block = {**copy.deepcopy(BLOCKS[method]), **settings}
    if exclusions and method == "gptq":
        block["dynamic"] = {rule: {} for rule in exclusions}
    elif exclusions and method == "auto-round":
        block["extra_config"] = {name: {"bits": 16} for name in exclusions}
    elif exclusions:
        block[KEYS[method]] = [*exclusions]
    return block


def read_block(block, unquantized=(), modules=MODULES, **documents):
    stored = {module: module not in unquantized for module in modules}
    return read_quantization({"config.json": {"quantization_config": block}, **documents}, stored)
