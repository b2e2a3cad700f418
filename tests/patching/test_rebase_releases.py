"""`patch rebase` from the official 0.24.0 to the official 0.35.0."""

import json

import pytest
from rehearsing import MTP
from trees import diff, replacing

import vmend
from vmend.cli import main
from vmend.patching import judge, load_patches
from vmend.patching.diffing import diff_of_stack

HEAD = "model_executor/models/qwen3_5_mtp.py"


@pytest.fixture
def rebase(engine, tmp_path, capsys):
    def run(text):
        (tmp_path / "p.patch").write_text(text)
        releases = ["--from", "0.24.0", "--vllm", "0.35.0"]
        main(["patch", "rebase", str(tmp_path / "p.patch"), *releases, "-o", str(out), "--json"])
        return json.loads(capsys.readouterr().out)

    out = tmp_path / "out"
    return run


def results(patch, engine):
    [status] = judge(load_patches([patch]), engine("0.35.0").package)
    return {path: change.after for path, change in status.changes.items()}


def test_a_patch_follows_qwen_3_5_to_where_a_gpu_runs_it(rebase, engine, corpus, tmp_path):
    """0.35.0 still has the old file, but imports it on no GPU."""
    line = "        self.vocab_size = config.vocab_size\n"
    stop = '        raise ValueError("the patch is in force")\n'
    document = rebase(replacing(engine("0.24.0").package, HEAD, line, line + stop))
    assert document["state"] == "carried"
    assert {f"vllm/{HEAD}", "vllm/models/qwen3_5/nvidia/mtp.py"} <= set(document["files"])

    model, patches = corpus / "qwen35-base-bf16", [tmp_path / "out"]
    report = vmend.check(model, MTP, vllm="0.35.0", gpu="h100", patches=patches)
    assert "the patch is in force" in json.dumps(report.to_dict()["findings"])


def test_a_name_that_the_new_home_lacks_is_named(rebase, engine):
    line = "        self.vocab_size = config.vocab_size\n"
    added = "        print(default_weight_loader)\n"
    document = rebase(replacing(engine("0.24.0").package, HEAD, line, line + added))
    assert document["state"] == "suspect"
    assert "`default_weight_loader`" in document["problems"][0]["message"]


@pytest.mark.parametrize("name", ["draft-head-precision", "placeholder-quant-method"])
def test_a_merge_agrees_with_the_catalogue_s_own_variants(rebase, engine, tmp_path, name):
    """Each file of the entry, as a plain diff for 0.24.0, is carried as the entry has it."""
    [status] = judge(load_patches([name]), engine("0.24.0").package)
    document = rebase(diff_of_stack([status]).decode())
    wanted = results(name, engine)
    if document["state"] == "carried":
        assert results(tmp_path / "out", engine) == wanted
        return
    disputed = {problem["path"] for problem in document["problems"]}
    merged = tmp_path / "out/unfinished/p/merged"
    agreed = {path for path in wanted if f"vllm/{path}" not in disputed}
    assert agreed and all((merged / "vllm" / p).read_bytes() == wanted[p] for p in agreed)


def test_vllm_s_own_fix_is_upstream(rebase, engine):
    path = "model_executor/layers/quantization/base_config.py"
    texts = ((engine(release).package / path).read_text() for release in ("0.24.0", "0.35.0"))
    assert rebase(diff(path, *texts))["state"] == "upstream"
