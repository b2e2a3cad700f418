"""From tensors to the checkpoint's modules, and from those to the layers that vLLM builds."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from vmend.checkpoint.header import Tensor

Parts = Mapping[str, Tensor]  # one module's tensors by their last name: "weight", "input_scale"

UNQUANTIZED_DTYPES = frozenset({"BF16", "F16", "F32", "F64"})
WEIGHTS = ("weight_packed", "qweight", "weight")
GLOBAL_SCALES = ("input_scale", "weight_scale_2", "global_scale")  # one a matrix, even if stacked

# vLLM's name for a fused layer, and the modules that it joins.
FUSIONS = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
)
FUSION_OF = {shard: fusion for fusion in FUSIONS for shard in fusion[1]}

# How multimodal models rename a checkpoint's modules. They rename its plain exclusions too.
RENAMES = (
    ("model.language_model.", "language_model.model."),
    ("model.visual.", "visual."),
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
)

_LM_HEAD = re.compile(r"(^|\.)(lm_head|layers\.[0-9]+\.head)$")  # the model's, or an inline head's
_EMBEDDING = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe|shared)$")


class Layer(NamedTuple):
    """What vLLM builds as one unit, and asks the quantization config about."""

    prefix: str
    shards: tuple[str, ...] = ()  # the last names of the modules that it fuses

    @property
    def is_experts(self) -> bool:
        return self.prefix.endswith(".experts")

    @property
    def is_lm_head(self) -> bool:
        return _LM_HEAD.search(self.prefix) is not None

    @property
    def unfused(self) -> list[str]:
        parent, dot, _ = self.prefix.rpartition(".")
        return [parent + dot + shard for shard in self.shards] or [self.prefix]

    def renamed(self) -> Layer:
        """This layer under the name that a multimodal model would give it."""
        for old, new in RENAMES:
            if self.prefix.startswith(old):
                return self._replace(prefix=new + self.prefix.removeprefix(old))
        return self


def group_modules(tensors: Iterable[Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for tensor in tensors:
        module, _, part = tensor.name.rpartition(".")
        if module in modules:
            modules[module][part] = tensor
        else:
            modules[module] = {part: tensor}
    return modules


def matrix_of(parts: Parts) -> Tensor | None:
    """The tensor that holds a module's matrix, packed or not, or its stacked experts'."""
    for part in WEIGHTS:
        if part in parts:
            return parts[part] if len(parts[part].shape) == 2 else None
    stacked = parts.get("gate_up_proj") or parts.get("down_proj")
    return stacked if stacked and len(stacked.shape) == 3 else None


def is_embedding(module: str) -> bool:
    return _EMBEDDING.search(module) is not None


def find_matrices(modules: Mapping[str, Parts]) -> dict[str, Tensor]:
    return {module: matrix for module, parts in modules.items() if (matrix := matrix_of(parts))}


def stored_precision(modules: Mapping[str, Parts]) -> dict[str, bool]:
    """Every module with a matrix, and whether that is stored quantized."""
    return precision_of(find_matrices(modules))


def precision_of(matrices: Mapping[str, Tensor]) -> dict[str, bool]:
    return {module: matrix.dtype not in UNQUANTIZED_DTYPES for module, matrix in matrices.items()}


def layer_of(module: str, stored: Container[str] = ()) -> Layer:
    """The layer that loads this module. One that is stored with no partner is not fused."""
    block, experts, _ = module.partition(".experts.")
    if experts:
        return Layer(block + ".experts")
    parent, dot, leaf = module.rpartition(".")
    if module.endswith(".shared_head.head"):
        return Layer(parent.removesuffix("shared_head") + leaf)
    if leaf not in FUSION_OF:
        return Layer(module)
    fused, shards = FUSION_OF[leaf]
    if module in stored and sum(parent + dot + shard in stored for shard in shards) == 1:
        return Layer(module)
    return Layer(parent + dot + fused, shards)


def group_layers(modules: Iterable[str], stored: Container[str]) -> dict[Layer, list[str]]:
    layers: dict[Layer, list[str]] = {}
    experts: dict[str, list[str]] = {}  # nine modules in ten of a large model take this shortcut
    for module in modules:
        block, is_expert, _ = module.partition(".experts.")
        if is_expert and block in experts:
            experts[block].append(module)
            continue
        members = layers.setdefault(layer_of(module, stored), [])
        members.append(module)
        if is_expert:
            experts[block] = members
    return layers
