"""What training and compiling tools leave in tensor names."""

import re

WRAPPERS = {
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FSDP",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "base_model.model.": "PEFT",
    "module.": "DistributedDataParallel",
}
_LEADING = re.compile(f"(?:{'|'.join(map(re.escape, WRAPPERS))})+")
_INSIDE = re.compile(r"\.(_orig_mod\.|_\w+_wrapped_module\.)")
# Some versions of transformers rename Qwen3.5's modules once too often as they save it.
_RENAMED_TWICE = re.compile(r"model\.(language_model\.)(?:language_model|visual)\.")


def stray_part(name: str) -> str | None:
    """The part of this name that a tool added and that no model expects."""
    if leading := _LEADING.match(name):
        return leading[0]
    inside = _INSIDE.search(name) if "._" in name else _RENAMED_TWICE.match(name)
    return inside[1] if inside else None


def without_wrappers(name: str) -> str:
    while stray := stray_part(name):
        name = f".{name}".replace(f".{stray}", ".", 1)[1:]
    return name
