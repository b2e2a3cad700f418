"""Where a file rule and the rehearsal see one cause, report it once.

The rehearsal has the last word on which modules are quantized and which tensors are used.
Findings about bytes and values stand.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from vmend.diagnosis.names import module_of
from vmend.diagnosis.symptoms import Symptom
from vmend.diagnosis.wording import first_sentence, where
from vmend.findings import Finding
from vmend.ledger import Failure
from vmend.wording import first_of

# What the files could only guess at. The rehearsal reports these itself, or shows them wrong.
_REPLACED = (
    "flags-rejected",
    "precision-mismatch",
    "scale-missing",
    "weights-missing",
    "pooling-placeholder",
)
_KEPT_IF_CONFIRMED = ("head-missing", "head-incomplete", "stray-prefix")
_HIDES_TENSORS = ("bad-header", "lfs-pointer", "shard-truncated")
_OMITS_TENSORS = ("shard-missing", "file-not-indexed", "index-mismatch")
_SHARDS_DISAGREE = re.compile(r"some but not all shards|different quantization scheme", re.I)

Judged = Callable[[Finding], bool]  # whether the load that it speaks of was rehearsed to its end


class Merge:
    def __init__(self, symptoms: list[Symptom], failures: list[Failure], version: str) -> None:
        self.symptoms, self.failures = symptoms, failures  # those that no file finding explains
        self._version = version

    def file_findings(self, findings: list[Finding], judged: Judged) -> list[Finding]:
        # A file that is lost or unreadable explains more than the head that it held.
        by_depth = sorted(findings, key=lambda finding: finding.code in _KEPT_IF_CONFIRMED)
        merged = {id(finding): self._merge(finding, judged) for finding in by_depth}
        return [kept for finding in findings if (kept := merged[id(finding)])]

    def _merge(self, finding: Finding, judged: Judged) -> Finding | None:
        explains = _explains(finding)
        own = [symptom for symptom in self.symptoms if explains(symptom)]
        raised = [failure for failure in self.failures if _raises(finding, failure)]
        self.symptoms = [symptom for symptom in self.symptoms if not explains(symptom)]
        self.failures = [failure for failure in self.failures if failure not in raised]
        raised += [symptom.failure for symptom in own if symptom.failure]
        if finding.code == "head-incomplete":
            finding = _with_every_gap(finding, own)
        if raised:
            stop = f"vLLM {self._version} stops at {where(raised[0])}"
            notes = (*finding.notes, f"{stop} with {first_sentence(raised[0])}")
            return replace(finding, severity="error", effect="crashes", notes=notes)
        if own:
            effect = finding.effect if finding.code in _HIDES_TENSORS else "misloads"
            return replace(finding, severity="error", effect=effect)
        if not judged(finding):
            return finding
        if finding.code in _REPLACED:
            return None
        if finding.severity == "error" and finding.code in _KEPT_IF_CONFIRMED:
            return None
        if finding.severity == "error" and finding.code in (
            "exclusion-not-read",
            "config-rejected",
        ):
            return replace(finding, severity="warning")
        return finding


def _with_every_gap(finding: Finding, gaps: list[Symptom]) -> Finding:
    """The files show only the modules that every head has. The rehearsal knows the rest."""
    tensors = tuple(dict.fromkeys((*finding.tensors, *(gap.tensor for gap in gaps))))
    return replace(finding, tensors=tensors, message=f"the MTP head lacks {first_of(tensors)}")


def _explains(finding: Finding) -> Callable[[Symptom], bool]:
    def is_gap(symptom: Symptom) -> bool:
        return symptom.kind in ("missing", "never-loaded")

    if finding.code in ("head-missing", "head-incomplete"):
        return lambda symptom: is_gap(symptom) and symptom.role == "drafter"
    if finding.code in _HIDES_TENSORS and finding.code != "shard-truncated":
        return is_gap
    if finding.code in _OMITS_TENSORS:
        # Our names for absent tensors are inferred, so go by the block that they lie in.
        blocks = {module_of(module_of(name)) for name in finding.tensors}
        whole_head = any(name.startswith("mtp.") for name in finding.tensors)
        return lambda symptom: (
            is_gap(symptom)
            and (
                module_of(module_of(symptom.tensor)) in blocks
                or (whole_head and symptom.role == "drafter")
            )
        )
    if finding.code == "stray-prefix":
        return lambda symptom: is_gap(symptom) or symptom.kind == "unexpected"
    return lambda symptom: False


def _raises(finding: Finding, failure: Failure) -> bool:
    """Whether this is vLLM meeting what the file finding describes."""
    if finding.code == "shard-missing" and failure.kind == "FileNotFoundError":
        return True
    if finding.severity != "error" or failure.tensor:
        return False
    if finding.code == "flags-rejected":
        return failure.kind == "FlagsRejectedError"
    if finding.code == "precision-mismatch":
        return failure.stage == "build" and bool(_SHARDS_DISAGREE.search(failure.text))
    if finding.code == "stray-prefix":
        return failure.stage == "load"
    if finding.code == "config-rejected":
        return failure.stage in ("config", "build") and failure.kind != "FlagsRejectedError"
    if finding.code == "head-missing":
        return failure.stage == "config" and "speculative" in failure.site
    in_the_reader = "model_loader/" in failure.site and failure.stage == "load"
    return finding.code in (*_HIDES_TENSORS, *_OMITS_TENSORS) and in_the_reader
