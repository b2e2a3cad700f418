"""Names that a wrapper around the model left in the checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vmend.findings import Finding
from vmend.lint.subject import Subject
from vmend.lint.wording import count

_WRAPPERS = {
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FSDP",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "base_model.model.": "PEFT",
    "module.": "DistributedDataParallel",
}
_LEADING = re.compile(f"(?:{'|'.join(map(re.escape, _WRAPPERS))})+")
_INSIDE = re.compile(r"\.(_orig_mod\.|_\w+_wrapped_module\.)")


def stray_part(name: str) -> str | None:
    if leading := _LEADING.match(name):
        return leading[0]
    inside = _INSIDE.search(name) if "._" in name else None
    return inside[1] if inside else None


def stray_prefixes(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    strays: dict[str, list[str]] = {}
    for module, parts in checkpoint.modules.items():
        if stray := stray_part(module + "."):
            strays.setdefault(stray, []).extend(tensor.name for tensor in parts.values())
    if strays:
        subject.reported.update(layer for layer in checkpoint.layers if stray_part(layer.prefix))
    for stray, names in strays.items():
        leading = all(name.startswith(stray) for name in names)
        wrapper = next((tool for part, tool in _WRAPPERS.items() if part in stray), "a wrapper")
        for tensors, severity, notes in subject.by_use(names):
            yield Finding(
                "stray-prefix",
                severity,
                f"`{stray}` is {'in front of' if leading else 'inside'} the names of "
                f"{count(len(tensors), 'tensor')}, and vLLM knows no such module",
                tensors=tuple(tensors),
                effect="crashes",
                file=checkpoint.tensors[tensors[0]].file,
                notes=(f"the model was saved while wrapped by {wrapper}", *notes),
                _facts={"prefix": stray} if leading else {},
            )
