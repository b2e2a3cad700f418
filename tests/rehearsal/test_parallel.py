"""Tensor, pipeline, data and expert parallelism, one rank at a time."""

import pytest
from checkpoints import copy_checkpoint, edit_tensors
from rehearsing import assert_healthy, errors, run

MOE = "qwen3moe-llmcompressor0.15-fp8dyn"


@pytest.mark.parametrize(
    ("model", "flags", "ranks"),
    [
        ("llama-modelopt0.49-fp8", ["-tp", "2"], 2),
        ("llama-base-bf16", ["-tp", "2", "-pp", "2"], 4),
        (MOE, ["-tp", "2", "--enable-expert-parallel"], 2),
        (MOE, ["-dp", "2", "--enable-expert-parallel"], 2),
    ],
)
def test_a_healthy_model_splits_cleanly(either, corpus, model, flags, ranks):
    report = run(either, corpus / model, *flags)

    assert_healthy(report)
    assert [each.rank for each in report.ranks] == list(range(ranks))
    assert [each.message for each in report.findings if each.severity != "note"] == []


def test_each_rank_holds_its_share_of_the_weights(oldest, corpus):
    model = corpus / "llama-base-bf16"
    (whole,) = run(oldest, model).ranks

    halves = run(oldest, model, "-tp", "2").ranks

    stored = (model / "model.safetensors").stat().st_size
    assert whole.weight_bytes == pytest.approx(stored, rel=0.01)
    assert [each.weight_bytes for each in halves] == pytest.approx([stored / 2] * 2, rel=0.01)
    assert whole.card_bytes == 85_017_493_504


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["-pp", "2"], "model.layers.1.input_layernorm.weight"),
        (["-tp", "4", "--enable-expert-parallel"], "model.layers.0.mlp.experts.2.up_proj.weight"),
    ],
)
def test_a_fault_that_only_a_later_rank_meets(either, corpus, tmp_path, flags, name):
    model = copy_checkpoint(corpus / "qwen3moe-base-bf16", tmp_path / "model")
    with edit_tensors(model) as tensors:
        del tensors[name]

    assert [error.tensors for error in run(either, model, *flags).errors] == [(name,)]


def test_a_split_that_cuts_a_block_names_the_sizes_that_work(either, corpus):
    # 384 columns in groups of 128 split only by 3.
    report = run(either, corpus / "llama-llmcompressor0.15-w4a16", "-tp", "2")

    assert (report.verdict, errors(report)) == ("crashes", ["split-cuts-block"])
    assert report.errors[0].fault == "flag"
    assert report.errors[0].remedies[0].description.endswith(": 1")


def test_a_split_that_the_heads_do_not_allow(oldest, corpus):
    report = run(oldest, corpus / "llama-base-bf16", "-tp", "3")

    assert errors(report) == ["flags-rejected"]
    assert report.errors[0].remedies[0].description.endswith(": 1, 2, 4")
