"""Which repair cures a finding, and the command that makes it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from vmend.findings import Finding, Remedy
from vmend.repair.settings import hidden_settings, usable_exclusions

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint, Head
    from vmend.deployment import Deployment
    from vmend.repair.draft import Draft

Kind = Literal[
    "reencode",
    "unhide-settings",
    "clean-exclusions",
    "rebuild-index",
    "drop-duplicates",
    "strip-prefix",
    "graft-head",
    "declare-head",
    "exclude",
    "include",
    "replace-scales",
    "unify-scales",
]

SOME_DONOR = "BASE_MODEL"  # what a suggested command leaves to be filled in

# In the order in which they are tried: files and names first, since the others rely on them.
DESCRIPTIONS: dict[Kind, str] = {
    "reencode": "save it as plain UTF-8",
    "unhide-settings": "remove the block that hides the quantization settings",
    "clean-exclusions": "drop the exclusions that vLLM cannot read, and add those that it needs",
    "rebuild-index": "rebuild the index",
    "drop-duplicates": "drop the stale copies",
    "strip-prefix": "strip the prefix from the tensor names",
    "graft-head": f"graft the base model's head; put its folder or Hub id for {SOME_DONOR}",
    "declare-head": "declare the stored head in the config",
    "exclude": "exclude these modules where vLLM reads exclusions",
    "include": "stop excluding these modules",
    "replace-scales": "take the scale from its neighbours, which changes numbers",
    "unify-scales": "bring the global scales to one value, which changes numbers",
}
LOSSY: frozenset[Kind] = frozenset({"unify-scales", "replace-scales"})
ACTIVATION_SCALES = (".input_scale", ".input_global_scale")

_BY_FACT: dict[str, Kind] = {
    "reencode": "reencode",
    "stale": "drop-duplicates",
    "exclude": "exclude",
    "include": "include",
    "groups": "unify-scales",
}
_BY_CODE: dict[str, Kind] = {
    "stray-prefix": "strip-prefix",
    "index-mismatch": "rebuild-index",
    "head-missing": "graft-head",
    "head-incomplete": "graft-head",
}
_UNEXPLAINED = ("engine-error", "config-rejected", "flags-rejected")
# What another head would cure, when it is found in the head alone.
_BROKEN_TENSORS = (
    *("weights-missing", "shape-mismatch", "unexpected-tensor", "scale-missing", "bad-scale"),
    *("shard-missing", "shard-truncated", "duplicate-tensor"),
)


def kinds_of_repair(
    finding: Finding, files: Checkpoint | Draft, deployment: Deployment, unread_files: bool
) -> list[Kind]:
    """The repairs that may cure a finding. `unread_files`: does the index leave any file out?"""
    head = files.head
    if finding.code == "precision-mismatch" and hidden_settings(files.quantization):
        return ["unhide-settings"]
    kinds = [kind for fact, kind in _BY_FACT.items() if finding._facts.get(fact)]
    if finding.code == "config-rejected" and usable_exclusions(files.quantization) is not None:
        kinds.append("clean-exclusions")
    if head and not head.layers and may_be_undeclared(finding, head, deployment):
        kinds.append("declare-head")
    if finding.code in _BY_CODE and finding.fault != "flag":
        kinds.append(_BY_CODE[finding.code])
    # A missing file's tensors may be in another file, or not be needed.
    spare = finding.code == "shard-missing" and (unread_files or finding.severity != "error")
    if finding.tensors and (spare or finding.code == "file-not-indexed"):
        kinds.append("rebuild-index")
    if finding.code in ("bad-scale", "scale-missing") and any(
        name.endswith(ACTIVATION_SCALES) for name in finding.tensors
    ):
        kinds.append("replace-scales")
    if is_broken_head(finding, head):
        kinds.append("graft-head")
    return kinds


def may_be_undeclared(finding: Finding, head: Head | None, deployment: Deployment) -> bool:
    """Whether vLLM raised, for no reason that we know, with a stored head switched on."""
    unexplained = finding.code in _UNEXPLAINED and "stage" in finding._facts
    return bool(unexplained and head and head.tensors and deployment.flags.uses_head)


def is_broken_head(finding: Finding, head: Head | None) -> bool:
    if head is None or finding.severity != "error" or finding.code not in _BROKEN_TENSORS:
        return False
    return bool(finding.tensors) and all(map(head.owns, finding.tensors))


def is_about_drafter(finding: Finding, deployment: Deployment) -> bool:
    """Whether it concerns the folder of a separate drafter, which is not the model's."""
    return finding.role == "drafter" and deployment.flags.drafter is not None


def offer(
    finding: Finding, checkpoint: Checkpoint, deployment: Deployment, options: Sequence[str] = ()
) -> Remedy | None:
    """The `vmend fix` command that cures a finding about this checkpoint.

    `options` are our own, such as `--vllm X`.
    """
    unread = len(checkpoint.candidates) > len(checkpoint.loaded_shards)
    kinds = kinds_of_repair(finding, checkpoint, deployment, unread)
    if not kinds:
        return None
    description = DESCRIPTIONS[kinds[0]]
    model, args = deployment.model, deployment.args
    if is_about_drafter(finding, deployment):
        model, args = str(deployment.flags.drafter), ()
        description += ", in the drafter; then check the model with that output as its drafter"

    if checkpoint.revision is not None:
        out = _free_name(model.rpartition("/")[2])
    else:
        model = as_operand(os.path.join(deployment.base or "", model))
        named = os.path.basename(model.rstrip("/")) not in ("", ".", "..")
        out = _free_name(model.rstrip("/") if named else os.path.abspath(model))
    command = ["vmend", "fix", model, "-o", out]
    if kinds[0] == "graft-head":
        command += ["--head-from", SOME_DONOR]
    if kinds[0] in LOSSY:
        command.append("--lossy")
    return Remedy("repair", description, (*command, *options, *args))


def as_operand(path: str) -> str:
    """The path, spelled so that no parser takes it for a flag."""
    return f"./{path}" if path.startswith("-") else path


def _free_name(model: str) -> str:
    """A folder beside the model. That of a Hub snapshot goes here instead, out of the cache."""
    parts = model.split("/")
    if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):
        model = parts[-3].rpartition("--")[2]
    out, number = f"{model}-fixed", 1
    while os.path.lexists(out):
        number += 1
        out = f"{model}-fixed-{number}"
    return out
