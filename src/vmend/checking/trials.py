"""Rehearse again with one thing changed, to learn whose fault an error is and what cures it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vmend.checking.stage import Stage
from vmend.diagnosis import Diagnosis
from vmend.errors import RefusedError
from vmend.findings import Finding, Remedy
from vmend.repair.offers import as_operand
from vmend.serving import conditions

# The errors that a tensor-parallel split can cause.
_OF_A_SPLIT = ("config-rejected", "engine-error", "no-kernel", "shape-mismatch")
_OF_A_KERNEL = ("engine-error", "no-kernel")
_ABOUT_SPECULATION = re.compile(r"speculative|method", re.IGNORECASE)
_SPLITS = (1, 2, 4, 8)
_CHOOSE_KERNELS = {  # and their defaults
    "attention-backend": None,
    "dtype": "auto",
    "kv-cache-dtype": "auto",
    "linear-backend": "auto",
    "moe-backend": "auto",
}


def blame_the_split(stage: Stage, findings: list[Finding]) -> list[Finding]:
    """An error that is gone on one card is the split's."""
    flags = stage.files.deployment.flags
    size = flags.tensor_parallel
    suspects = [each for each in findings if each.severity == "error" and each.code in _OF_A_SPLIT]
    if size == 1 or not suspects:
        return findings

    def survivors(shards: int, **more: bool) -> list[Finding]:
        overrides = {"tensor_parallel_size": shards, **more}
        trial = stage.rehearse(f"Trying tensor-parallel size {shards}", overrides=overrides)
        return [each for each in suspects if not _is_cured(each, trial, _OF_A_SPLIT)]

    unsplit = survivors(1)
    caused = [each for each in suspects if each not in unsplit]
    if not caused:
        return findings
    others = [shards for shards in _SPLITS[1:] if shards != size]
    sizes = [1, *(shards for shards in others if survivors(shards) == unsplit)]
    listed = ", ".join(map(str, sizes))
    remedies = [
        Remedy("flag", f"use a --tensor-parallel-size that was rehearsed to work: {listed}")
    ]
    has_experts = any(layer.is_experts for layer in stage.files.target.layers)
    whole_experts = has_experts and not flags.get("enable-expert-parallel")
    if whole_experts and survivors(size, enable_expert_parallel=True) == unsplit:
        remedies.append(Remedy("flag", "add --enable-expert-parallel, which keeps experts whole"))
    split = _split_finding(caused, size, bool(stage.files.target.quantization), remedies)
    return [split, *(each for each in findings if each not in caused)]


def _split_finding(
    caused: list[Finding], size: int, quantized: bool, remedies: list[Remedy]
) -> Finding:
    first = caused[0]
    in_quantizer = re.search(
        "quantization/|kernels/|fused_moe/", " ".join(first._facts.get("frames", ()))
    )
    cuts_block = quantized and (first.code == "shape-mismatch" or in_quantizer)
    problem = "cuts a quantization block" if cuts_block else "does not fit this model's sizes"
    return replace(
        first,
        code="split-cuts-block" if cuts_block else "flags-rejected",
        message=f"a tensor-parallel split over {size} cards {problem}",
        tensors=tuple(name for each in caused for name in each.tensors),
        effect="crashes" if any(each.effect == "crashes" for each in caused) else "misloads",
        fault="flag",
        notes=(first.message, *first.notes),
        remedies=tuple(remedies),
    )


def blame_the_flags(stage: Stage, findings: list[Finding]) -> list[Finding]:
    """vLLM reads flags and config.json into one config. If the file alone passes, it was a flag."""
    deployment = stage.files.deployment
    bare = ["--trust-remote-code"] if deployment.flags.trust_remote_code else []
    if [*deployment.args] == bare or all(each.code != "config-rejected" for each in findings):
        return findings
    if not _passes_config(stage, "Trying without the flags", args=bare):
        return findings
    drafter_is_at_fault = stage.files.drafter is not None and _passes_config(
        stage, "Trying without the drafter", overrides={"speculative_config": None}
    )

    speculative = deployment.flags.speculative
    uncounted = speculative and "num_speculative_tokens" not in speculative
    hints = (
        (Remedy("flag", "set num_speculative_tokens in --speculative-config"),) if uncounted else ()
    )

    def reblamed(finding: Finding) -> Finding:
        if drafter_is_at_fault and not _ABOUT_SPECULATION.search(finding.message):
            message = finding.message.replace("the config", "the drafter's config", 1)
            return replace(finding, message=message, role="drafter")
        message = finding.message.replace("the config", "these flags for this model", 1)
        return replace(
            finding, code="flags-rejected", message=message, fault="flag", remedies=hints
        )

    return [reblamed(each) if each.code == "config-rejected" else each for each in findings]


def _passes_config(stage: Stage, doing: str, **changes: Any) -> bool:
    return stage.rehearse(doing, **changes).stages["config"] == "passed"


def blame_the_backend(stage: Stage, findings: list[Finding]) -> list[Finding]:
    """A kernel may be lacking, or fail, only because a flag overrules vLLM's own choice."""
    flags = stage.files.deployment.flags
    chosen = [name for name in _CHOOSE_KERNELS if flags.get(name) is not None]
    if not chosen or all(each.code not in _OF_A_KERNEL for each in findings):
        return findings
    defaults = {name.replace("-", "_"): _CHOOSE_KERNELS[name] for name in chosen}
    trial = stage.rehearse("Trying the kernels that vLLM would choose", overrides=defaults)
    remedy = Remedy("flag", f"leave out {' and '.join(f'--{name}' for name in chosen)}")
    return [
        replace(each, fault="flag", remedies=(remedy,))
        if each.code in _OF_A_KERNEL and _is_cured(each, trial, ())
        else each
        for each in findings
    ]


def worth_trying(stage: Stage, findings: Sequence[Finding]) -> list[str]:
    """The catalogue entries that might cure one of these findings, and would change this vLLM."""
    files, rehearsers = stage.files, stage.rehearsers
    names = conditions.candidates(findings, files.target, files.deployment.flags, files.drafter)
    names = [name for name in names if name not in rehearsers.patches]
    return conditions.unfixed(names, rehearsers.engine.package)


def offer_patches(stage: Stage, findings: list[Finding], ours: Sequence[str]) -> list[Finding]:
    """A patch is offered only for an error that a rehearsal with it no longer has."""
    deployment = stage.files.deployment
    model = as_operand(os.path.join(deployment.base or "", deployment.model))
    model = model if os.path.exists(model) else deployment.model
    for name in worth_trying(stage, findings):
        try:
            trial = stage.rehearse(f"Trying the patch {name}", patches=[name])
        except RefusedError:
            continue  # it collides with one of the user's
        remedy = Remedy(
            "patch",
            f"leave the files as they are, and serve with the patch {name}",
            ("vmend", "serve", model, *ours, "--patch", name, *deployment.args),
            patch=name,
        )
        findings = [
            _with_patch(each, remedy)
            if each.severity == "error" and _is_cured(each, trial, ())
            else each
            for each in findings
        ]
    return findings


def _with_patch(finding: Finding, patch: Remedy) -> Finding:
    """A cure that was proven makes guesses needless, and shows whose fault an exception was."""
    remedies = (*(each for each in finding.remedies if each.kind != "upgrade"), patch)
    fault = "vllm" if finding.code == "engine-error" else finding.fault
    return replace(finding, remedies=remedies, fault=fault)


def _is_cured(finding: Finding, trial: Diagnosis, look_alikes: Sequence[str]) -> bool:
    """Gone, and not merely out of reach: the trial must get as far as the error was met."""
    errors = [each for each in trial.findings if each.severity == "error"]
    if any(e.code in (finding.code, *look_alikes) and e.role == finding.role for e in errors):
        return False
    return trial.stages[finding._facts.get("stage", "load")] in ("passed", "failed")
