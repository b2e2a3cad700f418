"""The tokenizer's files, which suffer from the same clones and editors as the others."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from vmend.checkpoint import Checkpoint
from vmend.checkpoint.documents import LFS_POINTER
from vmend.checkpoint.source import read_range
from vmend.deployment import Flags
from vmend.findings import Finding
from vmend.lint.configs import wrong_encoding
from vmend.lint.subject import Subject

_FILES = ("tokenizer.json", "tokenizer_config.json")
_OF_A_TOKENIZER = re.compile(r"token|vocab|tekken|\.model$")


def unreadable(subject: Subject) -> Iterator[Finding]:
    checkpoint, flags = subject.checkpoint, subject.flags
    unused = flags.get("tokenizer") or flags.get("skip-tokenizer-init") or subject.is_mistral_format
    if unused or subject.role != "target" or checkpoint.folder is None:
        return
    problems = {shard.problem.code for shard in checkpoint.loaded_shards if shard.problem}
    for file in (file for file in _FILES if file in checkpoint.top_files):
        size = checkpoint.source.size(file) or 0
        start = read_range(checkpoint.source, file, 0, min(size, len(LFS_POINTER))) if size else b""
        if start.startswith(codecs.BOM_UTF8):
            yield wrong_encoding(file, "starts with a byte order mark (BOM)", "error")
        elif start == LFS_POINTER and "lfs-pointer" not in problems:
            yield Finding(
                "lfs-pointer",
                "error",
                f"vLLM cannot open {file}: it is a Git LFS pointer",
                effect="crashes",
                file=file,
                notes=("run `git lfs pull` in the checkpoint's folder",),
            )


def absent(checkpoint: Checkpoint, flags: Flags) -> list[Finding]:
    """Not among the rules for a checkpoint, since only one that is served needs a tokenizer."""
    elsewhere = flags.get("tokenizer") or flags.get("skip-tokenizer-init")
    if (
        elsewhere
        or checkpoint.folder is None
        or any(map(_OF_A_TOKENIZER.search, checkpoint.top_files))
    ):
        return []
    message = "the checkpoint has no tokenizer, which vLLM's API server needs"
    note = "copy its files from the base model, or name that model with --tokenizer"
    return [Finding("tokenizer-missing", "warning", message, effect="crashes", notes=(note,))]
