"""A small gpt-oss in BF16."""

import json

from checkpoints import copy_checkpoint, filled, write_json, write_shard
from file_rules import subject

from vmend.catalog.entries import candidates

ROPE = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 2.0, "beta_fast": 32.0}
ROPE |= {"beta_slow": 1.0, "original_max_position_embeddings": 2048}


def gpt_oss(corpus, folder):
    model = copy_checkpoint(corpus / "qwen3moe-base-bf16", folder / "gpt-oss")
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    config |= {"attention_bias": True, "sliding_window": 128, "rope_parameters": ROPE}
    write_json(model / "config.json", config)

    layer = {"input_layernorm.weight": (256,), "post_attention_layernorm.weight": (256,)}
    layer |= {"self_attn.sinks": (4,), "mlp.router.weight": (4, 256), "mlp.router.bias": (4,)}
    for part, rows in {"q": 256, "k": 128, "v": 128, "o": 256}.items():
        layer[f"self_attn.{part}_proj.weight"] = rows, 256
        layer[f"self_attn.{part}_proj.bias"] = (rows,)
    for part, (inputs, outputs) in {"gate_up": (256, 768), "down": (384, 256)}.items():
        layer[f"mlp.experts.{part}_proj"] = 4, inputs, outputs
        layer[f"mlp.experts.{part}_proj_bias"] = 4, outputs
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (1024, 256))
    shapes["model.norm.weight"] = (256,)
    write_shard(model / "model.safetensors", {n: filled("BF16", *s) for n, s in shapes.items()})
    return model


def test_the_experts_are_loaded(stock, mended, corpus, tmp_path):
    model = gpt_oss(corpus, tmp_path)
    before, after = stock("0.24.0", model), mended("0.24.0", model)
    assert (before.verdict, before.stages["load"]) == ("crashes", "failed")
    worth_trying = candidates(before.findings, subject(model))
    assert worth_trying == ["gpt-oss-expert-names"]
    assert (after.verdict, after.complete) == ("ok", True)


def test_later_releases_have_the_fix(stock, corpus, tmp_path):
    assert stock("0.35.0", gpt_oss(corpus, tmp_path)).verdict == "ok"
