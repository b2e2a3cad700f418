"""Ask the patched vLLM about head layouts for which there is no small checkpoint."""

from types import SimpleNamespace as Bag

import torch
from safetensors.torch import save_file

PLAIN, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Each target has 4 layers, and a BF16 module that must not pass for the head's.
TARGET = {"model.layers.0.mlp.down_proj": PLAIN, "model.visual.blocks.4.attn.qkv": PLAIN}
# The stored modules; then the prefixes that vLLM builds, and whether each is unquantized.
LAYOUTS = {
    "step": (
        {"model.layers.4.self_attn.q_proj": PLAIN, "model.layers.4.mlp.down_proj": FP8},
        {
            "model.layers.4.mtp_block.self_attn.qkv_proj": True,
            "model.layers.4.mtp_block.mlp.down_proj": False,
        },
    ),
    "mimo": (
        {"model.mtp_layers.0.self_attn.o_proj": PLAIN, "model.mtp_layers.0.mlp.down_proj": FP8},
        {"model.layers.4.self_attn.o_proj": True, "model.layers.4.mlp.down_proj": False},
    ),
    "deepseek-v4": (
        {"mtp.0.attn.wq_a": PLAIN, "mtp.0.attn.wkv": PLAIN, "mtp.0.ffn.experts.0.w1": FP8},
        {"model.layers.4.attn.fused_wqa_wkv": True, "model.layers.4.ffn.experts": False},
    ),
    "two layers": (
        {"mtp.layers.0.mlp.down_proj": FP8, "mtp.layers.1.mlp.down_proj": PLAIN, "mtp.fc": PLAIN},
        {"mtp.layers.0.mlp.down_proj": False, "mtp.layers.1.mlp.down_proj": True, "mtp.fc": True},
    ),
    "half a fused module": (
        {"mtp.layers.0.mlp.gate_proj": PLAIN, "mtp.layers.0.mlp.up_proj": FP8},
        {"mtp.layers.0.mlp.gate_up_proj": False},
    ),
    "quantized lm_head": (
        {"mtp.layers.0.mlp.down_proj": PLAIN, "lm_head": FP8},
        {"mtp.layers.0.mlp.down_proj": True, "lm_head": False},
    ),
    "no head": ({}, {"mtp.layers.0.mlp.down_proj": False, "mtp.fc": False}),
}


def observe(unpatched, scratch):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.stored_precision import follow_stored_precision, is_stored_unquantized

    serialized = Fp8Config(is_checkpoint_fp8_serialized=True)

    def ask(model, prefix, quant_config=serialized):
        target = Bag(model=str(model), get_total_num_hidden_layers=lambda: 4)
        draft = Bag(model=str(model), revision=None)
        load = Bag(load_format="auto", download_dir=str(scratch), ignore_patterns=None)
        speculative = Bag(
            method="mtp",
            draft_model_config=draft,
            target_model_config=target,
            draft_load_config=None,
        )
        with follow_stored_precision(Bag(speculative_config=speculative, load_config=load), draft):
            return is_stored_unquantized(quant_config, prefix)

    wrong = []
    for layout, (stored, built) in LAYOUTS.items():
        model = write(scratch / layout, stored)
        wrong += [[layout, p] for p, expected in built.items() if ask(model, p) != expected]

    repository, commit = scratch / "models--example--head", "0" * 40
    folder = write(repository / "snapshots" / commit, {"mtp.fc": PLAIN})
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    online = Fp8Config(is_checkpoint_fp8_serialized=True)
    online.is_checkpoint_fp8_serialized = False
    return {
        "wrong": wrong,
        "by Hub id": ask("example/head", "mtp.fc"),
        "online": ask(folder, "mtp.fc", online),
        "afterwards": is_stored_unquantized(serialized, "mtp.fc"),
    }


def write(folder, modules):
    folder.mkdir(parents=True)
    tensors = {f"{name}.weight": torch.zeros(2, 2).to(t) for name, t in (TARGET | modules).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
