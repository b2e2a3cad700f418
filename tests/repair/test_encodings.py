"""A file that is not plain UTF-8 is rewritten only if its byte order mark says what it holds."""

import json

import pytest
from checkpoints import copy_checkpoint
from repairs import MTP, read_json

import vmend

NAME = "通义千问"


def saved_as(encoding, source, tmp_path):
    model = copy_checkpoint(source, tmp_path / "model")
    text = json.dumps(
        {**read_json(model / "config.json"), "_name_or_path": NAME}, ensure_ascii=False
    )
    (model / "config.json").write_bytes(text.encode(encoding))
    return model


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_with_a_mark_is_saved_as_utf_8(corpus, tmp_path, encoding):
    result = vmend.fix(saved_as(encoding, corpus / "llama-base-bf16", tmp_path), tmp_path / "out")

    assert [repair.kind for repair in result.repairs] == ["reencode"]
    assert read_json(tmp_path / "out/config.json")["_name_or_path"] == NAME


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le"])
def test_a_file_without_one_gets_a_message_and_keeps_its_bytes(corpus, tmp_path, encoding):
    model = saved_as(encoding, corpus / "head-under-wrong-key", tmp_path)

    result = vmend.fix(model, tmp_path / "out", MTP)

    assert (result.repairs, result.verdict) == ((), "crashes")
    assert "not UTF-8" in result.findings[0].message and not result.findings[0].remedies
    assert "corrupt its text" in result.findings[1].notes[-1]
    assert (tmp_path / "out/config.json").read_bytes() == (model / "config.json").read_bytes()


def test_graft_does_not_rewrite_such_a_file(corpus, tmp_path):
    model = saved_as("gbk", corpus / "qwen35-modelopt0.45-nvfp4", tmp_path)

    with pytest.raises(vmend.VmendError, match="not UTF-8"):
        vmend.graft(model, corpus / "qwen35-base-bf16", tmp_path / "out")
