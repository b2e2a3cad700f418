"""Take the head out of a donor, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vmend.checkpoint import Checkpoint, Head, Tensor
from vmend.checkpoint.documents import Json, section, setting
from vmend.checkpoint.heads import find_head
from vmend.checkpoint.modules import group_modules
from vmend.errors import InputError
from vmend.repair.draft import Draft
from vmend.repair.shard import Piece
from vmend.repair.structure import without_wrappers

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|mtp|mtp_layers|mtp_block)\.([0-9]{1,6})\.")
_INLINE_JOIN = re.compile(r"(?!.*mtp).*\blayers\.([0-9]{1,6})\.(?:eh_proj|enorm)")


@dataclass(frozen=True)
class DonorHead:
    checkpoint: Checkpoint
    head: Head  # as the donor names it
    pieces: list[Piece]  # as the target will

    @property
    def layers(self) -> int:
        """As the donor declares them, or else as many as it stores."""
        if self.checkpoint.config and self.head.layers:
            return self.head.layers
        found = filter(None, map(_LAYER_NUMBER.search, self.head.tensors))
        return len({match[1] for match in found}) or 1


def take_head(donor: Checkpoint, target: Draft) -> DonorHead:
    # A head that the donor's index forgot is a head all the same.
    tensors = {name: t for shard in donor.shards.values() for name, t in shard.tensors.items()}
    tensors.update(donor.tensors)
    plain = (t._replace(name=without_wrappers(name)) for name, t in tensors.items())
    modules = group_modules(plain)
    # A bare file of tensors is read by the target's config.
    head = find_head(_with_true_depth(donor.config or target.config, modules), modules)
    if head is None or not head.tensors:
        raise InputError(f"{donor.name} holds no MTP head{_why_not(donor, target, head)}")
    for tensor in head.tensors.values():
        if problem := donor.shards[tensor.file].problem:
            raise InputError(f"{donor.path_of(tensor.file)} is damaged: {problem.reason}")
    pieces = [Piece(_new_name(t, head, target), t, donor) for t in head.tensors.values()]
    return DonorHead(donor, head, pieces)


def _with_true_depth(config: Json, modules: Iterable[str]) -> Json:
    """An inline head starts at the first layer that joins two inputs, whatever a config says."""
    numbers = [int(found[1]) for found in map(_INLINE_JOIN.fullmatch, modules) if found]
    if not numbers:
        return config
    text = {**section(config, "text_config"), "num_hidden_layers": min(numbers)}
    return {**config, "text_config": text}


def _why_not(donor: Checkpoint, target: Draft, head: Head | None) -> str:
    for shard in donor.shards.values():
        if shard.problem:
            return f" that can be read; of {shard.name}, {shard.problem.reason}"
    if donor.index and (absent := sorted(donor.index.files - donor.shards.keys())):
        return f"; its index lists {absent[0]}, which is missing"
    if not donor.shards:
        return ": it has no safetensors file"
    expected = head or target.head
    return f": no tensor's name starts with {expected.prefix}" if expected else ""


def _new_name(tensor: Tensor, head: Head, target: Draft) -> str:
    """An inline head follows the model's last layer, and a pruned model has fewer of them."""
    depth = setting(target.config, "num_hidden_layers")
    if not head.layout.inline or type(depth) is not int:
        return tensor.name
    number, _, rest = tensor.name.removeprefix(head.stack).partition(".")
    stack = target.head.stack if target.head else head.stack
    return f"{stack}{int(number) - head.first_layer + depth}.{rest}"
