"""Runs in vLLM's interpreter: what does each config's real `get_quant_method` make of each layer?

Usage: ask_vllm.py QUESTIONS.json ANSWERS.json
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import auto_gptq, get_quantization_config
from vllm.model_executor.models.llama import LlamaForCausalLM

UNQUANTIZED = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, type(None))
SHARDS_DISAGREE = ("not all shards", "same scheme", "same quantization", "consistent quant config")


def bare_layer(prefix):
    layer = object.__new__(RoutedExperts if prefix.endswith(".experts") else ReplicatedLinear)
    torch.nn.Module.__init__(layer)
    layer.moe_config = SimpleNamespace()
    for projection in ("gate", "up", "down"):
        setattr(layer, f"ckpt_{projection}_proj_name", f"{projection}_proj")
    return layer


def is_skipped(config, prefix):
    try:
        return isinstance(config.get_quant_method(bare_layer(prefix), prefix), UNQUANTIZED)
    except Exception as error:
        # Any other error comes from building a quant method, which needs a GPU.
        return None if any(text in str(error) for text in SHARDS_DISAGREE) else False


def answer(question):
    config = get_quantization_config(question["method"]).from_config(question["block"])
    config.packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping
    config.maybe_update_config(question["folder"])
    return {prefix: is_skipped(config, prefix) for prefix in question["prefixes"]}


if __name__ == "__main__":
    for method in UNQUANTIZED[:2]:
        method.__init__ = lambda self, *args: None  # they would choose a kernel
    auto_gptq.check_moe_marlin_supports_layer = lambda *args, **options: True
    questions = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([answer(question) for question in questions]))
