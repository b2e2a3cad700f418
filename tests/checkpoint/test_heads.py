"""Where each family keeps its MTP head, and what it lacks."""

import pytest

from vmend.checkpoint import Tensor, open_checkpoint
from vmend.checkpoint.heads import find_head
from vmend.checkpoint.modules import group_modules

DENSE = ["input_layernorm", "self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj"]
SPARSE = [*DENSE[:3], "mlp.gate", "mlp.experts.0.down_proj", "mlp.experts.1.down_proj"]
JOIN = ["enorm", "hnorm", "eh_proj"]
QWEN = ["mtp.fc", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]


def under(parent, *groups):
    return [parent + name for group in groups for name in group]


MODEL = [*under("model.layers.0.", DENSE), *under("model.layers.1.", SPARSE), "lm_head"]
HEADS = {
    "qwen3_next": ("mtp.", QWEN + under("mtp.layers.0.", SPARSE)),
    "exaone_moe": ("mtp.", QWEN + under("mtp.layers.0.", DENSE)),
    "nemotron_h": ("mtp.", under("mtp.layers.0.", JOIN, ["mixer.q_proj"])),
    "deepseek_v4": ("mtp.", under("mtp.0.", ["enorm", "hnorm", "e_proj", "h_proj"])),
    "deepseek_v3": (
        "model.layers.2.",
        under("model.layers.2.", JOIN, ["shared_head.norm"], SPARSE),
    ),
    "glm4_moe": ("model.layers.2.", under("model.layers.2.", JOIN, ["shared_head.norm"], SPARSE)),
    "step3p5": ("model.layers.2.", under("model.layers.2.", JOIN, DENSE)),
    "mimo": (
        "model.mtp_layers.",
        under(
            "model.mtp_layers.0.",
            ["input_proj", "token_layernorm", "hidden_layernorm", "final_layernorm"],
            DENSE,
        ),
    ),
    "mimo_v2_flash": ("model.mtp.", under("model.mtp.layers.0.", JOIN, DENSE)),
    "ernie4_5_moe": (
        "model.mtp_block.",
        under(
            "model.mtp_", ["emb_norm.0", "hidden_norm.0", "linear_proj.0", "block.0.mlp.up_proj"]
        ),
    ),
    "minimax_m3": ("model.mtp.", under("model.mtp.layers.0.", JOIN)),
    "longcat_flash": (
        "model.mtp.",
        under("model.mtp.", ["layers.0.eh_proj", "layers.0.enorm.m", "layers.0.hnorm.m", "norm"]),
    ),
}


def head_of(model_type, modules, layers=1):
    config = {"model_type": model_type, "num_hidden_layers": 2, "n_routed_experts": 2}
    names = (name if ".experts.d" in name else f"{name}.weight" for name in modules)
    tensors = (Tensor(name, "BF16", (1, 1), "file", 0, 2) for name in names)
    return find_head({**config, "num_nextn_predict_layers": layers}, group_modules(tensors))


@pytest.mark.parametrize("model_type", HEADS)
def test_a_head_is_told_from_its_model(model_type):
    prefix, modules = HEADS[model_type]
    head = head_of(model_type, MODEL + modules)
    assert {*head.tensors} == {f"{module}.weight" for module in modules}
    assert head.missing() == []
    assert head_of(model_type, MODEL + modules[1:]).missing() == modules[:1]
    absent = head_of(model_type, MODEL)
    assert (absent.prefix, absent.tensors) == (prefix, {})
    assert absent.missing(head.tensors) == []


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v3", "step3p5", "mimo"])
def test_each_module_of_a_decoder_layer_is_missed(model_type):
    modules = HEADS[model_type][1]
    for lost in modules:
        assert head_of(model_type, MODEL + [m for m in modules if m != lost]).missing() == [lost]


def test_stacked_experts_complete_a_head_too():
    modules = QWEN + under("mtp.layers.0.", SPARSE[:4], ["mlp.experts.down_proj"])
    assert head_of("qwen3_next", MODEL + modules).missing() == []


def test_every_declared_layer_is_needed():
    missing = head_of("step3p5", MODEL + HEADS["step3p5"][1], layers=2).missing()
    assert {*missing} == {*under("model.layers.3.", JOIN, DENSE)}


def test_an_unknown_family_is_taken_as_it_is_stored():
    for modules in (["model.layers.2.anything"], ["model.mtp.anything"]):
        head = head_of("new_model", MODEL + modules)
        assert (len(head.tensors), head.missing()) == (1, [])
    assert head_of("llama", MODEL, layers=0) is None


def test_the_missing_head_of_a_real_export_is_the_donors(corpus):
    missing = open_checkpoint(str(corpus / "qwen35-modelopt0.45-nvfp4")).head.missing()
    donor = open_checkpoint(str(corpus / "qwen35-head-bf16"))
    assert {f"{module}.weight" for module in missing} == {*donor.tensors}
