"""Read the files beside the weights, any of which may be absent or damaged."""

import json
from typing import Any

from vmend.checkpoint import Checkpoint


def text_of(checkpoint: Checkpoint, name: str) -> str | None:
    if name not in (checkpoint.files if "/" in name else checkpoint.top_files):
        return None
    if checkpoint.source.size(name) is None:
        return None
    return checkpoint.read_file(name).decode("utf-8-sig", "replace")


def json_of(checkpoint: Checkpoint, name: str) -> Any:
    """None if the file is absent, or is no JSON."""
    try:
        return json.loads(text_of(checkpoint, name) or "null")
    except (ValueError, RecursionError):
        return None
