import json
import re
import subprocess

import pytest
from checkpoints import (
    INDEX,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    filled,
    read_tensors,
    write_index,
    write_shard,
)
from repairs import (
    DONOR,
    HEADLESS,
    HIDDEN,
    assert_sound,
    fingerprint,
    inline_model,
    read_json,
    stack_experts,
)
from repairs import vmend as run_vmend

import vmend
from vmend.checkpoint import open_checkpoint
from vmend.errors import InputError

MOE, MOE_DONOR = "qwen35moe-modelopt0.45-nvfp4", "qwen35moe-base-bf16"


def head_of(folder, prefix="mtp."):
    return {name: t for name, t in read_tensors(folder).items() if name.startswith(prefix)}


def refusal(model, donor, tmp_path):
    with pytest.raises(InputError) as caught:
        vmend.graft(model, donor, tmp_path / "out")
    assert not [path for path in tmp_path.iterdir() if "out" in path.name]
    return str(caught.value)


@pytest.mark.parametrize(
    ("model", "donor"),
    [
        (HEADLESS, DONOR),
        ("qwen35-modelopt0.45-fp8", "qwen35-head-bf16"),
        ("qwen35-llmcompressor0.12-w4a16", "qwen35-head-bf16/model-mtp.safetensors"),
        ("qwen35-llmcompressor0.12-nvfp4", f"{DONOR}/model.safetensors"),
        ("qwen35-llmcompressor0.12-fp8dyn", "qwen35-modelopt0.49-nvfp4-sharded"),
        (MOE, MOE_DONOR),
        (MOE, "qwen35moe-head-bf16"),
    ],
)
def test_adds_the_head_and_nothing_else(corpus, tmp_path, model, donor):
    model, donor, out = corpus / model, corpus / donor, tmp_path / "out"
    donor_folder = donor if donor.is_dir() else donor.parent
    before = fingerprint(model, donor_folder)

    result = vmend.graft(model, donor, out)

    assert read_tensors(out) == read_tensors(model) | head_of(donor_folder)
    assert set(result.repairs[0].tensors) == set(head_of(donor_folder))
    assert_sound(out)
    grafted = open_checkpoint(str(out))
    matrices = [module for module in grafted.stored if module.startswith("mtp.")]
    assert matrices and all(map(grafted.quantization.excludes, matrices))
    assert fingerprint(model, donor_folder) == before


def test_both_modelopt_files_stay_in_step(corpus, tmp_path):
    vmend.graft(corpus / HEADLESS, corpus / DONOR, tmp_path / "out")
    ignored = read_json(tmp_path / "out/config.json")["quantization_config"]["ignore"]
    side = read_json(tmp_path / "out/hf_quant_config.json")["quantization"]["exclude_modules"]
    assert "mtp.fc" in ignored
    assert sorted(side) == sorted(ignored)


def test_only_the_shard_with_the_old_head_is_rewritten(corpus, tmp_path):
    model = copy_checkpoint(corpus / "qwen35-modelopt0.49-nvfp4-sharded", tmp_path / "model")
    with edit_tensors(model) as tensors:
        del tensors["mtp.norm.weight"]
        tensors["mtp.fc.weight"] = filled("BF16", 256, 512)
    weight_map = read_json(model / INDEX)["weight_map"]
    with_head = {file for name, file in weight_map.items() if name.startswith("mtp.")}

    result = vmend.graft(model, corpus / DONOR, tmp_path / "out")

    assert read_tensors(tmp_path / "out") == read_tensors(model) | head_of(corpus / DONOR)
    kept = {file.source for file in result.files if file.action.endswith("linked")}
    assert kept == set(weight_map.values()) - with_head
    assert_sound(tmp_path / "out")


@pytest.mark.parametrize("damage", ["deleted", "truncated", "empty", "not indexed"])
def test_replaces_a_head_file_that_is_lost(corpus, tmp_path, damage):
    model = copy_checkpoint(corpus / "qwen35-llmcompressor0.15-fp8dyn", tmp_path / "model")
    shard = model / "model_mtp.safetensors"
    data = shard.read_bytes()
    shard.unlink()
    if damage == "not indexed":
        write_index(model)
    if damage != "deleted":
        shard.write_bytes({"truncated": data[:-10], "empty": b"", "not indexed": data}[damage])

    vmend.graft(model, corpus / DONOR, tmp_path / "out")

    assert head_of(tmp_path / "out") == head_of(corpus / DONOR)
    assert_sound(tmp_path / "out")


@pytest.mark.parametrize("donor", [DONOR, "qwen35-head-bf16"])
@pytest.mark.parametrize("lost", ["deleted", "zeroed"])
def test_declares_the_head_again(corpus, tmp_path, donor, lost):
    model = copy_checkpoint(corpus / HEADLESS, tmp_path / "model")
    with edit_json(model / "config.json") as config:
        config["text_config"]["mtp_num_hidden_layers"] = 0
        if lost == "deleted":
            del config["text_config"]["mtp_num_hidden_layers"]
    vmend.graft(model, corpus / donor, tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["text_config"]["mtp_num_hidden_layers"] == 1


def test_the_settings_of_the_head_come_along_and_no_others(corpus, tmp_path):
    donor = copy_checkpoint(corpus / DONOR, tmp_path / "donor")
    with edit_json(donor / "config.json") as config:
        config["text_config"] |= {"mtp_layer_types": ["full_attention"], "rope_scaling": {}}
    vmend.graft(corpus / HEADLESS, donor, tmp_path / "out")
    own = read_json(corpus / HEADLESS / "config.json")["text_config"]
    grafted = read_json(tmp_path / "out/config.json")["text_config"]
    assert grafted == own | {"mtp_layer_types": ["full_attention"]}


def renamed_head(corpus, tmp_path, prefix):
    head = head_of(corpus / DONOR)
    write_shard(tmp_path / "head.safetensors", {prefix + name: t for name, t in head.items()})
    return tmp_path / "head.safetensors"


def test_a_donor_that_was_saved_in_a_wrapper(corpus, tmp_path):
    vmend.graft(corpus / HEADLESS, renamed_head(corpus, tmp_path, "_orig_mod."), tmp_path / "out")
    assert head_of(tmp_path / "out") == head_of(corpus / DONOR)


def test_refuses_names_that_vllm_would_skip(corpus, tmp_path):
    donor = renamed_head(corpus, tmp_path, "language_model.")
    assert "from mtp.* only" in refusal(corpus / HEADLESS, donor, tmp_path)


def test_stacked_experts(corpus, tmp_path):
    donor = copy_checkpoint(corpus / "qwen35moe-head-bf16", tmp_path / "donor")
    with edit_tensors(donor) as tensors:
        stack_experts(tensors)
    vmend.graft(corpus / MOE, donor, tmp_path / "out")
    assert head_of(tmp_path / "out") == head_of(donor)
    assert open_checkpoint(str(tmp_path / "out")).quantization.excludes("mtp.layers.0.mlp.experts")


@pytest.mark.parametrize("file", ["", "model.safetensors"])
@pytest.mark.parametrize("donor_depth", [1, 2, 3])
def test_an_inline_head_follows_the_last_layer(tmp_path, donor_depth, file):
    model = inline_model(tmp_path / "model", head=False, fp8=True)
    donor = inline_model(tmp_path / "donor", depth=donor_depth)
    vmend.graft(model, donor / file, tmp_path / "out")

    theirs = head_of(donor, f"model.layers.{donor_depth}.")
    moved = {name.replace(f".{donor_depth}.", ".2.", 1): t for name, t in theirs.items()}
    assert read_tensors(tmp_path / "out") == read_tensors(model) | moved
    settings = open_checkpoint(str(tmp_path / "out")).quantization
    assert settings.excludes("model.layers.2.self_attn.q_proj")
    assert not settings.excludes("model.layers.1.self_attn.q_proj")


def test_a_quantized_head_is_no_longer_excluded(tmp_path):
    model = inline_model(tmp_path / "model", head=False, fp8=True)
    with edit_json(model / "config.json") as config:
        config["quantization_config"]["ignored_layers"] = ["model.layers.2.self_attn.o_proj"]
    vmend.graft(model, inline_model(tmp_path / "donor", fp8=True), tmp_path / "out")
    settings = open_checkpoint(str(tmp_path / "out")).quantization
    assert not settings.excludes("model.layers.2.self_attn.o_proj")
    assert settings.excludes("model.layers.2.eh_proj")


@pytest.mark.parametrize("as_file", [False, True])
def test_per_layer_lists_cover_the_head(tmp_path, as_file):
    kinds = ["full_attention", "sliding_attention"] * 3
    step = {"model_type": "step3p5", "depth": 4, "eos_token_id": [1, 2, 3, 4]}
    model = inline_model(
        tmp_path / "model", head=False, layer_types=kinds[:4], limits=[0, 0, 0, 7], **step
    )
    donor = inline_model(tmp_path / "donor", layer_types=kinds[:5], limits=[0, 0, 0, 7, 0], **step)
    result = vmend.graft(model, donor / "model.safetensors" if as_file else donor, tmp_path / "out")
    assert read_json(tmp_path / "out/config.json") == read_json(donor / "config.json")
    assert ("guess" in " ".join(result.repairs[0].notes)) == as_file


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("hidden_size", 512, "hidden size is 512, and the model's is 256"),
        ("vocab_size", 2048, "vocabulary size is 2048, and the model's is 1024"),
        ("num_experts", 8, "number of experts is 8, and the model's is 4"),
        ("model_type", "qwen3_next", "family is qwen3_next, and the model's is qwen3_5_moe"),
    ],
)
def test_refuses_a_donor_with_another_config(corpus, tmp_path, key, value, words):
    donor = copy_checkpoint(corpus / MOE_DONOR, tmp_path / "donor")
    with edit_json(donor / "config.json") as config:
        config["text_config"][key] = value
    assert words in refusal(corpus / MOE, donor, tmp_path)


def widen(tensors):
    for name, tensor in tensors.items():
        tensors[name] = filled("BF16", *(2 * n if n >= 256 else n for n in tensor.shape))


def drop(pattern):
    return lambda tensors: [tensors.pop(n) for n in [*tensors] if re.search(pattern, n)]


def put(name, *shape):
    return lambda tensors: tensors.update({name: filled("BF16", *shape)})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (widen, "hidden size is 512, and the model's is 256"),
        (drop(r"experts\.3\."), "number of experts is 3, and the model's is 4"),
        (lambda tensors: stack_experts(tensors, 2), "number of experts is 2, and the model's is 4"),
        (drop("k_proj"), "incomplete: it lacks mtp.layers.0.self_attn.k_proj"),
        (drop(r"experts\.1\.up_proj"), "it lacks mtp.layers.0.mlp.experts.1.up_proj"),
        (drop(r"mtp\.fc"), "it lacks mtp.fc"),
        (put("mtp.fc.weight", 256, 300), "mtp.fc takes 300 inputs"),
        (put("mtp.layers.0.self_attn.o_proj.weight", 256, 128), "o_proj is [256, 128], and in"),
        (put("mtp.embed_tokens.weight", 999, 256), "vocabulary size is 999"),
    ],
)
def test_refuses_a_bare_head_by_its_shapes(corpus, tmp_path, edit, words):
    donor = copy_checkpoint(corpus / "qwen35moe-head-bf16", tmp_path / "donor")
    with edit_tensors(donor) as tensors:
        edit(tensors)
    assert words in refusal(corpus / MOE, donor / "model-mtp.safetensors", tmp_path)


@pytest.mark.parametrize(
    ("model", "donor", "words"),
    [
        (HEADLESS, "qwen35moe-head-bf16", "number of experts is 4, and the model's is 0"),
        (MOE, "qwen35-head-bf16", "number of experts is 0, and the model's is 4"),
        ("llama-modelopt0.45-fp8", DONOR, "family is qwen3_5, and the model's is llama"),
        ("llama-modelopt0.45-fp8", "qwen35-head-bf16", "is not known to have one"),
        (HEADLESS, "qwen35-modelopt0.45-fp8", "holds no MTP head"),
        ("qwen35-head-bf16", DONOR, "has no config.json"),
    ],
)
def test_refuses_what_does_not_belong_together(corpus, tmp_path, model, donor, words):
    assert words in refusal(corpus / model, corpus / donor, tmp_path)


def test_refuses_a_head_of_another_layout(corpus, tmp_path):
    model = inline_model(tmp_path / "model", head=False)
    assert "stored as mtp.*" in refusal(model, corpus / "qwen35-head-bf16", tmp_path)


def test_refuses_a_head_that_is_quantized_unlike_the_model(tmp_path):
    model = inline_model(tmp_path / "model", head=False)
    donor = inline_model(tmp_path / "donor", fp8=True)
    assert "F8_E4M3 with weight_scale, and the model as unq" in refusal(model, donor, tmp_path)


def test_refuses_a_head_with_other_scale_blocks(tmp_path):
    model = inline_model(tmp_path / "model", head=False, fp8=True)
    donor = inline_model(tmp_path / "donor", fp8=True)
    with edit_tensors(donor) as tensors:
        tensors["model.layers.2.self_attn.o_proj.weight_scale"] = filled("F32", HIDDEN, 1)
    assert "other blocks" in refusal(model, donor, tmp_path)


def test_refuses_damaged_inputs(corpus, tmp_path):
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes((corpus / "qwen35-head-bf16/model-mtp.safetensors").read_bytes()[:-1])
    assert "is damaged" in refusal(corpus / HEADLESS, cut, tmp_path)
    lost = refusal(corpus / "indexed-shard-missing", corpus / DONOR, tmp_path)
    assert "model-00003-of-00005.safetensors is missing" in lost


def test_a_dry_run_prints_the_true_plan_and_writes_nothing(corpus, tmp_path):
    words = ("graft", corpus / HEADLESS, "--head-from", corpus / DONOR, "-o", tmp_path / "a/out")
    shown, planned = run_vmend(*words, "--dry-run"), run_vmend(*words, "--dry-run", "--json")
    assert not [*tmp_path.iterdir()]
    assert shown.returncode == 0
    assert '+      "mtp.fc",' in shown.stdout and "Would write 1.4 MiB" in shown.stdout

    plan, done = json.loads(planned.stdout), json.loads(run_vmend(*words, "--json").stdout)
    assert (plan["status"], done["status"], done["schema"]) == ("planned", "written", 1)
    assert all(plan[key] == done[key] for key in ("repairs", "diff", "bytes_written"))
    sizes = {file["name"]: file["size"] for file in plan["files"]}
    assert sizes == {name: (tmp_path / "a/out" / name).stat().st_size for name in sizes}


LOAD = """
import sys, torch, transformers
model, info = transformers.AutoModelForImageTextToText.from_pretrained(
    sys.argv[1], output_loading_info=True
)
assert not info["missing_keys"] and not info["mismatched_keys"], info
print(model.lm_head.weight.view(-1).view(torch.uint8).numpy().tobytes().hex()[:64])
"""


def test_transformers_loads_a_grafted_model(corpus, tmp_path, engine):
    model = copy_checkpoint(corpus / DONOR, tmp_path / "model")
    trunk = {n: t for n, t in read_tensors(model).items() if not n.startswith("mtp.")}
    write_shard(model / "model.safetensors", trunk)
    vmend.graft(model, corpus / "qwen35-head-bf16", tmp_path / "out")

    command = [engine("0.24.0").python, "-c", LOAD, tmp_path / "out"]
    loaded = subprocess.run(command, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    assert loaded.stdout.split()[-1] == trunk["lm_head.weight"].data[:32].hex()
