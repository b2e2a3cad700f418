"""The files of a model on the Hub come through the Hub's cache, as they would for vLLM."""

from pathlib import Path

from vmend.checkpoint import Checkpoint
from vmend.errors import InputError


def download(checkpoint: Checkpoint, name: str) -> Path:
    """The file at the commit whose headers were read."""
    from huggingface_hub import hf_hub_download  # noqa: PLC0415 (slow, and most inputs are local)

    try:
        revision, token = checkpoint.revision, checkpoint.source.token
        return Path(hf_hub_download(checkpoint.name, name, revision=revision, token=token))
    except Exception as error:  # its HTTP library, and so its errors, change between releases
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot download {checkpoint.path_of(name)}: {reason}") from error


def hub_cache_folder() -> Path:
    """The cache, or the nearest folder above it that exists."""
    from huggingface_hub import constants  # noqa: PLC0415

    cache = Path(constants.HF_HUB_CACHE).absolute()
    return next(folder for folder in (cache, *cache.parents) if folder.exists())
