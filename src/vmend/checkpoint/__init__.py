"""Checkpoints on disk or on the Hub, read without vLLM and without their weights."""

from __future__ import annotations

import os
import re
from pathlib import Path

from vmend.checkpoint.checkpoint import Checkpoint
from vmend.checkpoint.documents import CONFIG
from vmend.checkpoint.formats import Quantization
from vmend.checkpoint.header import Shard, Tensor
from vmend.checkpoint.heads import Head
from vmend.checkpoint.index import OTHER_WEIGHTS
from vmend.checkpoint.source import Folder, Source
from vmend.errors import InputError

__all__ = ["Checkpoint", "Head", "Quantization", "Shard", "Tensor", "open_checkpoint"]

_WEIGHTS = (".safetensors", *OTHER_WEIGHTS)
# After a colon, vLLM takes the name of a GGUF variant.
_HUB_ID = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?::\w+)?", re.ASCII)


def open_checkpoint(
    model: str,
    *,
    base: Path | None = None,
    revision: str | None = None,
    load_format: str = "auto",
    token: str | None = None,
) -> Checkpoint:
    """Open a folder, a Hub id, or one file of weights. Relative paths start at `base`."""
    source = _find_source(model, base, revision, token)
    checkpoint = Checkpoint(model, source, load_format=load_format)
    files = checkpoint.top_files
    if CONFIG not in files and not any(name.endswith(_WEIGHTS) for name in files):
        hint = "; the checkpoints are in its snapshots/" if _is_cache_entry(checkpoint) else ""
        raise InputError(f"{model} is not a checkpoint: it has no {CONFIG} and no weights{hint}")
    return checkpoint


def _find_source(model: str, base: Path | None, revision: str | None, token: str | None) -> Source:
    if not model:
        raise InputError("the model's name is empty")
    path = Path(os.path.join(base or "", os.path.expanduser(model)))
    if os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        if not path.name.endswith(_WEIGHTS):
            raise InputError(f"{model} is a file; give the checkpoint's folder")
        return Folder(path.parent, only=path.name)
    hub_id = _HUB_ID.fullmatch(model)
    if not hub_id or model.endswith(_WEIGHTS):
        raise InputError(f"{model}: no such file or folder")
    from vmend.checkpoint.hub import open_repository

    return open_repository(hub_id[1], revision, token)


def _is_cache_entry(checkpoint: Checkpoint) -> bool:
    return checkpoint.folder is not None and (checkpoint.folder / "snapshots").is_dir()
