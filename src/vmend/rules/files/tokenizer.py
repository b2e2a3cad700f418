"""The tokenizer's files: absent, or damaged by a Git clone or an editor."""

import codecs
from collections.abc import Iterator

from vmend.checkpoint.documents import HAS_BOM, LFS_POINTER
from vmend.checkpoint.source import read_range
from vmend.knowledge.conversations import is_tokenizer_file
from vmend.report import Typed, codes
from vmend.rules.files.configs import wrong_encoding
from vmend.rules.subject import Subject

_FILES = ("tokenizer.json", "tokenizer_config.json")


def unreadable(subject: Subject) -> Iterator[Typed]:
    checkpoint, flags = subject.checkpoint, subject.flags
    unused = (
        flags.get("tokenizer") or flags.get("skip-tokenizer-init") or checkpoint.is_mistral_format
    )
    if unused or subject.role != "target" or checkpoint.folder is None:
        return
    problems = {shard.problem.finding for shard in checkpoint.loaded_shards if shard.problem}
    for file in (file for file in _FILES if file in checkpoint.top_files):
        size = checkpoint.source.size(file) or 0
        start = read_range(checkpoint.source, file, 0, min(size, len(LFS_POINTER))) if size else b""
        if start.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)):
            yield wrong_encoding(file, HAS_BOM, "error")
        elif start == LFS_POINTER and codes.LfsPointer not in problems:
            yield codes.LfsPointer(
                f"vLLM cannot open {file}: it is a Git LFS pointer",
                effect="crashes",
                file=file,
                notes=("run `git lfs pull` in the checkpoint's folder",),
            )


def absent(subject: Subject) -> list[Typed]:
    """Not in `_RULES`, which also run on drafters: only the target needs a tokenizer."""
    checkpoint, flags = subject.target, subject.flags
    elsewhere = flags.get("tokenizer") or flags.get("skip-tokenizer-init")
    if elsewhere or checkpoint.folder is None or any(map(is_tokenizer_file, checkpoint.top_files)):
        return []
    message = "the checkpoint has no tokenizer, which vLLM's API server needs"
    note = "copy its files from the base model, or name that model with --tokenizer"
    return [codes.TokenizerMissing(message, severity="warning", effect="crashes", notes=(note,))]
