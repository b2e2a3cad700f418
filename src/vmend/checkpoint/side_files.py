"""Read the files beside the weights, any of which may be absent or damaged."""

import json
import posixpath
from typing import Any, NamedTuple

from vmend.checkpoint.checkpoint import Checkpoint
from vmend.checkpoint.documents import CONFIG, section

MODULES = "modules.json"
MODULE_FILES = (CONFIG, "model.safetensors", "pytorch_model.bin")  # in the folder of each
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


class Module(NamedTuple):
    """An entry of sentence-transformers' modules.json."""

    kind: str  # the class, as in "Pooling"
    folder: str
    type: str  # the class with its Python module

    @property
    def is_new(self) -> bool:
        """Whether the class goes by the longer name that newer sentence-transformers write."""
        return self.type.startswith("sentence_transformers.") and ".modules." in self.type

    @property
    def settings(self) -> str:
        return posixpath.normpath(posixpath.join(self.folder, CONFIG))


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    return modules_in(json_of(checkpoint, MODULES))


def modules_in(listed: Any) -> list[Module]:
    entries = map(section, listed if isinstance(listed, list) else ())
    pairs = ((str(each.get("type")), str(each.get("path") or "")) for each in entries)
    return [Module(name.rpartition(".")[2], folder, name) for name, folder in pairs]
