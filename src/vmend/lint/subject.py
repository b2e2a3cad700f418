"""A checkpoint with the flags and card that it is to be served with: what every rule looks at."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from vmend.checkpoint.documents import section, strings
from vmend.checkpoint.index import MISTRAL_INDEX, gaps_in_series
from vmend.checkpoint.modules import Layer

if TYPE_CHECKING:
    from vmend.cards import Card
    from vmend.checkpoint import Checkpoint, Quantization, Shard
    from vmend.deployment import Flags
    from vmend.findings import Role, Severity

UNSET = "vLLM checks for missing weights only in unquantized models; it computes with unset memory"
HEAD_IS_UNUSED = "these flags do not use the MTP head; this is an error once they do"

# Families whose layers are alike, and hand the quantization config to every projection and lm_head.
_PLAIN_FAMILIES = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"}
    | {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
    | {"deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"}
)


@dataclass
class Subject:
    checkpoint: Checkpoint
    flags: Flags
    card: Card
    deep: bool
    role: Role
    # Layers that an earlier rule reported, so that later ones keep to one finding a cause.
    reported: set[Layer] = field(default_factory=set)

    @cached_property
    def uses_head(self) -> bool:
        if self.role == "target":
            return self.flags.uses_head
        return str(section(self.flags.speculative).get("method")).endswith("mtp")

    def in_head(self, name: str) -> bool:
        head = self.checkpoint.head
        return head is not None and head.owns(name)

    def by_use(self, names: Iterable[str]) -> Iterator[tuple[list[str], Severity, tuple[str, ...]]]:
        """Faulty tensors with their severity and notes: those of an unused head do no harm yet."""
        used: list[str] = []
        unused: list[str] = []
        all_used = self.uses_head or self.checkpoint.head is None
        for name in names:
            (used if all_used or not self.in_head(name) else unused).append(name)
        if used:
            yield used, "error", ()
        if unused:
            yield unused, "warning", (HEAD_IS_UNUSED,)

    @property
    def model_type(self) -> str:
        return str(self.checkpoint.config.get("model_type"))

    @property
    def architecture(self) -> str:
        return next(iter(strings(self.checkpoint.config.get("architectures"))), "")

    @cached_property
    def is_plain(self) -> bool:
        return self.model_type in _PLAIN_FAMILIES and not self.renumbers_layers

    @cached_property
    def renumbers_layers(self) -> bool:
        """Such drafters count their layers on from the target's, so exclusions miss them."""
        method = section(self.flags.speculative).get("method") if self.role == "drafter" else ""
        return re.search("eagle|dflash|dspark", f"{self.architecture} {method}", re.I) is not None

    @cached_property
    def pooling(self) -> bool:
        if self.role != "target":
            return False
        implied = self.architecture.endswith(("Model", "Classification"))
        return self.flags.pooling or (implied and self.flags.get("runner", "auto") == "auto")

    @cached_property
    def config_is_replaced(self) -> bool:
        """Whether vLLM takes the model's settings from somewhere else than the files we read."""
        overridden = self.flags.get("hf-overrides") or self.flags.get("hf-config-path")
        return bool(overridden and self.role == "target") or self.is_mistral_format

    @property
    def is_mistral_format(self) -> bool:
        files = self.checkpoint.top_files
        loaded = (shard.name for shard in self.checkpoint.loaded_shards)
        consolidated = MISTRAL_INDEX in files or any(n.startswith("consolidated") for n in loaded)
        return "params.json" in files and consolidated

    @cached_property
    def quantization(self) -> Quantization | None:
        """The quantization settings, if they are in force and we can judge tensors by them."""
        settings = self.checkpoint.quantization
        if not settings or not settings.understood or self.config_is_replaced:
            return None
        if next(settings.flaws(), None) or (settings.needs_flag and not self.names_quantization):
            return None
        settings.try_regexes()
        return None if settings.regexes.unusable else settings

    @property
    def names_quantization(self) -> bool:
        flag = self.flags.get("quantization")
        return bool(
            flag if self.role == "target" else section(self.flags.speculative).get("quantization")
        )

    @cached_property
    def unindexed_shards(self) -> list[Shard]:
        checkpoint = self.checkpoint
        loaded = {shard.name for shard in checkpoint.loaded_shards}
        return [checkpoint.shards[name] for name in checkpoint.candidates if name not in loaded]

    @cached_property
    def lost_files(self) -> dict[str, list[str]]:
        """Files that the index lists and that are absent or unreadable, with their tensors."""
        index, shards = self.checkpoint.index, self.checkpoint.shards
        lost: dict[str, list[str]] = {}
        for file in index.files if index else ():
            shard = shards.get(posixpath.normpath(file))
            if shard is None or (shard.problem and not shard.tensors):
                lost[file] = []
        for name, file in index.weight_map.items() if index and lost else ():
            if file in lost:
                lost[file].append(name)
        return lost

    @cached_property
    def out_of_reach(self) -> set[str]:
        """Tensors whose absence a finding about their file already explains."""
        names = {name for tensors in self.lost_files.values() for name in tensors}
        names.update(name for shard in self.unindexed_shards for name in shard.tensors)
        return names.difference(self.checkpoint.tensors)

    @cached_property
    def listed_but_absent(self) -> set[str]:
        """What the index lists in a readable file, but no file holds."""
        index, tensors = self.checkpoint.index, self.checkpoint.tensors
        absent = {name for name in (index.weight_map if index else ()) if name not in tensors}
        return absent - self.out_of_reach

    @cached_property
    def absent_parts(self) -> list[str]:
        """Without an index: the absent files of a series such as model-00001-of-00005."""
        return [] if self.checkpoint.index else gaps_in_series(self.checkpoint.candidates)

    @property
    def sees_every_name(self) -> bool:
        """False if a file is lost and no index tells what it held."""
        shards = self.checkpoint.loaded_shards
        unreadable = any(shard.problem and not shard.tensors for shard in shards)
        return bool(self.checkpoint.index) or not (unreadable or self.absent_parts)
