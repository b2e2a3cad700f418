"""Findings about a checkpoint's files and the names in them."""

from dataclasses import dataclass

from vmend.report.finding import Typed


class UnreadableShard(Typed):
    """safetensors cannot open a file, or not all of it."""


class BadHeader(UnreadableShard, code="bad-header"):
    """The file is not valid safetensors."""


class LfsPointer(UnreadableShard, code="lfs-pointer"):
    """Git LFS left a pointer in place of the file."""


class ShardTruncated(UnreadableShard, code="shard-truncated"):
    """The file ends before its last tensor does."""


class ShardMissing(Typed, code="shard-missing"):
    """A file of weights does not exist."""


class FileNotIndexed(Typed, code="file-not-indexed"):
    """The index leaves out a file, so vLLM does not read it."""


class IndexMismatch(Typed, code="index-mismatch"):
    """The index and the shards disagree."""


@dataclass(frozen=True, kw_only=True)
class DuplicateTensor(Typed, code="duplicate-tensor"):
    """Two shards hold the same name."""

    stale: tuple[tuple[str, str], ...] = ()  # the file and name of each copy that can be dropped
    overwritten: tuple[str, ...] = ()  # the names whose right copy is loaded last


@dataclass(frozen=True, kw_only=True)
class StrayPrefix(Typed, code="stray-prefix"):
    """A wrapper around the model left its name in the tensor names."""

    prefix: str = ""  # empty if the stray part is inside the names


class HeadMissing(Typed, code="head-missing"):
    """The MTP head is declared or asked for, but not stored."""


class HeadIncomplete(Typed, code="head-incomplete"):
    """The MTP head lacks some of its modules."""


class TokenizerMissing(Typed, code="tokenizer-missing"):
    """The checkpoint has no tokenizer files."""


class ProcessorMissing(Typed, code="processor-missing"):
    """A multimodal checkpoint lacks its processor's files."""


class UnsupportedFormat(Typed, code="unsupported-format"):
    """The weights are not in safetensors."""
