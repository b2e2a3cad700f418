"""Tiny models that vLLM can load, of the families whose drafter renames the head's modules."""

import shutil

from checkpoints import filled, write_checkpoint
from exports import SCHEMES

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
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
        "att_impl_type": "GQA",
        "per_layer_config": None,
    }
    attention = _attention(q_norm=(64,), k_norm=(64,))
    stacked = {name: (EXPERTS, *shape) for name, shape in _mlp("moe", WIDTH).items()}
    router = {"moe.gate": (EXPERTS, HIDDEN), "moe.router_bias": (EXPERTS,)}
    layer, moe = attention | _mlp("mlp"), attention | stacked | router | _mlp("share_expert", WIDTH)
    ends = _under("transformer.shared_head", {"norm": (HIDDEN,), "output": (VOCABULARY, HIDDEN)})
    first, second = (_under(f"model.layers.{DEPTH + n}", layer | _JOIN | ends) for n in (0, 1))
    return config, [layer, moe], first | second


def _mimo():
    config = {"architectures": ["MiMoForCausalLM"], **_GROUPED}
    biases = {"q_proj.bias": (HIDDEN,), "k_proj.bias": (128,), "v_proj.bias": (128,)}
    layer = _attention(**biases) | _mlp("mlp")
    own = {f"{name}_layernorm": (HIDDEN,) for name in ("token", "hidden", "final")}
    head = layer | own | {"input_proj": (HIDDEN, 2 * HIDDEN)}
    return config, [layer] * DEPTH, _under("model.mtp_layers.0", head)


def _ernie4_5_moe():
    config = {"architectures": ["Ernie4_5_MoeForCausalLM"], **_GROUPED, "moe_k": 2}
    config |= {"moe_num_experts": EXPERTS, "moe_layer_start_index": 1, "moe_num_shared_experts": 1}
    moe = {"mlp.gate": (EXPERTS, HIDDEN), "mlp.moe_statics.e_score_correction_bias": (1, EXPERTS)}
    for part in ("shared_experts", *(f"experts.{number}" for number in range(EXPERTS))):
        moe |= _mlp(f"mlp.{part}", WIDTH)
    head = _under("model.mtp_block.0", _attention() | _mlp("mlp"))
    head |= {f"model.mtp_{name}_norm.0": (HIDDEN,) for name in ("emb", "hidden")}
    head["model.mtp_linear_proj.0"] = (HIDDEN, 2 * HIDDEN)
    return config, [_attention() | _mlp("mlp"), _attention() | moe], head


def _experts():
    shapes = {}
    for number in range(EXPERTS):
        shapes |= _mlp(f"mlp.experts.{number}", WIDTH)
    return shapes


def _hy_v3():
    config = {"architectures": ["HYV3ForCausalLM"], **_GROUPED, "first_k_dense_replace": 1}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "expert_hidden_dim": WIDTH}
    config |= {"num_shared_experts": 1, "route_norm": True, "qk_norm": True}
    attention = _attention(q_norm=(64,), k_norm=(64,))
    moe = attention | _experts() | _mlp("mlp.shared_mlp", WIDTH)
    moe |= {"mlp.router.gate": (EXPERTS, HIDDEN), "mlp.expert_bias": (EXPERTS,)}
    head = moe | _JOIN | {"final_layernorm": (HIDDEN,)}
    return config, [attention | _mlp("mlp"), moe], _under(f"model.layers.{DEPTH}", head)


def _bailing_hybrid():
    """Its checkpoints say `attention` where vLLM says `self_attn`."""
    config = {"architectures": ["BailingMoeV3ForCausalLM"], "layer_group_size": 1}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config |= {"moe_shared_expert_intermediate_size": WIDTH, "num_shared_experts": 1}
    config |= {"use_bias": False, "first_k_dense_replace": 1, "head_dim": 128, "q_lora_rank": None}
    config |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config |= {"v_head_dim": 128, "short_conv_kernel_size": 4, "rope_theta": 6e5}
    config |= {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    latent = {"q_proj": (4 * 192, HIDDEN), "kv_a_proj_with_mqa": (576, HIDDEN)}
    latent |= {"kv_a_layernorm": (512,), "kv_b_proj": (4 * 256, 512), "dense": (HIDDEN, 4 * 128)}
    attention = _NORMS | _under("attention", latent)
    moe = attention | _experts() | _mlp("mlp.shared_experts", WIDTH)
    moe |= {"mlp.gate": (EXPERTS, HIDDEN), "mlp.gate.expert_bias": (EXPERTS,)}
    head = moe | _JOIN | {"final_layernorm": (HIDDEN,)}
    return config, [attention | _mlp("mlp"), moe], _under(f"model.layers.{DEPTH}", head)


_BUILT = {"step3p5": _step3p5, "mimo": _mimo, "ernie4_5_moe": _ernie4_5_moe}
_BUILT |= {"hy_v3": _hy_v3, "bailing_hybrid": _bailing_hybrid}
_LEFT_PLAIN = (
    "lm_head",
    "embed_tokens",
    "word_embeddings",
    "output",
    ".gate",
    "eh_proj",
    "input_proj",
    "proj.0",
)


def _tensors(shapes):
    names = {name: name if name.endswith("bias") else f"{name}.weight" for name in shapes}
    return {names[name]: filled("BF16", *shape) for name, shape in shapes.items()}


def family(name):
    """The config, the model's own tensors and the head's, all in BF16."""
    config, layers, head = _BUILT[name]()
    shapes = dict(_ENDS)
    if name == "bailing_hybrid":
        shapes["model.word_embeddings"] = shapes.pop("model.embed_tokens")
    for number, layer in enumerate(layers):
        shapes |= _under(f"model.layers.{number}", layer)
    return {"model_type": name, **_COMMON, **config}, _tensors(shapes), _tensors(head)


def write_model(folder, corpus, config, tensors, scheme=None, unlisted=()):
    """`unlisted` tensors stay as they are, and no exclusion names them."""
    if scheme:
        config, tensors = _quantized(config, dict(tensors), *SCHEMES[scheme])
    write_checkpoint(folder, config, tensors | dict(unlisted))
    for path in (corpus / "llama-base-bf16").glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    return folder


def _quantized(config, tensors, store, describe):
    weights = {n.removesuffix(".weight"): t for n, t in tensors.items() if n.endswith(".weight")}
    matrices = [module for module, weight in weights.items() if len(weight.shape) == 2]
    plain = [module for module in matrices if module.endswith(_LEFT_PLAIN)]
    quantized = [module for module in matrices if module not in plain]
    for module in quantized:
        parts = store(*tensors.pop(f"{module}.weight").shape)
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    # Step stacks its experts, and they stay in 16 bits here.
    plain += [m.replace("up_proj", "experts") for m in weights if m.endswith("moe.up_proj")]
    return config | {"quantization_config": describe(quantized, plain)["config.json"]}, tensors
