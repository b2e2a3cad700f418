"""A ModelOpt Llama whose lm_head is its embedding matrix."""

from checkpoints import copy_checkpoint, edit_json, edit_tensors
from file_rules import subject

from vmend.catalog.entries import candidates
from vmend.catalog.quantized_tied_embeddings import needed


def tie(corpus, folder):
    model = copy_checkpoint(corpus / "llama-modelopt0.49-fp8", folder / "tied")
    with edit_tensors(model) as tensors:
        del tensors["lm_head.weight"]
    with edit_json(model / "config.json") as config:
        config["tie_word_embeddings"] = True
    return model


def test_the_model_is_built(stock, mended, corpus, tmp_path):
    model = tie(corpus, tmp_path)
    before, after = stock("0.24.0", model), mended("0.24.0", model)
    assert (before.verdict, before.stages["build"]) == ("crashes", "failed")
    worth_trying = candidates(before.findings, subject(model))
    assert worth_trying == ["quantized-tied-embeddings"]
    assert (after.verdict, after.complete) == ("ok", True)


def test_later_releases_have_the_fix(stock, corpus, tmp_path):
    assert stock("0.35.0", tie(corpus, tmp_path)).verdict == "ok"


def test_only_a_tied_model_needs_it(corpus, tmp_path):
    assert needed(subject(tie(corpus, tmp_path)))
    assert not needed(subject(corpus / "llama-modelopt0.49-fp8"))
