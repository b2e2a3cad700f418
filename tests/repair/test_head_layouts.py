"""`check` and `graft` on outlines of the families whose tensor names come from vLLM's loaders."""

import json

import pytest
from checkpoints import filled, read_tensors, write_checkpoint
from file_rules import MTP, summary

import vmend

DSPARK = ("--speculative-config", '{"method":"dspark"}')
ONE = {"num_nextn_predict_layers": 1}
JOIN = {"enorm": (64,), "hnorm": (64,), "eh_proj": (64, 128)}
LAYER = {"input_layernorm": (64,), "self_attn.o_proj": (64, 64), "mlp.down_proj": (64, 96)}
SHARED, FINAL = JOIN | {"shared_head.norm": (64,)}, JOIN | {"final_layernorm": (64,)}
INKLING = {"hidden_norm": (64,), "embed_norm": (64,), "input_proj": (64, 128)}
# By model type: the stack of layers, how the head's names start, its own modules, and its settings.
FAMILIES = {
    "kimi_k3": ("language_model.model.layers.", "language_model.model.layers.2.", SHARED, ONE),
    "glm5_next": ("model.language_model.layers.", "model.language_model.layers.2.", SHARED, ONE),
    "dots3_note": ("model.layers.", "model.layers.2.", SHARED, ONE),
    "pangu_ultra_moe": ("model.layers.", "model.layers.2.", SHARED, ONE),
    "step5": ("model.layers.", "model.layers.2.", JOIN, ONE),
    "hy_v3": ("model.layers.", "model.layers.2.", FINAL, ONE),
    "hy_v4": ("model.layers.", "model.mtp_layers.0.", FINAL, ONE),
    "bailing_hybrid": ("model.layers.", "model.layers.2.", FINAL, ONE),
    "inkling_mm_model": ("model.llm.layers.", "model.mtp.layers.0.", INKLING, {"mtp_config": ONE}),
    "deepseek_v4": (
        "layers.",
        "mtp.0.",
        {"main_proj": (64, 192), "main_norm": (64,)},
        {"dspark_block_size": 5, "dspark_target_layer_ids": [0, 1, 1]},
    ),
}


def under(prefix, shapes):
    return {f"{prefix}{name}.weight": filled("BF16", *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_is_missed_and_grafted(tmp_path, family):
    stack, prefix, own, settings = FAMILIES[family]
    flags = DSPARK if "dspark_block_size" in settings else MTP
    config = {"model_type": family, "hidden_size": 64, "num_hidden_layers": 2}
    trunk = under(f"{stack}0.", LAYER) | under(f"{stack}1.", LAYER)
    head = under(prefix, LAYER | own)
    if family == "dots3_note":
        head |= under("model.mtp.", {"embed_tokens": (32, 64)})
    gap = f"{prefix}{next(iter(own))}.weight"
    donor = write_checkpoint(tmp_path / "donor", config | settings, trunk | head)
    headless = write_checkpoint(tmp_path / "headless", config | settings, trunk)
    partial = trunk | {name: tensor for name, tensor in head.items() if name != gap}
    incomplete = write_checkpoint(tmp_path / "incomplete", config | settings, partial)
    undeclared = write_checkpoint(tmp_path / "undeclared", config, trunk)

    vmend.graft(undeclared, donor, tmp_path / "out")

    assert summary(donor, *flags, deep=False) == []
    assert summary(headless, *flags, deep=False) == ["error head-missing"]
    assert summary(incomplete, *flags, deep=False) == ["error head-incomplete"]
    assert read_tensors(tmp_path / "out") == trunk | head
    assert json.loads((tmp_path / "out/config.json").read_text()) == config | settings
