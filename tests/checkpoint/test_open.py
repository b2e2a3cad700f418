"""Opening a folder: which files vLLM reads, and one clear line for what cannot be opened."""

import os
import re

import pytest
from checkpoints import (
    INDEX,
    copy_checkpoint,
    filled,
    read_tensors,
    write_checkpoint,
    write_json,
    write_shard,
)

from vmend.checkpoint import open_checkpoint
from vmend.checkpoint.sparse_copy import local_folder
from vmend.errors import InputError


@pytest.fixture
def model(corpus, tmp_path):
    return copy_checkpoint(corpus / "qwen35-modelopt0.49-nvfp4-sharded", tmp_path / "mon modèle")


def test_every_tensor_streams_its_own_bytes(model):
    checkpoint = open_checkpoint(model.name, base=model.parent)
    found = {
        name: (tensor.dtype, tensor.shape, b"".join(checkpoint.stream(tensor)))
        for name, tensor in checkpoint.tensors.items()
    }
    assert found == read_tensors(model)
    assert local_folder(checkpoint, model / "unused") == model


def test_one_file_opens_without_its_neighbours(model):
    checkpoint = open_checkpoint(str(model / "model-00002-of-00005.safetensors"))
    assert checkpoint.files == [*checkpoint.shards] == ["model-00002-of-00005.safetensors"]
    assert checkpoint.config == {}


def test_a_snapshot_of_links_to_blobs_opens(model, tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for path in model.iterdir():
        (snapshot / path.name).symlink_to(f"../../{model.name}/{path.name}")
    assert open_checkpoint(str(snapshot)).tensors == open_checkpoint(str(model)).tensors


def test_only_the_files_that_vllm_reads_give_tensors(model):
    before = open_checkpoint(str(model)).tensors
    (model / "original").mkdir()
    for name in ("extra.safetensors", "._model.safetensors", "original/model.safetensors"):
        write_shard(model / name, {"extra": filled("BF16", 2)})
    os.mkfifo(model / "pipe.safetensors")
    assert open_checkpoint(str(model)).tensors == before
    (model / INDEX).unlink()
    assert open_checkpoint(str(model)).tensors.keys() - before.keys() == {"extra"}


def test_mistrals_file_wins_unless_the_load_format_says_otherwise(model):
    write_shard(model / "consolidated.safetensors", {"output.weight": filled("BF16", 2, 2)})
    assert [*open_checkpoint(str(model)).tensors] == ["output.weight"]
    assert "output.weight" not in open_checkpoint(str(model), load_format="hf").tensors


def test_the_last_copy_in_natural_order_wins(tmp_path):
    for number in (9, 10):
        write_shard(tmp_path / f"part{number}.safetensors", {"w": filled("U8", number)})
    assert open_checkpoint(str(tmp_path)).tensors["w"].file == "part10.safetensors"


@pytest.mark.parametrize(
    ("encode", "flaw"),
    [
        (lambda text: text.replace("\n", "\r\n").encode(), None),
        (lambda text: text.encode("utf-8-sig"), "BOM"),
        (lambda text: text.encode("utf-16"), "BOM"),
    ],
)
def test_a_config_with_a_byte_order_mark_is_read_and_its_flaw_is_kept(model, encode, flaw):
    (model / "config.json").write_bytes(encode('{\n"_name_or_path": "modèle"\n}'))
    checkpoint = open_checkpoint(str(model))
    assert checkpoint.config == {"_name_or_path": "modèle"}
    assert (
        flaw in checkpoint.encoding_flaws["config.json"].description
        if flaw
        else not checkpoint.encoding_flaws
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"a": 1,}', "config.json is not valid JSON: .* line 1"),
        ("config.json", "", "config.json is not valid JSON: it is empty"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"a":' * 65 + "1" + "}" * 65, "more than 64 levels"),
        ("config.json", "[" * 500_000, "more than 64 levels"),
        ("hf_quant_config.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (INDEX, '{"weight_map": {"w": 1}}', "must have a `weight_map`"),
        (INDEX, '{"weight_map": {"w": "/etc/a.safetensors"}}', "points outside its folder"),
        (INDEX, '{"weight_map": {"w": "a/../../b.safetensors"}}', "points outside its folder"),
    ],
    ids=lambda value: value[:20],
)
def test_unreadable_json_is_one_line(model, file, content, message):
    (model / file).write_text(content)
    with pytest.raises(InputError, match=message) as caught:
        open_checkpoint(str(model))
    assert "\n" not in str(caught.value)


def test_a_config_at_the_depth_limit_is_read(model):
    (model / "config.json").write_text('{"b": [], "a":' * 63 + "{}" + "}" * 63)
    assert "a" in open_checkpoint(str(model)).config


def test_an_oversized_config_is_refused_unread(model):
    os.truncate(model / "config.json", 1 << 30)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        open_checkpoint(str(model))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./absent", "no such file or folder"),
        ("a/b/c", "no such file or folder"),
        ("absent.safetensors", "no such file or folder"),
        ("./nul\0", "no such file or folder"),
        ("", "empty"),
        ("notes.json", "give the checkpoint's folder"),
        (".", "no config.json and no weights; inside it, try checkpoint-500/"),
        ("./checkpoint-50", "did you mean 'checkpoint-500'?"),
        ("https://huggingface.co/org/model/tree/main", "give the Hub id, org/model"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, name, message):
    write_json(tmp_path / "notes.json", {})
    write_checkpoint(tmp_path / "checkpoint-500", {}, {})
    with pytest.raises(InputError, match=re.escape(message)):
        open_checkpoint(name, base=tmp_path)
