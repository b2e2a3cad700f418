"""Tiny models of the families with an MTP head, in any quantization format, that vLLM can load."""

import shutil
import zlib

from checkpoints import filled, read_tensors, scalar, write_checkpoint, write_json
from quant_formats import FP8_WEIGHTS, block_with
from repairs import read_json

from vmend.checkpoint.modules import is_embedding

HIDDEN, VOCABULARY, DEPTH, EXPERTS, WIDTH = 256, 1024, 2, 4, 128
_COMMON = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": DEPTH,
    "num_nextn_predict_layers": 1,
    "intermediate_size": 384,
    "moe_intermediate_size": WIDTH,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "bos_token_id": 1016,
    "eos_token_id": 1018,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
_ROUTED = {
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_NORMS = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
_JOIN = {"enorm": (HIDDEN,), "hnorm": (HIDDEN,), "eh_proj": (HIDDEN, 2 * HIDDEN)}
_ENDS = {
    "model.embed_tokens": (VOCABULARY, HIDDEN),
    "model.norm": (HIDDEN,),
    "lm_head": (VOCABULARY, HIDDEN),
}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _attention(**more):
    square, half = (HIDDEN, HIDDEN), (HIDDEN // 2, HIDDEN)
    shapes = {"q_proj": square, "k_proj": half, "v_proj": half, "o_proj": square}
    return _NORMS | _under("self_attn", shapes | more)


def _mlp(prefix, width=384):
    shapes = {"gate_proj": (width, HIDDEN), "up_proj": (width, HIDDEN)}
    return _under(prefix, shapes | {"down_proj": (HIDDEN, width)})


def _moe():
    shapes = {"mlp.gate": (EXPERTS, HIDDEN), "mlp.gate.e_score_correction_bias": (EXPERTS,)}
    for part in ("shared_experts", *(f"experts.{number}" for number in range(EXPERTS))):
        shapes |= _mlp(f"mlp.{part}", WIDTH)
    return shapes


def _like_deepseek(attention):
    ends = {"embed_tokens": (VOCABULARY, HIDDEN), "shared_head.head": (VOCABULARY, HIDDEN)}
    head = attention | _moe() | _JOIN | ends | {"shared_head.norm": (HIDDEN,)}
    return [attention | _mlp("mlp"), attention | _moe()], _under(f"model.layers.{DEPTH}", head)


def _deepseek_v3():
    config = {"architectures": ["DeepseekV3ForCausalLM"], "num_key_value_heads": 4, **_ROUTED}
    config |= {"q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 128, "qk_rope_head_dim": 64}
    config |= {"qk_nope_head_dim": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    latent = {
        "q_a_proj": (128, HIDDEN),
        "q_a_layernorm": (128,),
        "q_b_proj": (4 * 192, 128),
        "kv_a_proj_with_mqa": (576, HIDDEN),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (4 * 256, 512),
        "o_proj": (HIDDEN, 4 * 128),
    }
    return config, *_like_deepseek(_NORMS | _under("self_attn", latent))


def _glm4_moe():
    config = {"architectures": ["Glm4MoeForCausalLM"], **_GROUPED, **_ROUTED}
    return config, *_like_deepseek(_attention())


def _step3p5():
    """Its head has two layers, and they are dense."""
    config = {
        "architectures": ["Step3p5ForCausalLM"],
        "num_nextn_predict_layers": 2,
        "num_attention_groups": 2,
        "head_dim": 64,
        "moe_layers_enum": "1",
        "share_expert_dim": WIDTH,
        "moe_top_k": 2,
        "moe_router_activation": "sigmoid",
        "moe_num_experts": EXPERTS,
        "rope_theta": [5e6, 1e4, 1e4, 2e4],
        "partial_rotary_factors": [0.5, 1.0, 1.0, 0.5],
        "swiglu_limits_shared": [0, 0, 0, 0],
    }
    attention = _attention(q_norm=(64,), k_norm=(64,))
    stacked = {name: (EXPERTS, *shape) for name, shape in _mlp("moe", WIDTH).items()}
    router = {"moe.gate": (EXPERTS, HIDDEN), "moe.router_bias": (EXPERTS,)}
    layer, moe = attention | _mlp("mlp"), attention | stacked | router | _mlp("share_expert", WIDTH)
    ends = _under("transformer.shared_head", {"norm": (HIDDEN,), "output": (VOCABULARY, HIDDEN)})
    first, second = (_under(f"model.layers.{DEPTH + n}", layer | _JOIN | ends) for n in (0, 1))
    return config, [layer, moe], first | second


def _mimo():
    config = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", **_GROUPED}
    biases = {"q_proj.bias": (HIDDEN,), "k_proj.bias": (128,), "v_proj.bias": (128,)}
    layer = _attention(**biases) | _mlp("mlp")
    own = {f"{name}_layernorm": (HIDDEN,) for name in ("token", "hidden", "final")}
    head = layer | own | {"input_proj": (HIDDEN, 2 * HIDDEN)}
    return config, [layer] * DEPTH, _under("model.mtp_layers.0", head)


def _ernie4_5_moe():
    config = {"architectures": ["Ernie4_5_MoeForCausalLM"], **_GROUPED, "moe_k": 2}
    config |= {"moe_num_experts": EXPERTS, "moe_layer_start_index": 1, "moe_num_shared_experts": 1}
    moe = _moe()
    moe["mlp.moe_statics.e_score_correction_bias"] = (1, *moe.pop([*moe][1]))
    head = _under("model.mtp_block.0", _attention() | _mlp("mlp"))
    head |= {f"model.mtp_{name}_norm.0": (HIDDEN,) for name in ("emb", "hidden")}
    head["model.mtp_linear_proj.0"] = (HIDDEN, 2 * HIDDEN)
    return config, [_attention() | _mlp("mlp"), _attention() | moe], head


_BUILT = {
    "deepseek_v3": _deepseek_v3,
    "glm4_moe": _glm4_moe,
    "step3p5": _step3p5,
    "mimo": _mimo,
    "ernie4_5_moe": _ernie4_5_moe,
}
_IN_CORPUS = {"qwen3_5": "qwen35-base-bf16", "qwen3_5_moe": "qwen35moe-base-bf16"}


def _tensors(shapes):
    """Each tensor has bytes of its own, so that a mix-up shows."""
    names = {name: name if name.endswith("bias") else f"{name}.weight" for name in shapes}
    return {
        names[name]: filled("BF16", *shape, byte=0x20 + zlib.crc32(name.encode()) % 31)
        for name, shape in shapes.items()
    }


def family(name, corpus):
    """The config, the model's own tensors and the head's, all in BF16."""
    if name in _IN_CORPUS:
        tensors = read_tensors(corpus / _IN_CORPUS[name])
        head = {key: tensors.pop(key) for key in [*tensors] if key.startswith("mtp.")}
        return read_json(corpus / _IN_CORPUS[name] / "config.json"), tensors, head
    config, layers, head = _BUILT[name]()
    shapes = dict(_ENDS)
    for number, layer in enumerate(layers):
        shapes |= _under(f"model.layers.{number}", layer)
    return {"model_type": name, **_COMMON, **config}, _tensors(shapes), _tensors(head)


def write_model(folder, corpus, config, tensors, side_file=None):
    """With a tokenizer, and the processors that a multimodal config needs."""
    write_checkpoint(folder, config, tensors)
    lender = corpus / ("qwen35-base-bf16" if "vision_config" in config else "llama-base-bf16")
    for path in lender.glob("*.json"):
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    if side_file:
        write_json(folder / "hf_quant_config.json", side_file)
    return folder


def _fp8(rows, columns, **scales):
    return {"weight": filled("F8_E4M3", rows, columns), **scales}


def _nvfp4(rows, columns):
    blocks = filled("F8_E4M3", rows, columns // 16)
    scales = {"weight_scale": blocks, "weight_scale_2": scalar(0.5), "input_scale": scalar(0.5)}
    return {"weight": filled("U8", rows, columns // 2), **scales}


def _int4(rows, columns, packed):
    groups = columns // 128
    zeros, scales = filled("I32", groups, rows // 8), filled("F16", groups, rows)
    return {"qweight": filled("I32", *packed), "qzeros": zeros, "scales": scales}


_STORAGE = {
    "modelopt": _nvfp4,
    "compressed-tensors": lambda r, c: _fp8(r, c, weight_scale=filled("BF16", r, 1)),
    "fp8": lambda r, c: _fp8(r, c, weight_scale_inv=filled("F32", -(-r // 128), c // 128)),
    "quark": lambda r, c: _fp8(r, c, weight_scale=scalar(0.5), input_scale=scalar(0.5)),
    "awq": lambda r, c: _int4(r, c, (c, r // 8)),
    "gptq": lambda r, c: _int4(r, c, (c // 8, r)),
    "auto-round": lambda r, c: _int4(r, c, (c // 8, r)),
}
FORMATS = tuple(_STORAGE)
_STATIC_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_DYNAMIC_FP8 = {
    "targets": ["Linear"],
    "weights": FP8_WEIGHTS,
    "input_activations": {**FP8_WEIGHTS, "strategy": "token", "dynamic": True},
}
_SETTINGS = {
    "modelopt": {"quant_algo": "NVFP4", "group_size": 16},
    "compressed-tensors": {"config_groups": {"group_0": _DYNAMIC_FP8}},
    "fp8": {"weight_block_size": [128, 128]},
    "quark": {
        "global_quant_config": {"weight": _STATIC_FP8, "input_tensors": _STATIC_FP8},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    },
}
_LEFT_PLAIN = ("head", "output", "gate", "eh_proj", "input_proj", "fc", "in_proj_a", "in_proj_b")


def quantize(tensors, method):
    """The tensors in that format, and the modules that a quantizer leaves in 16 bits."""
    stored, plain = {}, []
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        is_linear = module != name and len(tensor.shape) == 2 and not is_embedding(module)
        if is_linear and not module.endswith(_LEFT_PLAIN) and "visual" not in module:
            parts = _STORAGE[method](*tensor.shape)
            stored |= {f"{module}.{part}": each for part, each in parts.items()}
        else:
            stored[name] = tensor
            plain += [module] * is_linear
            if module.endswith("moe.up_proj"):  # Step stacks its experts, and they stay as they are
                plain.append(module.replace("up_proj", "experts"))
    return stored, plain


def settings(method, excluded):
    """A `quantization_config`. GPTQ needs no list, since vLLM goes by the stored dtypes."""
    return block_with(method, () if method == "gptq" else excluded, **_SETTINGS.get(method, {}))
