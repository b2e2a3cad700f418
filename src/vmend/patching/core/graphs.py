"""Let vLLM reuse a graph that it compiled ahead of time from a patched file.

vLLM compares the source that it traced with the file on disk. Under an overlay those never agree,
so it would compile again at every start. Its one reader of traced files gets the patched text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

MODULE = "vllm.compilation.caching"

PatchedText = Callable[[str], str | None]


def hash_patched_text(caching: ModuleType, patched: PatchedText) -> None:
    """If vLLM has neither function, it is left alone: that costs time, but nothing else."""
    names = vars(caching)
    if "read_code_files" in names:  # from 0.34.0
        names["read_code_files"] = _reader(names["read_code_files"], patched)
    elif "_compute_code_hash_with_content" in names:
        names["_compute_code_hash"] = _hasher(names["_compute_code_hash_with_content"], patched)


def _reader(stock: Callable[..., Any], patched: PatchedText) -> Callable[..., Any]:
    def read_code_files(files: Iterable[Path]) -> Any:
        texts = {file: patched(str(file)) for file in files}
        return texts | stock([file for file, text in texts.items() if text is None])

    return read_code_files


def _hasher(hash_texts: Callable[..., Any], patched: PatchedText) -> Callable[..., Any]:
    def text_of(file: str) -> str:
        text = patched(file)
        if text is not None:
            return text
        return Path(file).read_text() if Path(file).is_file() else ""

    return lambda files: hash_texts({file: text_of(file) for file in files})
