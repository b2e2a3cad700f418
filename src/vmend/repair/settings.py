"""Flaws of the quantization settings themselves, for which an edit is known."""

from __future__ import annotations

from typing import Any

from vmend.checkpoint import Quantization
from vmend.checkpoint.formats import Place, declared_places


def hidden_settings(settings: Quantization | None) -> Place | None:
    """What vLLM would read, were it not for a block that names no method."""
    if settings is None or settings.name != "unnamed" or not settings.place.path:
        return None
    return next(
        (each for each in declared_places(settings.documents) if each != settings.place), None
    )


def usable_exclusions(settings: Quantization | None) -> Any:
    """The exclusions without what vLLM would raise on; None if there is nothing of the kind."""
    if settings is None or not settings.understood:
        return None
    settings.try_regexes()
    listed = settings.block.get(settings.exclusion_key)

    def usable(entry: object) -> bool:
        if not isinstance(entry, str):
            return False
        is_pattern = entry.startswith(("re:", "-:", "+:"))
        return (entry.partition(":")[2] if is_pattern else entry) not in settings.regexes.unusable

    kept: Any
    if isinstance(listed, dict):
        kept = {entry: value for entry, value in listed.items() if usable(entry)}
    else:
        kept = [*filter(usable, listed if isinstance(listed, list) else [listed])]
    return None if listed is None or kept == listed else kept
