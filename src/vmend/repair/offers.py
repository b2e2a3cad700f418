"""Which repair cures a finding, and the command that makes it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from vmend.findings import Finding, Remedy

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Deployment

Kind = Literal[
    "strip-prefix",
    "drop-duplicates",
    "rebuild-index",
    "graft-head",
    "exclude",
    "include",
    "unify-scales",
    "replace-scales",
]

# In the order in which they are tried: names and files first, since the others rely on them.
DESCRIPTIONS: dict[Kind, str] = {
    "strip-prefix": "strip the prefix from the tensor names",
    "drop-duplicates": "drop the stale copies",
    "rebuild-index": "rebuild the index",
    "graft-head": "graft the head from the model that this one was made from",
    "exclude": "exclude these modules where vLLM reads exclusions",
    "include": "stop excluding these modules",
    "unify-scales": "bring the global scales to one value (this changes numbers)",
    "replace-scales": "take the scale from its neighbours (this changes numbers)",
}
LOSSY: frozenset[Kind] = frozenset({"unify-scales", "replace-scales"})
ACTIVATION_SCALES = (".input_scale", ".input_global_scale")


def kind_of_repair(finding: Finding, checkpoint: Checkpoint) -> Kind | None:
    """The repair for a finding about this checkpoint's own files, if there is one."""
    facts = finding._facts
    if facts.get("prefix"):
        return "strip-prefix"
    if facts.get("stale"):
        return "drop-duplicates"
    if finding.code in ("file-not-indexed", "index-mismatch"):
        return "rebuild-index"
    if finding.code in ("head-missing", "head-incomplete"):
        return "graft-head"
    if facts.get("exclude"):
        return "exclude"
    if facts.get("include"):
        return "include"
    if facts.get("groups"):
        return "unify-scales"
    if finding.code in ("bad-scale", "scale-missing") and any(
        name.endswith(ACTIVATION_SCALES) for name in finding.tensors
    ):
        return "replace-scales"
    return None


def offer(
    finding: Finding, checkpoint: Checkpoint, deployment: Deployment, options: Sequence[str] = ()
) -> Remedy | None:
    """The `vmend fix` command that cures a finding. `options` are ours, such as `--vllm X`."""
    kind = kind_of_repair(finding, checkpoint)
    if kind is None:
        return None
    model, args = deployment.model, deployment.args
    command = ["vmend", "fix", model, "-o", os.path.normpath(model) + "-fixed", *options]
    if kind == "graft-head":
        command += ["--head-from", "BASE_MODEL"]
    if kind in LOSSY:
        command.append("--lossy")
    return Remedy("repair", DESCRIPTIONS[kind], (*command, *args))
