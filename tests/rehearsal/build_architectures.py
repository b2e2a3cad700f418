"""Write healthy, header-only checkpoints from transformers' own configs, at full width.

Run in vLLM's interpreter: build_architectures.py FOLDER [NAME ...]
"""

import json
import math
import re
import sys
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

MTP = ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}']
POOLING = ["--runner", "pooling"]
DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 16, "num_nextn_predict_layers": 1}
DEEPSEEK_V3 = {**DEEPSEEK, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MXFP4 = {"num_local_experts": 8, "quantization_config": {"quant_method": "mxfp4"}}
ROBERTA = {"max_position_embeddings": 514, "position_embedding_type": "absolute"}
GLM = {**DEEPSEEK, "n_group": 1, "topk_group": 1, "head_dim": 128}

# name: (class, changes to its default config, vLLM flags)
ARCHITECTURES = {
    "bert": ("BertModel", {}, []),
    "bert-classifier": ("BertForSequenceClassification", {}, []),
    "bloom": ("BloomForCausalLM", {"hidden_size": 1024, "n_head": 16}, []),
    "cohere": ("CohereForCausalLM", {}, []),
    "deepseek-v3": ("DeepseekV3ForCausalLM", DEEPSEEK_V3, MTP),
    "falcon": ("FalconForCausalLM", {}, []),
    "gemma": ("GemmaForCausalLM", {}, []),
    "gemma2": ("Gemma2ForCausalLM", {}, []),
    "gemma3": ("Gemma3ForCausalLM", {}, []),
    "glm4": ("Glm4ForCausalLM", {}, []),
    "glm4-moe": ("Glm4MoeForCausalLM", GLM, MTP),
    "gpt-neox": ("GPTNeoXForCausalLM", {}, []),
    "gpt-oss": ("GptOssForCausalLM", MXFP4, []),
    "gpt-oss-bf16": ("GptOssForCausalLM", {"num_local_experts": 8}, []),
    "gpt2": ("GPT2LMHeadModel", {}, []),
    "granite": ("GraniteForCausalLM", {}, []),
    "granite-moe": ("GraniteMoeForCausalLM", {}, []),
    "llama": ("LlamaForCausalLM", {}, []),
    "llama-tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}, []),
    "mamba2": ("Mamba2ForCausalLM", {}, []),
    "mistral": ("MistralForCausalLM", {}, []),
    "mixtral": ("MixtralForCausalLM", {}, []),
    "modernbert": ("ModernBertModel", {}, []),
    "nemotron-h": ("NemotronHForCausalLM", {}, []),
    "olmo2": ("Olmo2ForCausalLM", {}, []),
    "olmoe": ("OlmoeForCausalLM", {"num_experts": 16}, []),
    "opt": ("OPTForCausalLM", {}, []),
    "phi3": ("Phi3ForCausalLM", {}, []),
    "qwen2": ("Qwen2ForCausalLM", {}, []),
    "qwen2-moe": ("Qwen2MoeForCausalLM", {"num_experts": 8}, []),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", {}, POOLING),
    "qwen3-embedding": ("Qwen3ForCausalLM", {}, [*POOLING, "--convert", "embed"]),
    "qwen3-moe": ("Qwen3MoeForCausalLM", {"num_experts": 16}, []),
    "qwen3-next": ("Qwen3NextForCausalLM", {"num_experts": 16}, []),
    "xlm-roberta": ("XLMRobertaModel", ROBERTA, []),
}
DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64", torch.uint8: "U8"}


def tensors_of(model):
    """Names and shapes as `save_pretrained` would write them."""
    tied = set(model.all_tied_weights_keys)
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    # The older transformers saves Nemotron-H's embedding under another name than its makers.
    saved = revert_weight_conversion(model, state).items()
    return {name.replace("backbone.embedding.", "backbone.embeddings."): it for name, it in saved}


def inline_head(config, tensors):
    """transformers builds no MTP layer. It is a decoder layer with a few modules around it."""
    depth, hidden = config.num_hidden_layers, config.hidden_size
    last, head = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    norm = tensors["model.norm.weight"]
    return {
        **{name.replace(last, head): t for name, t in tensors.items() if name.startswith(last)},
        **{f"{head}{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")},
        f"{head}eh_proj.weight": norm.new_empty(hidden, 2 * hidden),
        f"{head}embed_tokens.weight": tensors["model.embed_tokens.weight"],
        f"{head}shared_head.head.weight": tensors["lm_head.weight"],
    }


def packed_experts(tensors):
    """gpt-oss is published in MXFP4: blocks of 32 values in 16 bytes, and a scale for each."""
    packed = {}
    for name, tensor in tensors.items():
        if re.search(r"experts\.\w+_proj$", name):
            experts, inputs, outputs = tensor.shape
            blocks = (experts, outputs, inputs // 32)
            packed[f"{name}_blocks"] = tensor.new_empty((*blocks, 16), dtype=torch.uint8)
            packed[f"{name}_scales"] = tensor.new_empty(blocks, dtype=torch.uint8)
        else:
            packed[name] = tensor
    return packed


def write(folder, class_name, changes):
    model_class = getattr(transformers, class_name)
    depth = {} if class_name.startswith("NemotronH") else {"num_hidden_layers": 4}
    config = model_class.config_class(**depth, **changes, architectures=[class_name])
    with torch.device("meta"):
        tensors = tensors_of(model_class._from_config(config, dtype=torch.bfloat16))
    if changes.get("num_nextn_predict_layers"):
        tensors |= inline_head(config, tensors)
    if changes is MXFP4:
        tensors = packed_experts(tensors)
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * tensor.element_size()
        entry = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape)}
        header[name] = {**entry, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


if __name__ == "__main__":
    root, names = Path(sys.argv[1]), sys.argv[2:] or ARCHITECTURES
    for name in names:
        write(root / name, *ARCHITECTURES[name][:2])
    cases = [{"name": name, "model": name, "args": ARCHITECTURES[name][2]} for name in names]
    (root / "cases.json").write_text(json.dumps(cases))
