"""Weights and scales whose absence the rest of the checkpoint gives away."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vmend.checkpoint import Quantization
from vmend.checkpoint.documents import setting
from vmend.checkpoint.heads import expert_count
from vmend.checkpoint.modules import FUSION_OF, Layer, matrix_of
from vmend.findings import Finding
from vmend.lint.indexing import listed_but_absent, wanted_among
from vmend.lint.kernels import ignores_activation_scale
from vmend.lint.subject import Subject
from vmend.lint.wording import agree, first_of, in_order

_WEIGHTS = ("weight", "weight_packed", "qweight")
_ALSO_CALLED = {
    "weight_scale_inv": ("weight_scale", "scale"),
    "weight_scale": ("weight_scale_inv", "scale"),
    "input_scale": ("activation_scale",),
}
_UNSET = "vLLM checks for missing weights only in unquantized models; it computes with unset memory"
_DECODER_LAYER = re.compile(r"((?:model|model\.language_model|backbone)\.layers\.)([0-9]{1,6})\.")


def weights(subject: Subject) -> Iterator[Finding]:
    if not subject.sees_every_name:
        return
    checkpoint = subject.checkpoint
    modules = {*_missing_shards_of_fusions(subject), *_missing_experts(subject), *_orphans(subject)}
    modules -= {name.rpartition(".")[0] for name in subject.out_of_reach}
    part = _usual_weight_name(subject) if modules else "weight"
    listed = wanted_among(subject, listed_but_absent(subject))
    names = {f"{module}.{part}" for module in modules}
    names.update(name for name in listed if name.endswith(_WEIGHTS) and not _is_mtp(subject, name))
    names.update(_missing_layers(subject, names))
    tensors = in_order(name for name in names if not subject.in_head(name))
    if tensors:
        quantized = checkpoint.quantization is not None
        yield Finding(
            "weights-missing",
            "error",
            f"the checkpoint lacks {first_of(tensors)}",
            tensors=tensors,
            notes=(_UNSET,) * quantized,
        )


def _is_mtp(subject: Subject, name: str) -> bool:
    """Also for a head that the config no longer declares, and a stale index still lists."""
    layer = _DECODER_LAYER.match(name)
    depth = setting(subject.checkpoint.config, "num_hidden_layers")
    return "mtp" in name or bool(layer and isinstance(depth, int) and int(layer[2]) >= depth)


def _usual_weight_name(subject: Subject) -> str:
    checkpoint = subject.checkpoint
    quantized = next((module for module, is_so in checkpoint.stored.items() if is_so), "")
    matrix = matrix_of(checkpoint.modules.get(quantized, {}))
    return matrix.name.rpartition(".")[2] if matrix else "weight"


def _missing_shards_of_fusions(subject: Subject) -> Iterator[str]:
    """A shard of a fused layer, where the same layer is whole elsewhere in the model."""
    layers = subject.checkpoint.layers
    whole = {
        (*layer.prefix.split(".")[-2:-1], layer.shards)
        for layer, members in layers.items()
        if len(members) == len(layer.shards)
    }
    for layer, members in layers.items():
        parent, dot, leaf = members[0].rpartition(".")
        shards = () if layer.is_experts or leaf not in FUSION_OF else FUSION_OF[leaf][1]
        lacking = [shard for shard in shards if parent + dot + shard not in members]
        # Some layers reuse their keys as values, or another layer's keys and values.
        by_design = lacking in (["v_proj"], ["k_proj", "v_proj"]) and "gemma" in subject.model_type
        if (parent.rpartition(".")[2], shards) in whole and not by_design and len(lacking) < 2:
            yield from (parent + dot + shard for shard in lacking)


def _missing_experts(subject: Subject) -> Iterator[str]:
    checkpoint = subject.checkpoint
    expected = expert_count(checkpoint.config)
    blocks = {
        layer.prefix: members for layer, members in checkpoint.layers.items() if layer.is_experts
    }
    # The declared number is the right one only if some layer bears it out.
    if not expected or all(len(members) % expected for members in blocks.values()):
        return
    for block, members in blocks.items():
        if len(members) % expected:
            pairs = [module[len(block) + 1 :].partition(".") for module in members]
            leaves = {leaf for number, _, leaf in pairs if number.isdecimal()}
            every = (f"{block}.{number}.{leaf}" for number in range(expected) for leaf in leaves)
            yield from (module for module in every if module not in checkpoint.stored)


def _orphans(subject: Subject) -> Iterator[str]:
    """Modules that have a weight scale but no weight."""
    checkpoint = subject.checkpoint
    for module in checkpoint.modules.keys() - checkpoint.stored.keys():
        parts = checkpoint.modules[module].keys()
        if not parts.isdisjoint(
            ("weight_scale", "weight_scale_inv", "qzeros")
        ) and parts.isdisjoint(_WEIGHTS):
            yield module


def _missing_layers(subject: Subject, known: set[str]) -> Iterator[str]:
    checkpoint = subject.checkpoint
    depth = setting(checkpoint.config, "num_hidden_layers")
    names = (*(layer.prefix for layer in checkpoint.layers), *subject.out_of_reach, *known)
    found = [*filter(None, map(_DECODER_LAYER.match, names))]
    numbers = {int(each[2]) for each in found}
    # Only gaps: a config may count more layers than the checkpoint needs to store.
    if found and isinstance(depth, int) and subject.role == "target":
        gaps = set(range(min(depth, max(numbers)))) - numbers
        stored = (
            {int(each[2]) for each in map(_DECODER_LAYER.match, checkpoint.modules) if each}
            if gaps
            else gaps
        )
        yield from (f"{found[0][1]}{number}.*" for number in gaps - stored)


def scales(subject: Subject) -> Iterator[Finding]:
    quantization = subject.quantization
    if quantization is None or not subject.sees_every_name:
        return
    checkpoint = subject.checkpoint
    absent = [
        name
        for layer, members in checkpoint.layers.items()
        if layer not in subject.reported and not quantization.skips(layer)
        for name in _absent_scales(subject, quantization, layer, members)
        if name not in subject.out_of_reach
    ]
    by_excuse: dict[str | None, list[str]] = {}
    for name in absent:
        excuse = ignores_activation_scale(checkpoint, name, subject.card)
        by_excuse.setdefault(excuse, []).append(name)
    for excuse, names in by_excuse.items():
        for tensors, severity, notes in subject.by_use(in_order(names)):
            yield Finding(
                "scale-missing",
                "warning" if excuse else severity,
                f"the {agree(tensors, 'scale', 'scales')} {first_of(tensors)} "
                f"{agree(tensors, 'is', 'are')} missing",
                tensors=tuple(tensors),
                notes=(excuse or _UNSET, *notes),
            )


def _absent_scales(
    subject: Subject, quantization: Quantization, layer: Layer, members: list[str]
) -> Iterator[str]:
    modules, stored = subject.checkpoint.modules, subject.checkpoint.stored
    needed = set(quantization.scales(layer))
    for module in members:
        parts = modules[module].keys()
        # Stacked experts have a naming of their own in each family.
        if needed <= parts or not stored[module] or module.endswith(".experts"):
            continue
        for scale in needed - parts:
            if parts.isdisjoint(_ALSO_CALLED.get(scale, ())):
                yield f"{module}.{scale}"
