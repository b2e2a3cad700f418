"""What a report says of the faults that started the project, on the oldest and newest release."""

import hashlib

from huggingface_hub import snapshot_download
from rehearsing import MTP, assert_healthy, errors, run, text_of

HEAD = [
    *(f"mtp.layers.0.mlp.{name}_proj.weight" for name in ("down", "gate", "up")),
    *(f"mtp.layers.0.self_attn.{name}_proj.weight" for name in "koqv"),
]


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def test_a_head_listed_under_the_wrong_key(either, corpus):
    model = corpus / "head-under-wrong-key"
    before = digests(model)

    report = run(either, model, *MTP)

    (error,) = report.errors
    assert (report.verdict, error.code, error.role) == ("crashes", "precision-mismatch", "drafter")
    assert sorted(error.tensors) == HEAD
    assert "`exclude_modules`" in text_of(error) and "`ignore`" in text_of(error)
    assert error.expected.startswith("U8") and error.found.startswith("BF16")
    assert error.remedies[0].command[:3] == ("vmend", "fix", str(model))
    assert (report.stages["load"], report.stages["forward"]) == ("failed", "skipped")
    assert not report.complete
    assert digests(model) == before


def test_a_dropped_head_is_one_finding_and_matters_only_with_mtp(either, corpus):
    model = corpus / "qwen35-modelopt0.45-nvfp4"

    with_mtp = run(either, model, *MTP)

    assert [each.code for each in with_mtp.findings if each.code != "advisory"] == ["head-missing"]
    assert len(with_mtp.errors[0].tensors) == 15
    assert_healthy(run(either, model))


def test_a_pooling_model_dies_on_its_placeholder(either, corpus):
    report = run(either, corpus / "qwen3emb-modelopt0.49-fp8", "--runner", "pooling")

    assert (report.verdict, errors(report)) == ("crashes", ["pooling-placeholder"])
    assert "`lm_head`" in report.errors[0].message and "placeholder" in report.errors[0].message
    assert report.errors[0].fault == "vllm"


def test_a_snapshot_in_the_hub_cache(either):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    snapshot = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)

    assert_healthy(run(either, snapshot))


def test_a_hub_id_is_rehearsed_from_its_headers(oldest):
    for model in ("cross-encoder/ms-marco-MiniLM-L6-v2", "openai/whisper-tiny"):
        assert_healthy(run(oldest, model))


def test_a_missing_package_comes_with_its_command(oldest, corpus):
    (error,) = run(oldest, corpus / "llama-quark0.13-mxfp4").errors

    assert (error.code, error.fault) == ("package-missing", "environment")
    assert error.remedies[0].command[-1] == "amd-quark"
