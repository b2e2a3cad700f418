"""Heads of each family and exclusions of each format, confirmed by the official releases."""

import pytest
from checkpoints import copy_checkpoint, edit_json, read_tensors
from head_families import DEPTH, FORMATS, family, quantize, settings, write_model
from repairs import DONOR, MTP, RELEASES, assert_sound, read_json

import vmend
from vmend.deployment import Deployment
from vmend.verbs.fix import fix_with


@pytest.fixture(scope="module", params=RELEASES)
def vllm(request, checker):
    return checker(request.param)


def errors(report):
    return [(error.message, error.notes) for error in report.errors]


def kinds(result):
    return sorted(repair.kind for repair in result.repairs)


def quantized(folder, corpus, config, tensors, method, *, also_excluded=(), as_it_is=()):
    stored, plain = quantize(tensors, method)
    block = settings(method, [*plain, *also_excluded])
    return write_model(
        folder, corpus, config | {"quantization_config": block}, stored | dict(as_it_is)
    )


@pytest.mark.parametrize(
    ("name", "method", "donor_is"),
    [
        ("qwen3_5", "quark", "16-bit"),
        ("qwen3_5_moe", "gptq", "16-bit"),
        ("qwen3_5_moe", "auto-round", "16-bit"),
        ("qwen3_5_moe", "fp8", "quantized"),
        ("deepseek_v3", "modelopt", "16-bit"),
        ("deepseek_v3", "fp8", "quantized"),
        ("glm4_moe", "compressed-tensors", "16-bit"),
        ("glm4_moe", "awq", "16-bit"),
        ("step3p5", "fp8", "16-bit"),
        ("mimo", "compressed-tensors", "16-bit"),
        ("ernie4_5_moe", "modelopt", "16-bit"),
    ],
)
def test_a_graft_alone_is_enough(vllm, corpus, tmp_path, name, method, donor_is):
    config, trunk, head = family(name, corpus)
    if donor_is == "quantized":
        donor = quantized(tmp_path / "donor", corpus, config, trunk | head, method)
        head, _ = quantize(head, method)
    else:
        donor = write_model(tmp_path / "donor", corpus, config, trunk | head)
    model = quantized(tmp_path / "model", corpus, as_exported(config), trunk, method)

    vmend.graft(model, donor, tmp_path / "out")

    report = vllm.check(Deployment(str(tmp_path / "out"), MTP))
    assert (errors(report), report.verdict) == ([], "ok")
    assert read_tensors(tmp_path / "out") == read_tensors(model) | head
    assert_sound(tmp_path / "out")


def as_exported(config):
    """Per-layer lists end with the model's own layers."""
    return {key: each[:DEPTH] if isinstance(each, list) else each for key, each in config.items()}


@pytest.mark.parametrize("method", FORMATS)
def test_exclusions_are_added_and_removed(vllm, corpus, tmp_path, method):
    """The head is stored in 16 bits and not excluded; one quantized layer is excluded."""
    config, trunk, head = family("mimo", corpus)
    wrong = ["model.layers.1.mlp.down_proj"]
    model = quantized(
        tmp_path / "model", corpus, config, trunk, method, also_excluded=wrong, as_it_is=head
    )
    if method == "gptq":
        with edit_json(model / "config.json") as edited:
            allowed = {"modules_in_block_to_quantize": [["self_attn", "mlp"]]}
            edited["quantization_config"] |= {"dynamic": {f"-:{wrong[0]}": {}}, **allowed}

    result = fix_with(vllm, Deployment(str(model), MTP), tmp_path / "out")

    assert (errors(result.report), result.verdict) == ([], "ok")
    assert "include" in kinds(result)
    assert [file.name for file in result.files if file.action == "written"] == ["config.json"]


@pytest.mark.parametrize("place", ["side file", "mixed precision"])
def test_modelopt_settings_in_the_side_file(vllm, corpus, tmp_path, place):
    model = copy_checkpoint(corpus / "bf16-head-on-fp8", tmp_path / "model")
    scales = (name for name in read_tensors(model) if name.endswith(".weight_scale"))
    layers = {name.rpartition(".")[0]: {"quant_algo": "FP8"} for name in scales}
    with edit_json(model / "config.json") as config:
        block = config.pop("quantization_config")
        if place == "mixed precision":
            mixed = {"quant_algo": "MIXED_PRECISION"}
            config["quantization_config"] = block | mixed
            with edit_json(model / "hf_quant_config.json") as side:
                layers["mtp.layers.0.mlp.down_proj"] = {"quant_algo": "FP8"}
                side["quantization"] |= {**mixed, "quantized_layers": layers}

    result = fix_with(vllm, Deployment(str(model), MTP), tmp_path / "out")

    assert (kinds(result), errors(result.report), result.verdict) == (["exclude"], [], "ok")
    after = read_json(tmp_path / "out/config.json")
    assert ("quantization_config" in after) == (place == "mixed precision")


def test_a_stored_head_is_declared_again(vllm, corpus, tmp_path):
    model = copy_checkpoint(corpus / DONOR, tmp_path / "model")
    with edit_json(model / "config.json") as config:
        config["text_config"]["mtp_num_hidden_layers"] = 0
    result = fix_with(vllm, Deployment(str(model), MTP), tmp_path / "out")
    assert (kinds(result), result.verdict) == (["declare-head"], "ok")


def test_a_donor_lends_the_per_layer_values_of_a_stored_head(vllm, corpus, tmp_path):
    config, trunk, head = family("step3p5", corpus)
    donor = write_model(tmp_path / "donor", corpus, config, trunk | head)
    model = write_model(tmp_path / "model", corpus, as_exported(config), trunk | head)
    result = fix_with(vllm, Deployment(str(model), MTP), tmp_path / "out", head_from=donor)
    assert (kinds(result), result.verdict) == (["declare-head"], "ok")
    assert read_json(tmp_path / "out/config.json") == config
