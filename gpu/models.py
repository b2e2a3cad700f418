"""Small models with random weights, which need no download."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from gpu.schemes import SCHEMES, Tensors

HIDDEN, VOCABULARY = 256, 512
SPECIAL = ("endoftext", "vision_start", "vision_end", "image_pad", "video_pad")
TOKEN_IDS = {name: VOCABULARY - len(SPECIAL) + at for at, name in enumerate(SPECIAL)}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)
# What a quantizer leaves alone in the Qwen3.5 below, its head aside.
QWEN35_EXCLUDED = ["lm_head", "model.visual*", "model.language_model.layers.0.linear_attn*"]


def save(folder: Path, config: dict, weights: Tensors, scheme=None, excluded=(), plain=()) -> Path:
    """Write a checkpoint. `plain` holds tensors that the quantizer never saw."""
    if scheme:
        weights, _ = SCHEMES[scheme].quantize(weights)
        config = {**config, "quantization_config": SCHEMES[scheme].config(list(excluded))}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tensors = {name: t.cpu().contiguous().clone() for name, t in {**weights, **dict(plain)}.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _tokenizer().save_pretrained(folder)
    if "vision_config" in config:
        _save_processors(folder)
    return folder


def qwen3(**changes) -> tuple[dict, Tensors]:
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "head_dim": 64,
    }
    config = transformers.Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=VOCABULARY,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        dtype="bfloat16",
        **{**sizes, **changes},
    )
    torch.manual_seed(0)
    weights = _in_bf16(transformers.Qwen3ForCausalLM(config))
    weights["lm_head.weight"] *= 10  # wide gaps between logits make near-ties rare
    return json.loads(config.to_json_string()), weights


def llama() -> tuple[dict, Tensors]:
    """A Llama with tied embeddings: a Qwen3 without its lm_head and its Q and K norms."""
    config, weights = qwen3()
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    kept = {name: w for name, w in weights.items() if not re.search("lm_head|[qk]_norm", name)}
    return config | {"tie_word_embeddings": True}, kept


def qwen3_moe() -> tuple[dict, Tensors]:
    """The Qwen3 above, with two experts in place of each MLP. Every token takes both."""
    config, weights = qwen3()
    config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    return config, _with_experts(weights)


def deepseek_v3() -> tuple[dict, Tensors, Tensors]:
    """A DeepSeek-V3: its config, its weights, and its head, which is stored as layer 2.

    The head passes the embedding through, as that of `qwen35` does.
    """
    dense = transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=512,
        moe_intermediate_size=512,
        num_hidden_layers=3,
        first_k_dense_replace=3,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=128,
        dtype="bfloat16",
    )
    torch.manual_seed(0)
    weights = _in_bf16(transformers.DeepseekV3ForCausalLM(dense))
    config = json.loads(dense.to_json_string())
    config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "first_k_dense_replace": 0}
    config |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "routed_scaling_factor": 1.0}
    weights["lm_head.weight"] *= 10
    weights["model.embed_tokens.weight"].normal_(0, 1)
    weights = _with_experts(weights, shared="shared_experts")
    for layer in range(3):
        weights[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = torch.zeros(2)
    head = {name: weights.pop(name) for name in list(weights) if ".layers.2." in name}
    own = {
        "eh_proj": torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16),
        "embed_tokens": weights["model.embed_tokens.weight"],
        "shared_head.head": weights["lm_head.weight"],
        **dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), weights["model.norm.weight"]),
    }
    return config, weights, head | {f"model.layers.2.{name}.weight": w for name, w in own.items()}


def gpt_oss() -> transformers.GptOssForCausalLM:
    config = transformers.GptOssConfig(
        architectures=["GptOssForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=4,  # all of them, so that rounding cannot change the routing
        initializer_range=0.05,
    )
    torch.manual_seed(0)
    return transformers.GptOssForCausalLM(config).bfloat16()


def qwen35(*, experts: bool = False) -> tuple[dict, Tensors, Tensors]:
    """A multimodal Qwen3.5: its config, its weights and its MTP head.

    The embeddings are about as loud as the layers, and the head passes them through. So about half
    of its drafts are right, with no training.
    """
    dense = _qwen35_config()
    torch.manual_seed(0)
    weights = _in_bf16(transformers.Qwen3_5ForConditionalGeneration(dense))
    config = json.loads(dense.to_json_string())
    weights["model.language_model.embed_tokens.weight"].normal_(0, 0.15)
    weights["lm_head.weight"].normal_(0, 0.25)[-len(SPECIAL) :] = 0
    if experts:
        weights = _with_experts(weights, shared="shared_expert")
        for router in [name for name in weights if name.endswith(".mlp.gate.weight")]:
            weights[router.replace(".gate.", ".shared_expert_gate.")] = _random((1, HIDDEN), "cpu")
        config |= {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
        config["model_type"] = config["vision_config"]["model_type"] = "qwen3_5_moe"
        text = config["text_config"]
        text |= {"model_type": "qwen3_5_moe_text", "num_experts": 2, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    attention_layer = "model.language_model.layers.1."
    head = {
        name.replace(attention_layer, "mtp.layers.0."): weight
        for name, weight in weights.items()
        if name.startswith(attention_layer)
    }
    head["mtp.fc.weight"] = 0.15 * torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN, dtype=torch.bfloat16)
    return config, weights, head


def dflash(target: dict, *, layers: int, heads: int, kv_heads: int, device="cpu"):
    """A DFlash drafter for a `qwen3` target: its config and its weights."""
    hidden, head_dim, inner = target["hidden_size"], target["head_dim"], target["intermediate_size"]
    config = target | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "dflash_config": {"mask_token_id": TOKEN_IDS["video_pad"], "target_layer_ids": [0, 1]},
    }
    layer = {
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (kv_heads * head_dim, hidden),
        "self_attn.v_proj": (kv_heads * head_dim, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "self_attn.q_norm": (head_dim,),
        "self_attn.k_norm": (head_dim,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"fc": (hidden, 2 * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    torch.manual_seed(1)
    return config, {f"{name}.weight": _random(shape, device) for name, shape in shapes.items()}


def _with_experts(weights: Tensors, shared: str | None = None) -> Tensors:
    """Put a router, two experts and perhaps a shared one in place of each layer's MLP."""
    experts, changed = ["experts.0", "experts.1", *([shared] if shared else [])], dict(weights)
    for name in filter(re.compile(r"layers\.\d+\.mlp\.").search, weights):
        shape, (layer, _, part) = changed.pop(name).shape, name.partition(".mlp.")
        changed |= {f"{layer}.mlp.{expert}.{part}": _random(shape, "cpu") for expert in experts}
        changed[f"{layer}.mlp.gate.weight"] = _random((2, HIDDEN), "cpu")
    return changed


def _random(shape: tuple[int, ...], device: str) -> torch.Tensor:
    mean, spread = (0.0, 0.02) if len(shape) == 2 else (1.0, 0.1)
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, spread)


def _in_bf16(model: torch.nn.Module) -> Tensors:
    return {name: weight.bfloat16() for name, weight in model.state_dict().items()}


def _qwen35_config():
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "max_position_embeddings": 4096,
        "mtp_num_hidden_layers": 1,
        "eos_token_id": TOKEN_IDS["endoftext"],
        "dtype": "bfloat16",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    }
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
    vision |= {"out_hidden_size": HIDDEN, "num_position_embeddings": 64}
    return transformers.Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text,
        vision_config={**vision, "deepstack_visual_indexes": []},
        image_token_id=TOKEN_IDS["image_pad"],
        video_token_id=TOKEN_IDS["video_pad"],
        vision_start_token_id=TOKEN_IDS["vision_start"],
        vision_end_token_id=TOKEN_IDS["vision_end"],
        dtype="bfloat16",
    )


def _tokenizer():
    special = [f"<|{name}|>" for name in SPECIAL]
    tokens = sorted(ByteLevel.alphabet())
    tokens += [f"t{at}" for at in range(len(tokens), VOCABULARY - len(special))] + special
    vocabulary = {token: at for at, token in enumerate(tokens)}
    return transformers.Qwen2Tokenizer(
        vocab=vocabulary, merges=[], extra_special_tokens=special[1:], chat_template=CHAT_TEMPLATE
    )


def _save_processors(folder: Path) -> None:
    common = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 64 * 64, "longest_edge": 384 * 384},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    image = {**common, "image_processor_type": "Qwen2VLImageProcessorFast"}
    video = {**common, "video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
