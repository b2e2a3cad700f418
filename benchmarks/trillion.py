"""A 1T-class MoE in DeepSeek-V3's architecture and ModelOpt's NVFP4, as sparse shards."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.models import Entry, write_sharded

HIDDEN, LAYERS, EXPERTS, VOCABULARY, HEADS = 7168, 61, 432, 163_840, 64
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 4096,
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", *(f"model.layers.{n}.self_attn*" for n in range(LAYERS))],
    },
}


def trillion(folder: Path) -> Path:
    """1.15T parameters in 312,444 tensors."""
    outer = [
        _plain("model.embed_tokens", VOCABULARY, HIDDEN),
        _plain("model.norm", HIDDEN),
        _plain("lm_head", VOCABULARY, HIDDEN),
    ]
    shards = [*(list(_layer(number)) for number in range(LAYERS)), outer]
    return write_sharded(folder / "trillion", {"config.json": CONFIG}, shards)


def _layer(number: int) -> Iterator[Entry]:
    layer = f"model.layers.{number}"
    yield _plain(f"{layer}.input_layernorm", HIDDEN)
    yield _plain(f"{layer}.post_attention_layernorm", HIDDEN)
    attention = {
        "q_a_proj": (1536, HIDDEN),
        "q_a_layernorm": (1536,),
        "q_b_proj": (HEADS * 192, 1536),
        "kv_a_proj_with_mqa": (576, HIDDEN),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (HEADS * 256, 512),
        "o_proj": (HIDDEN, HEADS * 128),
    }
    yield from (_plain(f"{layer}.self_attn.{name}", *shape) for name, shape in attention.items())
    if number == 0:
        yield from _mlp(f"{layer}.mlp", 18_432)
        return
    yield _plain(f"{layer}.mlp.gate", EXPERTS, HIDDEN)
    yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [EXPERTS]
    for expert in ("shared_experts", *(f"experts.{n}" for n in range(EXPERTS))):
        yield from _mlp(f"{layer}.mlp.{expert}", 2048)


def _mlp(block: str, width: int) -> Iterator[Entry]:
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    for name, (rows, columns) in shapes.items():
        yield f"{block}.{name}_proj.weight", "U8", [rows, columns // 2]
        yield f"{block}.{name}_proj.weight_scale", "F8_E4M3", [rows, columns // 16]
        yield f"{block}.{name}_proj.weight_scale_2", "F32", []
        yield f"{block}.{name}_proj.input_scale", "F32", []


def _plain(module: str, *shape: int) -> Entry:
    return f"{module}.weight", "BF16", list(shape)
