"""A Quark export whose experts were left in BF16."""

import pytest
from checkpoints import copy_checkpoint, edit_json, edit_tensors, read_tensors
from file_rules import subject

from vmend.catalog.entries import candidates


def with_plain_experts(corpus, folder, listing):
    model = copy_checkpoint(corpus / "qwen3moe-quark0.13-mxfp4", folder / "model")
    plain = {n: t for n, t in read_tensors(corpus / "qwen3moe-base-bf16").items() if "experts" in n}
    with edit_tensors(model) as tensors:
        for name in [name for name in tensors if "experts" in name]:
            del tensors[name]
        tensors |= plain
    each = [name.removesuffix(".weight") for name in plain]
    with edit_json(model / "config.json") as config:
        config["quantization_config"]["exclude"] += each if listing == "each" else [listing]
    return model


@pytest.mark.parametrize("listing", [r"re:.*\.experts$", "each"])
def test_excluded_experts_are_built_unquantized(stock, mended, corpus, tmp_path, listing):
    model = with_plain_experts(corpus, tmp_path, listing)
    before, after = stock("0.24.0", model), mended("0.24.0", model)
    assert before.verdict == "crashes" and before.stages["load"] != "passed"
    worth_trying = candidates(before.findings, subject(model))
    assert worth_trying == ["quark-excluded-experts"]
    assert after.stages["load"] == "passed"
    # The attention is still MXFP4, whose forward pass needs the amd-quark package.
    assert {error.code for error in after.errors} <= {"package-missing"}


def test_later_releases_have_the_fix(stock, corpus, tmp_path):
    assert stock("0.35.0", with_plain_experts(corpus, tmp_path, "each")).stages["load"] == "passed"
