"""Our matching rules and edits against the real quantization configs of vLLM."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from checkpoints import filled, write_checkpoint
from quant_formats import BLOCKS, MODULES, block_with, read_block

from vmend.knowledge.layers import group_layers

RELEASES = ("0.24.0", "0.35.0")
LAYERS = group_layers(MODULES, MODULES)
IN_VLLM = {"awq": "auto_awq", "gptq": "auto_gptq", "auto-round": "inc"}


def random_entry(rng, method):
    name = rng.choice([*MODULES, *(layer.prefix for layer in LAYERS)])
    words = name.split(".")
    start = ".".join(words[: rng.randint(1, len(words))])
    end = ".".join(words[rng.randrange(len(words)) :])
    regex = rng.choice([re.escape(start) + ".*", ".*" + re.escape(end), f".*{re.escape(end)}$"])
    if method == "gptq":
        return "-:" + regex
    marked = regex if method == "auto-round" else "re:" + regex
    return rng.choice([name, name, start, end, start + "*", start + ".*", "*" + end, marked])


def random_settings(rng, method):
    block = block_with(method, [random_entry(rng, method) for _ in range(rng.randint(0, 3))])
    if method == "modelopt" and rng.random() < 0.3:
        chosen = [name for layer in rng.sample([*LAYERS], 8) for name in layer.unfused]
        algos = {name: {"quant_algo": "FP8"} for name in chosen}
        block.update(quant_algo="MIXED_PRECISION", quantized_layers=algos)
    elif method == "compressed-tensors" and rng.random() < 0.3:
        block["config_groups"]["group_0"]["targets"] = ["re:.*self_attn.*", "re:.*down_proj"]
    elif method == "gptq" and rng.random() < 0.4:
        block["modules_in_block_to_quantize"] = [["self_attn.o_proj"], ["mlp.", "fc"]]
    elif method == "auto-round" and rng.random() < 0.3:
        block["block_name_to_quantize"] = "model.layers"
    return block


def make_cases(scratch):
    """Random configs, and for each format the edits that exclude and include random layers."""
    rng = random.Random(3)
    for method in BLOCKS:
        for number in range(40):
            chosen = rng.sample([*LAYERS], 3)
            plain = [module for layer in chosen for module in LAYERS[layer]]
            tensors = {f"{m}.weight": filled("BF16" if m in plain else "U8", 1, 1) for m in MODULES}
            folder = write_checkpoint(scratch / f"{method}-{number}", {}, tensors)
            if number % 4:
                yield folder, read_block(random_settings(rng, method), plain), None
                continue
            ours = read_block(block_with(method, [random_entry(rng, method)]), plain)
            ours = ours.edited(ours.include(m for m in MODULES if m not in plain))
            yield folder, ours.edited(ours.exclude(plain)), chosen


@pytest.fixture(scope="module")
def compared(engine, tmp_path_factory):
    """For each release: (our format, the layers that an edit excluded, vLLM's answers)."""
    scratch = tmp_path_factory.mktemp("formats")
    cases = [*make_cases(scratch)]
    questions = [
        {
            "method": "modelopt_mixed"
            if "quantized_layers" in ours.block
            else IN_VLLM.get(ours.name, ours.name),
            "block": ours.block,
            "folder": str(folder),
            "prefixes": [layer.prefix for layer in LAYERS],
        }
        for folder, ours, _ in cases
    ]
    (scratch / "questions").write_text(json.dumps(questions))
    script = Path(__file__).with_name("ask_vllm.py")
    children = {
        release: subprocess.Popen(
            [engine(release).python, script, scratch / "questions", scratch / release],
            stdout=subprocess.DEVNULL,
        )
        for release in RELEASES
    }
    assert [child.wait() for child in children.values()] == [0, 0]
    return {
        release: [
            (ours, edited, answers)
            for (_, ours, edited), answers in zip(
                cases, json.loads((scratch / release).read_text()), strict=True
            )
        ]
        for release in RELEASES
    }


@pytest.mark.parametrize("release", RELEASES)
def test_rules_and_edits_agree_with_vllm(compared, release):
    wrong, outcomes = [], set()
    for ours, edited, answers in compared[release]:
        for layer in LAYERS:
            real = answers[layer.prefix]
            outcomes.add((ours.name, real))
            if edited is not None:
                right = real is (layer in edited)
            else:  # where the releases differ, we may only be unsure
                newer = release != RELEASES[0] and ours.skipped_from(layer)
                right = real is ours.skips(layer) or (real and (newer or ours.may_skip(layer)))
            if not right:
                wrong.append((ours.name, ours.exclusions, layer.prefix, real, ours.skips(layer)))
    assert wrong == []
    assert outcomes >= {(method, real) for method in BLOCKS for real in (True, False)}
