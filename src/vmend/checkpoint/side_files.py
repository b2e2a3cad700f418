"""Read the files beside the weights, any of which may be absent or damaged."""

import json
from typing import Any

from vmend.checkpoint.checkpoint import Checkpoint
from vmend.checkpoint.documents import section

MODULES = "modules.json"
JINJA = "chat_template.jinja"
_IN_JSON = ("tokenizer_config.json", "chat_template.json")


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


def template_of(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """The file and the text of the template that transformers takes."""
    if text := text_of(checkpoint, JINJA):
        return JINJA, text
    for file in _IN_JSON:
        template = section(json_of(checkpoint, file)).get("chat_template")
        if isinstance(template, list):
            named = {str(section(each).get("name")): section(each) for each in template}
            template = section(named, "default").get("template")
        if template and isinstance(template, str):
            return file, template
    return None


def modules_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each of sentence-transformers' modules."""
    listed = json_of(checkpoint, MODULES)
    entries = map(section, listed if isinstance(listed, list) else ())
    return [(str(e.get("type")).rpartition(".")[2], str(e.get("path") or "")) for e in entries]
