"""The files of a model on the Hub come through the Hub's cache, as they would for vLLM."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import constants, hf_hub_download

from vmend.checkpoint import Checkpoint
from vmend.errors import InputError


def download(checkpoint: Checkpoint, name: str) -> Path:
    """The file at the commit whose headers were read."""
    try:
        return Path(hf_hub_download(checkpoint.name, name, revision=checkpoint.revision))
    except Exception as error:  # its HTTP library, and so its errors, change between releases
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot download {checkpoint.path_of(name)}: {reason}") from error


def cache_folder() -> Path:
    """The cache, or the nearest folder above it that exists."""
    cache = Path(constants.HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if folder.exists())
