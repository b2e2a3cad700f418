"""Unedited ModelOpt exports of an encoder, served with the pooling runner."""

import pytest


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
@pytest.mark.parametrize("export", ["qwen3emb-modelopt0.49-fp8", "qwen3emb-modelopt0.49-nvfp4"])
def test_an_encoder_gets_through_post_processing(stock, mended, corpus, release, export):
    deployment = release, corpus / export, "--runner", "pooling"
    before, after = stock(*deployment), mended(*deployment)
    assert (before.verdict, before.stages["post-process"]) == ("crashes", "failed")
    assert [error.code for error in before.errors] == ["pooling-placeholder"]
    assert (after.verdict, after.complete) == ("ok", True)
