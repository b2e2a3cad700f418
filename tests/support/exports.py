"""Healthy checkpoints of any family in any quantization scheme, laid out as the quantizers do.

model = export(corpus, tmp_path / "model", "deepseek", "awq")
"""

import json
import re
import shutil
from functools import cache

from checkpoints import filled, read_tensors, scalar, write_index, write_json, write_shard
from file_rules import MTP

HIDDEN, EXPERTS = 256, 4


# Families. Those that the corpus lacks are its Qwen3 MoE with other names and modules.


def _from_corpus(corpus, name):
    config = json.loads((corpus / name / "config.json").read_text())
    return config, {name: t.shape for name, t in read_tensors(corpus / name).items()}


def _mixtral(config, shapes):
    names = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "block_sparse_moe"}
    config.update(model_type="mixtral", architectures=["MixtralForCausalLM"], intermediate_size=128)
    return {
        ".".join(names.get(word, word) for word in name.split(".")): shape
        for name, shape in shapes.items()
        if "_norm" not in name
    }


def _mlp(prefix, width):
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    return {f"{prefix}{name}_proj.weight": shape for name, shape in shapes.items()}


def _with_inline_head(config, shapes, attention):
    """A dense layer, a sparse one, and the head."""
    del config["num_local_experts"]
    config.update(n_routed_experts=EXPERTS, n_shared_experts=1, n_group=1, topk_group=1)
    config.update(first_k_dense_replace=1, num_nextn_predict_layers=1, routed_scaling_factor=1.0)
    norms = {f"{name}_layernorm.weight": (HIDDEN,) for name in ("input", "post_attention")}
    sparse = {"mlp.gate.weight": (EXPERTS, HIDDEN), "mlp.gate.e_score_correction_bias": (EXPERTS,)}
    for block in ("shared_experts", *(f"experts.{number}" for number in range(EXPERTS))):
        sparse |= _mlp(f"mlp.{block}.", 128)
    head = {f"{name}.weight": (HIDDEN,) for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {f"{name}.weight": (1024, HIDDEN) for name in ("embed_tokens", "shared_head.head")}
    head["eh_proj.weight"] = (HIDDEN, 2 * HIDDEN)
    common = norms | {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    return {name: shape for name, shape in shapes.items() if ".layers." not in name} | {
        f"model.layers.{number}.{name}": shape
        for number, own in enumerate([_mlp("mlp.", 384), sparse, sparse | head])
        for name, shape in (common | own).items()
    }


def _glm(config, shapes):
    config.update(model_type="glm4_moe", architectures=["Glm4MoeForCausalLM"], use_qk_norm=False)
    rows = {"q_proj": 256, "k_proj": 128, "v_proj": 128, "o_proj": HIDDEN}
    return _with_inline_head(config, shapes, {name: (n, 256) for name, n in rows.items()})


def _deepseek(config, shapes):
    config.update(model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"])
    config.update(q_lora_rank=128, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64)
    config.update(v_head_dim=128, num_key_value_heads=4, topk_method="noaux_tc")
    attention = {
        "q_a_proj": (128, HIDDEN),
        "q_a_layernorm": (128,),
        "q_b_proj": (768, 128),
        "kv_a_proj_with_mqa": (576, HIDDEN),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (1024, 512),
        "o_proj": (HIDDEN, 512),
    }
    return _with_inline_head(config, shapes, attention)


# name: (the corpus's checkpoint that it starts from, its changes, how its head's names start)
FAMILIES = {
    "llama": ("llama-base-bf16", None, None),
    "qwen3-moe": ("qwen3moe-base-bf16", None, None),
    "mixtral": ("qwen3moe-base-bf16", _mixtral, None),
    "qwen3.5": ("qwen35-base-bf16", None, "mtp."),
    "qwen3.5-moe": ("qwen35moe-base-bf16", None, "mtp."),
    "glm": ("qwen3moe-base-bf16", _glm, "model.layers.2."),
    "deepseek": ("qwen3moe-base-bf16", _deepseek, "model.layers.2."),
}


@cache
def _family(corpus, family):
    base, change, _ = FAMILIES[family]
    config, shapes = _from_corpus(corpus, base)
    shapes = change(config, shapes) if change else shapes
    return config, shapes


def flags_of(family):
    return MTP if FAMILIES[family][2] else ()


# How each scheme stores a matrix of n rows and k columns.


def _fp8(n, k):
    return {"weight": filled("F8_E4M3", n, k), "weight_scale": scalar(1), "input_scale": scalar(1)}


def _fp8_channels(n, k):
    return {"weight": filled("F8_E4M3", n, k), "weight_scale": filled("BF16", n, 1)}


def _fp8_blocks(n, k):
    scale = filled("F32", -(-n // 128), -(-k // 128))
    return {"weight": filled("F8_E4M3", n, k), "weight_scale_inv": scale}


def _int8(n, k):
    return {"weight": filled("I8", n, k), "weight_scale": filled("BF16", n, 1)}


def _nvfp4(n, k):
    blocks = {"weight": filled("U8", n, k // 2), "weight_scale": filled("F8_E4M3", n, k // 16)}
    return blocks | {"weight_scale_2": scalar(1), "input_scale": scalar(1)}


def _packed_nvfp4(n, k):
    names = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
    parts = (part if part.shape else scalar(1, (1,)) for part in _nvfp4(n, k).values())
    return dict(zip(names, parts, strict=True))


def _mxfp4(n, k):
    return {"weight": filled("U8", n, k // 2), "weight_scale": filled("U8", n, k // 32, byte=120)}


def _packed_int4(n, k):
    packed = {"weight_packed": filled("I32", n, k // 8), "weight_shape": filled("I64", 2)}
    return packed | {"weight_scale": filled("BF16", n, k // 128)}


def _awq(n, k):
    groups = {"scales": filled("F16", k // 128, n), "qzeros": filled("I32", k // 128, n // 8)}
    return groups | {"qweight": filled("I32", k, n // 8)}


def _autoround(n, k):
    return _awq(n, k) | {"qweight": filled("I32", k // 8, n)}


def _gptq(n, k):
    return _autoround(n, k) | {"g_idx": filled("I32", k, byte=0)}


def _mixed(module):
    return "FP8" if "attn." in module else "NVFP4"


# Each quantizer's settings, from the modules that it quantized and those that it left.


def _modelopt(algo, files=("config.json", "hf_quant_config.json")):
    def documents(quantized, plain):
        settings = {"quant_algo": algo, "group_size": 16}
        if algo == "MIXED_PRECISION":
            layers = {name: {"quant_algo": _mixed(name), "group_size": 16} for name in quantized}
            settings["quantized_layers"] = layers
        producer = {"producer": {"name": "modelopt", "version": "0.45.0"}}
        side = {**settings, "kv_cache_quant_algo": None, "exclude_modules": plain}
        both = {
            "config.json": {**settings, **producer, "quant_method": "modelopt", "ignore": plain},
            "hf_quant_config.json": {**producer, "quantization": side},
        }
        return {file: both[file] for file in files}

    return documents


def _in_config(method, key, spell=list, **settings):
    def documents(quantized, plain):
        return {"config.json": {"quant_method": method, key: spell(plain), **settings}}

    return documents


def _compressed(layout, bits, kind, weights, inputs=None):
    common = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}
    group = {"weights": common | weights, "input_activations": inputs and common | inputs}
    groups = {"group_0": {"targets": ["Linear"], **group}}
    return _in_config("compressed-tensors", "ignore", format=layout, config_groups=groups)


def _quark(weight, inputs):
    tensors = {"weight": {**weight, "is_dynamic": False}, "input_tensors": {**weight, **inputs}}
    return _in_config(
        "quark",
        "exclude",
        global_quant_config={**tensors, "bias": None, "output_tensors": None},
        export={"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
        layer_quant_config={},
        layer_type_quant_config={},
    )


def _gptq_rules(plain):
    """vLLM tries these on its own names, in which shards are fused."""
    fused = {"self_attn": "self_attn", "linear_attn.in_proj_[ab]": "linear_attn.in_proj_ba"}
    rules = [re.sub(r"^model\.(language_model\.)?", "", name) for name in _whole_experts(plain)]
    for old, new in fused.items():
        rules = [re.sub(rf"{old}(\.\w+)?$", new, rule) for rule in rules]
    rules = [re.sub(r"(gate|up)_proj$", "gate_up_proj", rule) for rule in rules]
    start = {True: "", False: r"(language_model\.)?(model\.)?"}
    return {f"-:{start['mtp' in rule]}{rule}(\\.|$)": {} for rule in rules}


def _whole_experts(plain):
    return [*dict.fromkeys(re.sub(r"(?<=\.experts)\..*", "", name) for name in plain)]


def _16_bits(plain):
    return {name: {"bits": 16, "data_type": "float"} for name in plain}


_CHANNELS, _TOKENS = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
_TENSOR, _GROUPS = {"strategy": "tensor"}, {"strategy": "group", "group_size": 128}
_FP4 = {"strategy": "tensor_group", "group_size": 16}
_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_BLOCKS = "model.layers,model.language_model.layers,mtp.layers"
_INT4 = {"bits": 4, "group_size": 128}

SCHEMES = {
    "modelopt-fp8": (_fp8, _modelopt("FP8")),
    "modelopt-nvfp4": (_nvfp4, _modelopt("NVFP4")),
    "modelopt-side-file": (_nvfp4, _modelopt("NVFP4", ["hf_quant_config.json"])),
    "modelopt-mixed": (None, _modelopt("MIXED_PRECISION")),
    "ct-fp8": (_fp8_channels, _compressed("float-quantized", 8, "float", _CHANNELS, _TOKENS)),
    "ct-fp8-static": (_fp8, _compressed("float-quantized", 8, "float", _TENSOR, _TENSOR)),
    "ct-int8": (_int8, _compressed("int-quantized", 8, "int", _CHANNELS, _TOKENS)),
    "ct-int4": (_packed_int4, _compressed("pack-quantized", 4, "int", _GROUPS)),
    "ct-nvfp4": (
        _packed_nvfp4,
        _compressed("nvfp4-pack-quantized", 4, "float", _FP4, _FP4 | {"dynamic": "local"}),
    ),
    "fp8-static": (_fp8, _in_config("fp8", "ignored_layers", activation_scheme="static")),
    "fp8-blocks": (
        _fp8_blocks,
        _in_config(
            "fp8",
            "modules_to_not_convert",
            activation_scheme="dynamic",
            weight_block_size=[128] * 2,
        ),
    ),
    "quark-fp8": (
        _fp8,
        _quark({"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, {"is_dynamic": False}),
    ),
    "quark-mxfp4": (_mxfp4, _quark(_MX, {"is_dynamic": True})),
    "awq": (
        _awq,
        _in_config(
            "awq",
            "modules_to_not_convert",
            _whole_experts,
            **_INT4,
            zero_point=True,
            version="gemm",
        ),
    ),
    "gptq": (
        _gptq,
        _in_config(
            "gptq",
            "dynamic",
            _gptq_rules,
            **_INT4,
            desc_act=False,
            sym=True,
            modules_in_block_to_quantize=[["_proj", ".w"]],
        ),
    ),
    "auto-round": (
        _autoround,
        _in_config(
            "auto-round",
            "extra_config",
            _16_bits,
            **_INT4,
            sym=True,
            block_name_to_quantize=_BLOCKS,
        ),
    ),
}
_NEVER_QUANTIZED = re.compile(r"embed|head|visual|\.gate$|_gate$|in_proj_[ab]|eh_proj|mtp\.fc")


def export(corpus, folder, family, scheme, *, plain="^$", listed=None, declared=None):
    """In two shards, with an index. Modules that match the regex `plain` stay in 16 bits.

    For a fault, `listed` is the regex that the config goes by, and `declared` its scheme.
    """
    config, shapes = _family(corpus, family)
    tensors = {name: filled("BF16", *shape) for name, shape in shapes.items()}
    modules = [name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 2]
    usual = [module for module in modules if not _NEVER_QUANTIZED.search(module)]
    for module in (module for module in usual if not re.search(plain, module)):
        parts = SCHEMES[scheme][0] or {"FP8": _fp8, "NVFP4": _nvfp4}[_mixed(module)]
        shape = tensors.pop(f"{module}.weight").shape
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts(*shape).items()}

    quantized = [module for module in usual if not re.search(listed or plain, module)]
    left = [module for module in modules if module not in quantized and "embed" not in module]
    # vLLM asks about an inline head's lm_head under a shorter name.
    left += [module.replace("shared_head.", "") for module in left if "shared_head" in module]
    documents = SCHEMES[declared or scheme][1](quantized, left)
    block = documents.pop("config.json", None)
    documents["config.json"] = {**config, "quantization_config": block} if block else config

    others = shutil.ignore_patterns("*.safetensors*", "config.json")
    shutil.copytree(
        corpus / FAMILIES[family][0], folder, ignore=others, copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    for file, document in documents.items():
        write_json(folder / file, document)
    names = sorted(tensors)
    for number, half in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        write_shard(
            folder / f"model-0000{number}-of-00002.safetensors", {n: tensors[n] for n in half}
        )
    write_index(folder)
    return folder
