"""An FP8 Llama whose MLP is 388 wide, so that its fused gate and up have 776 rows."""

from checkpoints import copy_checkpoint, edit_json, edit_tensors, filled
from file_rules import subject

from vmend.catalog.entries import candidates, needed


def with_odd_mlp(corpus, folder):
    model = copy_checkpoint(corpus / "llama-llmcompressor0.15-fp8dyn", folder / "model")
    with edit_tensors(model) as tensors, edit_json(model / "config.json") as config:
        config["intermediate_size"] = 388
        for name, (dtype, shape, _) in tensors.items():
            if 384 in shape:
                tensors[name] = filled(dtype, *(388 if size == 384 else size for size in shape))
    return model


def test_a_padded_layer_gets_through_post_processing(stock, mended, corpus, tmp_path):
    model = with_odd_mlp(corpus, tmp_path)
    before, after = stock("0.24.0", model), mended("0.24.0", model)
    assert (before.verdict, before.stages["post-process"]) == ("crashes", "failed")

    assert candidates(before.findings, subject(model)) == ["fp8-padded-scale"]
    assert needed(subject(model)) == ["fp8-padded-scale"]
    assert (after.verdict, after.complete) == ("ok", True)


def test_later_releases_do_not_raise(stock, corpus, tmp_path):
    assert stock("0.35.0", with_odd_mlp(corpus, tmp_path)).verdict == "ok"
