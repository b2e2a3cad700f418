"""The file rules whose answer depends on the release, each with a sound case beside the fault."""

import json

import pytest
from checkpoints import copy_checkpoint, edit_json, edit_tensors, filled, write_json, write_shard
from fault_cases import build
from rehearsing import drafter

import vmend
from vmend.errors import InputError

OLD, NEW = "0.24.0", "0.35.0"
NEW_TYPES = {
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling.Pooling",
    "Dense": "sentence_transformers.base.modules.dense.Dense",
}


@pytest.fixture
def case(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # `fix` then finds no vLLM
    return lambda name: (tmp_path / name, build(name, corpus, tmp_path))


def check(model, args=(), vllm=None, gpu="h100"):
    report = vmend.check(model, args, vllm=vllm, gpu=gpu, static=True)
    return [finding for finding in report.findings if finding.code != "head-missing"]


def summary(*args, **options):
    return [f"{each.severity} {each.code}" for each in check(*args, **options)]


def releases_named(findings):
    return [remedy.release for each in findings for remedy in each.remedies if remedy.release]


@pytest.mark.parametrize(
    ("name", "on_the_oldest", "on_an_unknown", "cure"),
    [
        ("tied-but-own-head", "error lm-head-ignored", ["warning lm-head-ignored"], "0.29.0"),
        ("embedder-mode-as-string", "error pooling-unset", ["warning pooling-unset"], "0.30.0"),
        ("eagle3-short-context", "warning drafter-context", ["warning drafter-context"], "0.27.1"),
        ("tokenizer-cuts-input", "warning bad-tokenizer", ["warning bad-tokenizer"], "0.29.0"),
        ("csf-scales", "error config-rejected", [], "0.34.0"),
        ("mxfp6-weights", "error config-rejected", [], "0.35.0"),
        ("old-modelopt-side-file", "error config-rejected", [], "0.26.0"),
        ("nvfp4-weights-only", "error scale-missing", [], "0.29.0"),
    ],
)
def test_a_fault_lasts_until_the_release_that_cures_it(
    case, name, on_the_oldest, on_an_unknown, cure
):
    model, args = case(name)

    assert summary(model, args, OLD, "b200") == [on_the_oldest]
    assert releases_named(check(model, args, OLD, "b200")) == [cure]
    assert summary(model, args, cure, "b200") == []
    assert summary(model, args, None, "b200") == on_an_unknown


@pytest.mark.parametrize(
    "name",
    ["tied-with-equal-head", "embedder-whole", "speculator-as-model", "unknown-tokenizer-class"],
)
def test_sound_files_are_left_alone(case, name):
    assert summary(*case(name), OLD) == []


def test_csf_scales_pass_the_scan_of_values(case):
    report = vmend.check(case("csf-scales")[0], static=True, deep=True, vllm=NEW)
    assert report.errors == ()


@pytest.mark.parametrize(
    ("export", "change"),
    [
        ("llama-llmcompressor0.15-w4a16", {"format": "ternary-pack-quantized"}),
        ("llama-modelopt0.45-nvfp4", {"quant_algo": "NVFP3"}),
        ("llama-modelopt0.45-nvfp4", {"weight_scale_encoding": "zip"}),
    ],
)
def test_an_unknown_format_is_said_to_be_so(corpus, tmp_path, export, change):
    model = copy_checkpoint(corpus / export, tmp_path / "model")
    with edit_json(model / "config.json") as config, edit_tensors(model) as tensors:
        config["quantization_config"].update(change)
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}.packed"] = tensors.pop(name)

    [note] = check(model)

    assert (note.code, note.severity) == ("unknown-format", "note")
    assert next(iter(change.values())) in note.message


def test_a_text_model_may_keep_its_tokenizers_limit(case):
    model, _ = case("tied-with-equal-head")
    with edit_json(model / "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"direction": "Right", "max_length": 512}
    assert summary(model, vllm=OLD) == []


def test_the_limit_goes_from_both_of_the_tokenizers_files(case, tmp_path):
    model, _ = case("tokenizer-cuts-input")
    with edit_json(model / "tokenizer_config.json") as config:
        config.update(max_length=512, stride=0)
    before = json.loads((model / "tokenizer.json").read_text())

    vmend.fix(model, tmp_path / "out")

    assert json.loads((tmp_path / "out/tokenizer.json").read_text()) == before | {
        "truncation": None
    }
    left = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert config.keys() - left.keys() == {"max_length", "stride"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"pooling_mode_max_tokens": True}, "cannot pool by max_tokens"),
        ({"pooling_mode": "weightedmean"}, "cannot pool by weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "joins cls and mean"),
    ],
)
def test_a_way_to_pool_that_vllm_lacks(case, settings, said):
    model, _ = case("embedder-whole")
    write_json(model / "1_Pooling/config.json", settings)

    [error] = check(model, vllm=NEW)

    assert said in error.message
    assert summary(model, ["--pooler-config", '{"pooling_type":"MEAN"}'], NEW) == []


def test_a_projection_without_weights(case):
    model, _ = case("embedder-whole")
    (model / "2_Dense/model.safetensors").rename(model / "2_Dense/pytorch_model.bin")
    assert summary(model, vllm=NEW) == []

    (model / "2_Dense/pytorch_model.bin").unlink()
    assert "2_Dense/model.safetensors" in check(model, vllm=NEW)[0].message


def test_newer_names_in_modules_json(case, tmp_path):
    model, _ = case("embedder-whole")
    with edit_json(model / "modules.json") as modules:
        for each in modules:
            each["type"] = NEW_TYPES.get(each["type"].rpartition(".")[2], each["type"])
    write_json(model / "1_Pooling/config.json", {"pooling_mode": "cls"})
    assert (summary(model, vllm=OLD), summary(model, vllm=NEW)) == (["error pooling-unset"], [])

    vmend.fix(model, tmp_path / "out")

    assert summary(tmp_path / "out", vllm=OLD) == []
    written = json.loads((tmp_path / "out/1_Pooling/config.json").read_text())
    assert written == {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}


def test_a_reranker_needs_its_tokens_or_a_score_layer(case):
    model, args = case("reranker-without-score")
    [error] = check(model, args)
    [(flag, value)] = error.remedies[0].flags

    assert summary(model, [*args, f"--{flag}", value]) == []
    with edit_tensors(model) as tensors:
        tensors["score.weight"] = filled("BF16", 1, 256)
    assert summary(model, args) == []


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("eagle3-narrower", ("hidden_size 256", "hidden_size 128")),
        ("dflash-taps-absent-layer", ("ids up to 3", "[1, 9]")),
        ("drafter-padded-differently", ("vocab_size 1024", "vocab_size 1152")),
    ],
)
def test_a_drafter_that_does_not_fit_has_both_values_named(case, name, values):
    [error] = check(*case(name), NEW)
    assert (error.role, error.expected, error.found) == ("drafter", *values)


@pytest.mark.parametrize("length", ["1024", "1K", "1k"])
def test_a_short_drafter_does_for_short_requests(case, length):
    model, args = case("eagle3-short-context")
    assert summary(model, [*args, "--max-model-len", length], OLD) == []


def test_a_speculator_whose_target_is_gone(case, tmp_path):
    model, _ = case("speculator-as-model")
    (tmp_path / "speculator-as-model-target").rename(tmp_path / "moved")

    with pytest.raises(InputError, match=r"is a drafter.*no such file"):
        check(model)


def test_a_subfolder_named_like_the_method_holds_the_drafter(case):
    model, _ = case("drafter-inside-target")
    (model / "draft").rename(model / "dflash")
    args = ["-sc", '{"method":"dflash","num_speculative_tokens":3}']

    assert summary(model, args, NEW) == ["error weights-missing"]
    with pytest.raises(InputError, match=r"no draft/config\.json"):
        check(model, ["-sc", '{"method":"dflash","subfolder":"draft"}'], NEW)


def test_dspark_needs_weights_from_somewhere(corpus):
    target, own = corpus / "dflash-target", ["-sc", '{"method":"dspark"}']

    [error] = vmend.check(target, own, static=True).errors

    assert (error.code, error.fault) == ("head-missing", "flag")
    assert summary(target, drafter("dspark", corpus / "dflash-bf16"), NEW) == []


def test_mistral_files_in_a_subfolder(case):
    model, _ = case("tied-with-equal-head")
    (model / "original").mkdir()
    write_shard(model / "original/consolidated.safetensors", {"w": filled("BF16", 2)})

    [error] = check(model)

    assert error.remedies[0].flags == (("load-format", "safetensors"),)
    assert summary(model, ["--load-format", "safetensors"]) == []


def test_a_config_file_counts_only_as_a_word_of_its_own(case):
    model, [flag] = case("yaml-after-equals-sign")

    assert summary(model, [flag]) == ["warning flag-ignored"]
    assert vmend.check(model, flag.split("="), static=True).errors[0].code == "head-missing"
