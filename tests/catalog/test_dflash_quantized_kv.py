"""Quantized drafters, rehearsed through their forward pass, and their K and V on a CPU."""

import json

import pytest
from checkpoints import Stored, copy_checkpoint, edit_json, edit_tensors, filled

ENTRY = "dflash-quantized-kv"


def drafting_with(corpus, drafter):
    speculative = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 3}
    return corpus / "dflash-target", "--speculative-config", json.dumps(speculative)


def assert_cured(before, after, code="drafter-raw-weight"):
    assert before.verdict == "crashes"
    assert code in [error.code for error in before.errors]
    assert (after.verdict, after.complete) == ("ok", True)


@pytest.mark.parametrize("scheme", ["ct-mxfp4", "fp8", "nvfp4", "w4a16"])
def test_a_qwen3_drafter_runs(stock, mended, corpus, scheme):
    deployment = drafting_with(corpus, corpus / f"dflash-{scheme}")
    assert_cured(stock("0.24.0", *deployment), mended("0.24.0", *deployment))


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_a_config_may_name_the_parts_of_fused_layers(stock, mended, corpus, tmp_path, release):
    drafter = copy_checkpoint(corpus / "dflash-w4a16", tmp_path / "drafter")
    with edit_json(drafter / "config.json") as config:
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["targets"] = [r"re:.*\.(q|k|v|o|gate|up|down)_proj$"]
    deployment = drafting_with(corpus, drafter)
    assert_cured(stock(release, *deployment), mended(release, *deployment), "precision-mismatch")


def test_a_laguna_drafter_runs(stock, mended, corpus, tmp_path):
    drafter = copy_checkpoint(corpus / "dflash-w4a16", tmp_path / "drafter")
    with edit_json(drafter / "config.json") as config:
        config |= {"architectures": ["DFlashLagunaForCausalLM"], "draft_vocab_size": 1024}
        config |= {"gating": False, "mlp_layer_types": ["dense", "dense"]}
    with edit_tensors(drafter) as tensors:
        for layer in range(2):
            tensors[f"aux_hidden_norms.{layer}.weight"] = filled("BF16", 256)
            fuse_qkv(tensors, f"layers.{layer}.self_attn")
    deployment = drafting_with(corpus, drafter)
    assert_cured(stock("0.35.0", *deployment), mended("0.35.0", *deployment))


def fuse_qkv(tensors, attention):
    for name in ("weight_packed", "weight_scale", "weight_shape"):
        q, k, v = (tensors.pop(f"{attention}.{part}_proj.{name}") for part in "qkv")
        rows = q.shape[0] + k.shape[0] + v.shape[0]
        fused = Stored(q.dtype, (rows, *q.shape[1:]), q.data + k.data + v.data)
        tensors[f"{attention}.qkv_proj.{name}"] = q if name == "weight_shape" else fused


@pytest.mark.parametrize(
    ("layers", "route"),
    [("plain", "fused"), ("packed", "fused"), ("static", "per-layer"), ("biased", "per-layer")],
)
def test_qwen3_takes_the_fused_route_only_where_it_is_exact(observed, layers, route):
    seen = observed("0.24.0", ENTRY)[f"qwen3 {layers}"]
    assert seen["stock"] == ("right" if layers == "plain" else "AttributeError")
    assert (seen["patched"], seen["route"]) == ("right", route)


@pytest.mark.parametrize("family", ["laguna", "muse"])
def test_other_drafters_project_the_right_columns(observed, family):
    seen = observed("0.35.0", ENTRY)
    assert seen[f"{family} plain"] == {"stock": "right", "patched": "right"}
    assert seen[f"{family} packed"] == {"stock": "AttributeError", "patched": "right"}


def test_a_quantized_muse_fc_gets_16_bit_states(observed):
    assert observed("0.35.0", ENTRY)["muse fc"] == ["torch.float8_e4m3fn", "torch.bfloat16"]
