"""What the tests of `fix` and `graft` share."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from checkpoints import Stored, filled, scalar, write_checkpoint
from safetensors import safe_open

MTP = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":1}')
RELEASES = ("0.24.0", "0.35.0")
HEADLESS = "qwen35-modelopt0.45-nvfp4"
DONOR = "qwen35-base-bf16"
HIDDEN, VOCABULARY = 64, 96


def fingerprint(*folders):
    """Everything about the inputs that must not change."""
    return {
        path: (path.is_symlink(), path.stat().st_mode, path.stat().st_mtime_ns, _digest(path))
        for folder in folders
        for path in (folder, *folder.rglob("*"))
    }


def contents(folder):
    return {str(path.relative_to(folder)): _digest(path) for path in folder.rglob("*")}


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def assert_sound(folder):
    """safetensors opens every shard, the index is true, and no file is a symbolic link."""
    homes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as shard:
            homes.update(dict.fromkeys(shard.keys(), path.name))
    index = folder / "model.safetensors.index.json"
    if index.exists():
        assert read_json(index)["weight_map"] == homes
    files = read_json(folder / "vmend-repair.json")["files"]
    if any((file["name"], file["action"]) == (index.name, "written") for file in files):
        # transformers would ignore the index.
        assert "model.safetensors" not in homes.values() or len(set(homes.values())) == 1
    assert not [path for path in folder.rglob("*") if path.is_symlink()]


def vmend(*words, env=None, **options):
    command = [sys.executable, "-m", "vmend", *map(str, words)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def as_snapshot(folder, cache, repo="org/model", commit="a" * 40):
    """Lay a checkpoint out as the Hub's cache does: a folder of links to blobs."""
    entry = cache / f"models--{repo.replace('/', '--')}"
    snapshot = entry / "snapshots" / commit
    for each in (snapshot, entry / "blobs", entry / "refs"):
        each.mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    for path in folder.iterdir():
        (entry / "blobs" / _digest(path)).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{_digest(path)}")
    return snapshot


def stack_experts(tensors, count=4):
    def take(leaf, number):
        return tensors.pop(f"mtp.layers.0.mlp.experts.{number}.{leaf}.weight").data

    gate_up = [take("gate_proj", n) + take("up_proj", n) for n in range(4)][:count]
    down = [take("down_proj", n) for n in range(4)][:count]
    prefix = "mtp.layers.0.mlp.experts"
    tensors[f"{prefix}.gate_up_proj"] = Stored("BF16", (count, 256, 256), b"".join(gate_up))
    tensors[f"{prefix}.down_proj"] = Stored("BF16", (count, 256, 128), b"".join(down))


def inline_model(folder, *, depth=2, head=True, fp8=False, experts=4, **settings):
    """A GLM-like MoE whose head is one more layer. The bytes of each layer are its own."""
    config = {
        "model_type": "glm4_moe",
        "hidden_size": HIDDEN,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": depth,
        "num_nextn_predict_layers": 1,
        "n_routed_experts": experts,
        "moe_intermediate_size": 32,
        **settings,
    }
    if fp8:
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    tensors = {
        "model.embed_tokens.weight": filled("BF16", VOCABULARY, HIDDEN),
        "lm_head.weight": filled("BF16", VOCABULARY, HIDDEN),
    }
    for number in range(depth + head):
        layer = _layer(experts, fp8, byte=0x30 + number)
        if number == depth:
            layer |= {f"{norm}.weight": filled("BF16", HIDDEN) for norm in _HEAD_NORMS}
            layer["eh_proj.weight"] = filled("BF16", HIDDEN, 2 * HIDDEN)
            layer["embed_tokens.weight"] = filled("BF16", VOCABULARY, HIDDEN)
        tensors |= {f"model.layers.{number}.{name}": tensor for name, tensor in layer.items()}
    return write_checkpoint(folder, config, tensors)


_HEAD_NORMS = ("enorm", "hnorm", "shared_head.norm")


def _layer(experts, fp8, byte):
    matrices = {f"self_attn.{x}_proj": (HIDDEN, HIDDEN) for x in "qkvo"}
    for number in range(experts):
        matrices[f"mlp.experts.{number}.gate_proj"] = 32, HIDDEN
        matrices[f"mlp.experts.{number}.up_proj"] = 32, HIDDEN
        matrices[f"mlp.experts.{number}.down_proj"] = HIDDEN, 32
    layer = {
        "input_layernorm.weight": filled("BF16", HIDDEN, byte=byte),
        "mlp.gate.weight": filled("BF16", experts, HIDDEN, byte=byte),
    }
    for module, shape in matrices.items():
        layer[f"{module}.weight"] = filled("F8_E4M3" if fp8 else "BF16", *shape, byte=byte)
        if fp8:
            layer[f"{module}.weight_scale"] = scalar(0.5)
    return layer
