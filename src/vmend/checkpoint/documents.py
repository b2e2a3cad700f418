"""A checkpoint's JSON files: read as vLLM reads them, within limits."""

from __future__ import annotations

import codecs
import json
from typing import Any, NamedTuple

from vmend.checkpoint.limits import MAX_JSON_DEPTH
from vmend.errors import InputError

Json = dict[str, Any]

CONFIG = "config.json"
LFS_POINTER = b"version https://git-lfs"


class Document(NamedTuple):
    content: Json
    flaw: str | None = None  # why vLLM rejects this file although we can read it


def parse_document(raw: bytes, label: str) -> Document:
    """Parse a file that must hold one JSON object. `label` names it in errors."""
    if raw.startswith(LFS_POINTER):
        raise InputError(f"{label} is a Git LFS pointer, not JSON; run `git lfs pull`")
    text, flaw = _decode(raw)
    too_deep = InputError(f"{label} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        reason = error if text.strip() else "it is empty"
        raise InputError(f"{label} is not valid JSON: {reason}") from None
    if not isinstance(content, dict):
        raise InputError(f"{label} must hold a JSON object")
    if raw.count(b"{") + raw.count(b"[") > MAX_JSON_DEPTH and _is_too_deep(content):
        raise too_deep
    return Document(content, flaw)


def _decode(raw: bytes) -> tuple[str, str | None]:
    """vLLM and transformers take plain UTF-8 only. We read on, so as to report the rest too."""
    if raw.startswith(codecs.BOM_UTF8):
        return raw.decode("utf-8-sig", "replace"), "starts with a byte order mark (BOM)"
    encoding = json.detect_encoding(raw)
    if encoding != "utf-8":
        return raw.decode(encoding, "replace"), f"is encoded as {encoding.upper()}"
    try:
        return raw.decode(), None
    except UnicodeDecodeError as error:
        return raw.decode("cp1252", "replace"), f"is not valid UTF-8 at byte {error.start}"


def _is_too_deep(content: Json) -> bool:
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def section(document: Any, *path: str) -> Json:
    """The object at `path`; an empty one wherever the document holds something else."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def strings(value: Any) -> list[str]:
    """The strings of a JSON list; none if it is not a list."""
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def setting(config: Json, key: str) -> Any:
    """A language model's setting, which multimodal configs keep in `text_config`."""
    value = section(config, "text_config").get(key)
    return config.get(key) if value is None else value
