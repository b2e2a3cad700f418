"""Faults that can be planted in an export of any family and scheme.

Each writes the checkpoint through `make`, and returns the code and a name that must be reported.
"""

import os
import re

from checkpoints import INDEX, edit_json, edit_tensors, filled, read_shard, write_shard
from exports import FAMILIES

OUTPUT = r"^model.*layers\.1\.self_attn\.o_proj"
EXPERT = r"^model.*layers\.1\..*experts\.3\.(up_proj|w3)"
WEIGHT_SCALE = r"\.(weight_scale|weight_scale_inv|scales)$"
NAN = {
    "F32": b"\0\0\xc0\x7f",
    "BF16": b"\xc0\x7f",
    "F16": b"\0\x7e",
    "F8_E4M3": b"\x7f",
    "U8": b"\xff",
}


def head_of(family):
    return "^" + re.escape(FAMILIES[family][2] or "none")


def delete(model, pattern):
    with edit_tensors(model) as tensors:
        names = [name for name in tensors if re.search(pattern, name)]
        for name in names:
            del tensors[name]
    return names[0]


def spoil_scale(model, module):
    with edit_tensors(model) as tensors:
        [name] = [name for name in tensors if re.search(module + WEIGHT_SCALE, name)]
        nan, data = NAN[tensors[name].dtype], tensors[name].data
        tensors[name] = tensors[name]._replace(data=data[: -len(nan)] + nan)
    return name


def not_excluded(make, family):
    make(plain=OUTPUT, listed="^$")
    return "precision-mismatch", "layers.1.self_attn.o_proj.weight"


def excluded(make, family):
    make(listed=OUTPUT)
    return "precision-mismatch", "layers.1.self_attn.o_proj."


def dequantized(make, family):
    make(plain=".", listed="^$")
    return "precision-mismatch", "layers.1.self_attn.o_proj.weight"


def weight_scale_missing(make, family):
    return "scale-missing", delete(make(), OUTPUT + WEIGHT_SCALE)


def weight_scale_is_nan(make, family):
    return "bad-scale", spoil_scale(make(), OUTPUT)


def weight_missing(make, family):
    return "weights-missing", delete(make(), OUTPUT + r"\.(weight|weight_packed|qweight)$")


def norm_missing(make, family):
    return "weights-missing", delete(make(), r"^model.*layers\.0\.post_attention_layernorm")


def stray_prefix(make, family):
    with edit_tensors(make()) as tensors:
        for name in [*tensors]:
            tensors["_orig_mod." + name] = tensors.pop(name)
    return "stray-prefix", "_orig_mod.lm_head.weight"


def stale_copy(make, family):
    first, last = sorted(make().glob("*.safetensors"))
    stale = filled("BF16", *read_shard(first)["lm_head.weight"].shape, byte=1)
    write_shard(last, {**read_shard(last), "lm_head.weight": stale})
    return "duplicate-tensor", "lm_head.weight"


def shard_missing(make, family):
    os.unlink(make() / "model-00001-of-00002.safetensors")
    return "shard-missing", "lm_head.weight"


def shard_not_indexed(make, family):
    with edit_json(make() / INDEX) as index:
        listed = index["weight_map"].items()
        index["weight_map"] = {name: file for name, file in listed if "00002-of" in file}
    return "file-not-indexed", "lm_head.weight"


def expert_missing(make, family):
    delete(make(), r"^model.*layers\.1\..*experts\.3\.")
    return "weights-missing", ".experts.3."


def expert_scale_missing(make, family):
    return "scale-missing", delete(make(), EXPERT + WEIGHT_SCALE)


def expert_scale_is_nan(make, family):
    return "bad-scale", spoil_scale(make(), EXPERT)


def expert_not_quantized(make, family):
    make(plain=EXPERT, listed="^$")
    return "precision-mismatch", ".experts.3."


def head_missing(make, family):
    delete(make(), head_of(family))
    return "head-missing", FAMILIES[family][2]


def head_incomplete(make, family):
    delete(make(), head_of(family) + ".*o_proj")
    return "head-incomplete", "self_attn.o_proj.weight"


def head_not_excluded(make, family):
    make(plain=head_of(family), listed="^$")
    return "precision-mismatch", FAMILIES[family][2]


def head_excluded(make, family):
    make(listed=head_of(family))
    return "precision-mismatch", FAMILIES[family][2]


def head_scale_missing(make, family):
    return "scale-missing", delete(make(), head_of(family) + ".*o_proj" + WEIGHT_SCALE)


def faults_of(family):
    faults = [not_excluded, excluded, dequantized, weight_scale_missing, weight_scale_is_nan]
    faults += [weight_missing, norm_missing, stray_prefix, stale_copy]
    faults += [shard_missing, shard_not_indexed]
    if family not in ("llama", "qwen3.5"):
        faults += [expert_missing, expert_scale_missing, expert_scale_is_nan, expert_not_quantized]
    if FAMILIES[family][2]:
        faults += [head_missing, head_incomplete, head_not_excluded, head_excluded]
        faults += [head_scale_missing]
    return faults
