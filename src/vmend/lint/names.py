"""Names that a wrapper around the model left in the checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vmend.findings import Finding
from vmend.lint.subject import Subject
from vmend.wording import count

_WRAPPERS = {
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FSDP",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "base_model.model.": "PEFT",
    "module.": "DistributedDataParallel",
}
_LEADING = re.compile(f"(?:{'|'.join(map(re.escape, _WRAPPERS))})+")
_INSIDE = re.compile(r"\.(_orig_mod\.|_\w+_wrapped_module\.)")
# Some versions of transformers rename Qwen3.5's modules once too often as they save it.
_RENAMED_TWICE = re.compile(r"model\.(language_model\.)(?:language_model|visual)\.")

_STACK = re.compile(r"((?:\w+\.)+)model\.(?:language_model\.)?layers\.[0-9]+\.")
_QWEN_HEAD = re.compile(r"((?:\w+\.)+)mtp\.")


def stray_part(name: str) -> str | None:
    """What is out of place in this name, whatever the model."""
    if leading := _LEADING.match(name):
        return leading[0]
    inside = _INSIDE.search(name) if "._" in name else _RENAMED_TWICE.match(name)
    return inside[1] if inside else None


def stray_prefixes(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    unknown = _unknown_roots(subject)

    def stray_in(module: str) -> str | None:
        roots = (stray for start, stray in unknown.items() if f"{module}.".startswith(start))
        return stray_part(module + ".") or (next(roots, None) if unknown else None)

    strays: dict[str, list[str]] = {}
    for module, parts in checkpoint.modules.items():
        if stray := stray_in(module):
            strays.setdefault(stray, []).extend(tensor.name for tensor in parts.values())
    if strays:
        subject.reported.update(layer for layer in checkpoint.layers if stray_in(layer.prefix))
    for stray, names in strays.items():
        leading = all(name.startswith(stray) for name in names)
        wrappers = (tool for part, tool in _WRAPPERS.items() if part in stray)
        origin = [f"the model was saved while wrapped by {tool}" for tool in wrappers][:1]
        # The model itself stops at such a name, even in a head that it does not use.
        yield Finding(
            "stray-prefix",
            "error",
            f"`{stray}` is {'in front of' if leading else 'inside'} the names of "
            f"{count(len(names), 'tensor')}, and vLLM knows no such module",
            tensors=tuple(names),
            effect="crashes",
            file=checkpoint.tensors[names[0]].file,
            notes=tuple(origin),
            _facts={"prefix": stray} if leading else {},
        )


def _unknown_roots(subject: Subject) -> dict[str, str]:
    """In a family whose names we know: how other names start, and the stray part of that."""
    if not subject.is_plain or not subject.architecture.endswith(("CausalLM", "Generation")):
        return {}
    is_qwen = subject.model_type.startswith(("qwen3_5", "qwen3_next"))
    roots = {}
    for layer in subject.checkpoint.layers:
        if is_qwen and (found := _QWEN_HEAD.match(layer.prefix)):
            roots[found[0]] = found[1]
        elif found := _STACK.match(layer.prefix):
            stray = found[1]
            if is_qwen and stray == "language_model.":  # vLLM's own spelling
                continue
            for module in ("model.", "lm_head."):
                roots[stray + module] = stray
    return roots
