"""Configs of any shape: damaged at random, and as published."""

import copy
import json
import os
import random
import re
from pathlib import Path

import pytest
from checkpoints import filled, write_checkpoint, write_json
from file_rules import MTP, findings
from quant_formats import BLOCKS, MODULES, block_with

from vmend.checkpoint import open_checkpoint
from vmend.errors import VmendError
from vmend.knowledge.layers import Layer
from vmend.rules.files.exclusions import explain_precision

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    10**30,
    1.5,
    "",
    "*",
    "[",
    "re:(",
    "é\n",
    [],
    {},
    [[]],
    [1],
    {"a": 1},
]
EXTRAS = {
    "quantized_layers": {MODULES[0]: {"quant_algo": "FP8"}},
    "modules_in_block_to_quantize": [["mlp"]],
    "block_name_to_quantize": "model.layers",
    "exclude_modules": ["mtp*"],
}


def damage(rng, document):
    holder = document
    while True:
        key = rng.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], dict | list) and rng.random() < 0.85):
            break
        holder = holder[key]
    holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))


@pytest.mark.parametrize("method", BLOCKS)
def test_a_damaged_config_gives_findings_or_a_clear_error(tmp_path, method):
    rng, linted = random.Random(method), 0
    plain = [module for module in MODULES if module.startswith("mtp")]
    tensors = {f"{m}.weight": filled("BF16" if m in plain else "F8_E4M3", 1, 1) for m in MODULES}
    model = write_checkpoint(tmp_path / "model", {}, tensors)
    for _ in range(120):
        block = block_with(method, ["mtp.fc", "re:.*gate$", "-:.*1"], **copy.deepcopy(EXTRAS))
        text = {"num_hidden_layers": 11, "mtp_num_hidden_layers": 1, "num_experts": 3}
        config = {"model_type": "qwen3_5", "architectures": ["A"], "text_config": text}
        if method == "modelopt":
            block["quant_algo"] = rng.choice(["FP8", "MIXED_PRECISION"])
        side = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", **EXTRAS}}
        documents = {"config.json": {**config, "quantization_config": block}}
        documents["hf_quant_config.json"] = copy.deepcopy(side)
        for _ in range(3):
            damage(rng, documents[rng.choice([*documents, "config.json"])])
        for file, document in documents.items():
            write_json(model / file, document)
        json.dumps([found.to_dict() for found in findings(model, *MTP)])
        checkpoint = open_checkpoint(str(model))
        explain_precision(checkpoint, plain, rng.random() < 0.5)
        try:
            if checkpoint.quantization:
                json.dumps(checkpoint.quantization.exclude(plain))
                json.dumps(checkpoint.quantization.include(MODULES[:4]))
                linted += 1
        except VmendError as error:
            assert str(error)
    assert linted > 40


PUBLISHED = sorted(Path(os.environ.get("VMEND_TEST_CONFIGS", "unset")).glob("*/config.json"))

STACKS = ("model.layers.10.", "model.language_model.layers.10.")
FEED_FORWARD = ("mlp.experts", "mlp.down_proj")


@pytest.mark.skipif(not PUBLISHED, reason="VMEND_TEST_CONFIGS names no folder of configs")
def test_published_configs_are_understood():
    for path in PUBLISHED:
        checkpoint = open_checkpoint(str(path.parent))
        text = "".join(each.read_text() for each in path.parent.glob("*config.json"))
        settings = checkpoint.quantization
        assert (settings is not None) == ("quant_algo" in text or "quant_method" in text), path
        if settings:
            assert settings.understood, path
            assert [*settings.flaws()] == [], path
            assert settings.may_skip(Layer("lm_head")) or settings.name == "modelopt", path
            layers = [Layer(stack + name) for stack in STACKS for name in FEED_FORWARD]
            assert any(settings.skips(layer) is False for layer in layers), path
        declares = re.search(r'"(mtp_num_hidden|num_nextn_predict)_layers": [1-9]', text)
        assert bool(checkpoint.head and checkpoint.head.layout.families) == bool(declares), path
