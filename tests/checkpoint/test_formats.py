"""Where exclusions are read, and how they are edited. test_formats_match_vllm has the matching."""

import copy
import json

import pytest
from quant_formats import BLOCKS, EXPERTS, MODULES, block_with, read_block

from vmend.checkpoint.formats import read_quantization
from vmend.errors import RefusedError
from vmend.knowledge.layers import Layer

HEAD = [module for module in MODULES if module.startswith("mtp.")]
SIDE_FILE = "hf_quant_config.json"


def side_file(exclusions, **settings):
    inner = {"quant_algo": "FP8", "exclude_modules": exclusions, **settings}
    return {"producer": {"name": "modelopt"}, "quantization": inner}


def excluded(quantization):
    return [module for module in MODULES if quantization.excludes(module)]


@pytest.mark.parametrize(
    ("config", "has_side_file", "name", "file", "key"),
    [
        ({"quantization_config": BLOCKS["modelopt"]}, True, "modelopt", "config.json", "ignore"),
        ({}, True, "modelopt", SIDE_FILE, "exclude_modules"),
        ({"quantization_config": None}, True, "modelopt", SIDE_FILE, "exclude_modules"),
        ({"quantization_config": {}}, True, "unnamed", "config.json", ""),
        (
            {"quantization_config": side_file([])},
            False,
            "modelopt",
            "config.json",
            "exclude_modules",
        ),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}},
            True,
            *("modelopt", SIDE_FILE, "exclude_modules"),
        ),
        (
            {"text_config": {"quantization_config": BLOCKS["quark"]}},
            False,
            *("quark", "config.json", "exclude"),
        ),
        (
            {"compression_config": BLOCKS["compressed-tensors"]},
            False,
            *("compressed-tensors", "config.json", "ignore"),
        ),
        (
            {"quantization_config": {**BLOCKS["fp8"], "ignored_layers": ["a"]}},
            False,
            *("fp8", "config.json", "ignored_layers"),
        ),
        ({"quantization_config": {"quant_method": "mxfp4"}}, False, "mxfp4", "config.json", ""),
    ],
)
def test_the_settings_that_vllm_reads_win(config, has_side_file, name, file, key):
    documents = {"config.json": config} | ({SIDE_FILE: side_file([])} if has_side_file else {})
    found = read_quantization(documents, {})
    assert (found.name, found.place.file, found.exclusion_key) == (name, file, key)


@pytest.mark.parametrize("method", BLOCKS)
def test_excluding_a_head_touches_nothing_else_and_names_its_experts_once(method):
    before = read_block(block_with(method), modules=[m for m in MODULES if m not in HEAD])
    untouched = copy.deepcopy(before.documents)
    changes = before.exclude(HEAD)
    after = read_block(changes["config.json"]["quantization_config"], HEAD)
    assert excluded(after) == HEAD
    assert sum("experts" in entry for entry in after.exclusions) == 1
    assert [*after.block][: len(before.block)] == [*before.block]
    assert before.documents == untouched
    assert after.exclude(HEAD) == {}


@pytest.mark.parametrize(
    ("method", "entry"),
    [
        ("modelopt", "model.layers.1*"),
        ("compressed-tensors", r"re:model\.layers\.1.*"),
        ("quark", r"re:model\.layers\.1.*"),
        ("awq", "model.layers.1"),
        ("gptq", r"-:model\.layers\.1.*"),
        ("auto-round", r"model\.layers\.1.*"),
    ],
)
def test_including_one_layer_keeps_the_rest_of_a_pattern_excluded(method, entry):
    plain = [module for module in MODULES if module.startswith("model.layers.1.")]
    caught = [module for module in MODULES if module.startswith("model.layers.10.")]
    before = read_block(block_with(method, [entry]), plain)
    assert excluded(before) == [m for m in MODULES if m in plain or m in caught]
    assert excluded(before.edited(before.include(caught))) == plain


def test_a_substring_spares_its_quantized_neighbour_or_is_refused():
    modules = ["block.mlp.gate", "block.mlp.gate_proj", "block.mlp.up_proj"]
    modelopt = read_block(block_with("modelopt"), modules[:1], modules)
    after = modelopt.edited(modelopt.exclude(modules[:1]))
    assert [after.excludes(module) for module in modules] == [True, False, False]
    with pytest.raises(RefusedError, match=r"without block\.mlp\.gate_up_proj"):
        read_block(block_with("awq", ["visual"]), modules[:1], modules).exclude(modules[:1])


def test_one_shard_of_a_fused_layer_cannot_be_excluded():
    query = "model.layers.1.self_attn.q_proj"
    with pytest.raises(RefusedError, match="qkv_proj in one precision"):
        read_block(block_with("modelopt"), [query]).exclude([query])


def test_both_modelopt_files_stay_in_step():
    side = {SIDE_FILE: side_file(["kept", "model.layers.1.mlp.*"])}
    before = read_block(block_with("modelopt", ["model.layers.1.mlp.down_proj"]), HEAD, **side)
    after = before.edited(before.include(["model.layers.1.mlp.down_proj"]))
    after = after.edited(after.exclude(["mtp.fc"]))
    assert (after.exclusions, after.twin.exclusions) == (["mtp.fc"], ["kept", "mtp.fc"])


def test_a_side_file_alone_is_edited_without_a_block_that_would_hide_it():
    documents = {"config.json": {"model_type": "llama"}, SIDE_FILE: side_file([])}
    assert read_quantization(documents, {}).exclude(["mtp.fc"]) == {
        SIDE_FILE: side_file(["mtp.fc"])
    }


def test_an_inline_heads_lm_head_is_excluded_under_vllms_name_for_it():
    changes = read_block(block_with("modelopt")).exclude(["model.layers.2.shared_head.head"])
    assert changes["config.json"]["quantization_config"]["ignore"] == ["model.layers.2.head"]


@pytest.mark.parametrize("method", ["modelopt", "awq"])
def test_a_long_list_matches_as_a_short_one_does(method):
    entries = ["layers.1.mlp", "mtp.fc", "model.layers.10*", "*.gate"]
    padded = [*entries, *(f"visual.blocks.{number}" for number in range(600))]
    short, long = (read_block(block_with(method, each)) for each in (entries, padded))
    assert [*map(long.excludes, MODULES)] == [*map(short.excludes, MODULES)]
    assert long.excludes("model.layers.1.mlp.down_proj")


def test_a_new_ignore_list_takes_over_what_newer_releases_read_in_its_absence():
    before = read_block(block_with("modelopt", exclude_modules=["lm_head"]), HEAD)
    assert before.edited(before.exclude(["mtp.fc"])).exclusions == ["lm_head", "mtp.fc"]


def test_mixed_precision_edits_its_map_of_layers():
    one, ten = "model.layers.1.mlp.down_proj", "model.layers.10.mlp.down_proj"
    nvfp4 = {"quant_algo": "NVFP4", "group_size": 16}
    block = block_with("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={one: nvfp4})
    before = read_block(block)
    after = before.edited(before.include([ten]))
    after = after.edited(after.exclude([one]))
    assert after.block["quantized_layers"] == {ten: nvfp4}
    with pytest.raises(RefusedError, match="which quant_algo"):
        before.include(["mtp.fc"])


def test_a_regex_for_experts_holds_under_a_multimodal_models_own_names():
    modules = [f"model.language_model.layers.{n}.{expert}" for n in (1, 11) for expert in EXPERTS]
    before = read_block(block_with("compressed-tensors"), modules=modules)
    after = before.edited(before.exclude(modules[: len(EXPERTS)]))
    assert after.skips(Layer("language_model.model.layers.1.mlp.experts"))
    assert not after.skips(Layer("language_model.model.layers.11.mlp.experts"))


def test_the_name_that_vllm_asked_about_is_added_where_the_checkpoints_cannot_match():
    before = read_block(block_with("fp8"), ["fc"], ["fc"])
    assert before.edited(before.exclude(["fc"], {"fc": "model.fc"})).exclusions == [
        "fc",
        "model.fc",
    ]


def test_an_unknown_method_is_not_edited():
    with pytest.raises(RefusedError, match="bitsandbytes"):
        read_block({"quant_method": "bitsandbytes"}).exclude(HEAD)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(.|.|..)*\d{9}", "backtracks"),
        (r"((a{1000}){1000}){1000}", "repeats too often"),
        ("(" * 5000, "not a valid regex"),
    ],
    ids=["backtracking", "unrolling", "nesting"],
)
def test_a_regex_cannot_hang_us(pattern, reason):
    quantization = read_block(block_with("compressed-tensors", [f"re:{pattern}", "mtp.fc"]))
    assert excluded(quantization) == ["mtp.fc"]
    assert reason in json.dumps(quantization.regexes.unusable)
