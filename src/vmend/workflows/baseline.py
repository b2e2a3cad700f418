"""`--base`: compare a checkpoint with the model that it was made from."""

from dataclasses import dataclass, replace

from vmend.checkpoint import Checkpoint, open_checkpoint
from vmend.errors import InputError
from vmend.report import Finding, Report, Stage, Typed, codes
from vmend.report.comparison import Comparison
from vmend.rules.base import config, side_files, template, tokenizer, weights
from vmend.rules.subject import Subject
from vmend.values.comparing import compare_weights
from vmend.workflows.divergence import measure_divergence
from vmend.workflows.scope import Baseline

_FILE_RULES = (
    config.differences,
    tokenizer.differences,
    template.differences,
    side_files.generation,
    side_files.pooling,
    side_files.processor,
)


@dataclass(frozen=True)
class Differences:
    findings: list[Typed]
    comparison: Comparison
    not_checked: list[str]

    def added_to(self, report: Report) -> Report:
        # The base tells why a weight has the wrong size, so only that finding is kept.
        named = {name for finding in self.findings for name in finding.tensors}
        kept = [
            each
            for each in report.findings
            if not (isinstance(each, codes.WrongMagnitude) and named.issuperset(each.tensors))
        ]
        findings = (*kept, *(each for each in self.findings if not _repeats(each, kept)))
        stages = dict(report.stages)
        if any(finding.severity == "error" for finding in self.findings):
            stages[Stage.FILES.value] = "failed"
        return replace(
            report,
            findings=findings,
            stages=stages,
            comparison=self.comparison,
            not_checked=(*report.not_checked, *self.not_checked),
        )


def open_base(name: str, subject: Subject) -> Checkpoint:
    base = open_checkpoint(name, token=subject.deployment.hub_token)
    if not base.tensors:
        raise InputError(f"the base {name} has no weights in safetensors")
    for shard in base.loaded_shards:
        if shard.problem:
            raise InputError(f"the base's {base.path_of(shard.name)} is damaged: {shard.problem.reason}")
    if absent := [*base.lost_files, *base.absent_parts]:
        raise InputError(f"the base's {base.path_of(absent[0])} is missing")
    return base


def compare(subject: Subject, baseline: Baseline) -> Differences:
    base = open_base(baseline.model, subject)
    compared = compare_weights(subject.target, base, everything=subject.deep)
    findings = [*weights.findings(subject, base, compared), *file_differences(subject, base)]
    comparison, not_checked = weights.comparison(base, compared), [*weights.not_compared(compared)]
    if baseline.kld:
        measured = measure_divergence(subject, base, baseline)
        if isinstance(measured, Typed):
            findings.append(measured)
        else:
            comparison = replace(comparison, divergence=measured)
    return Differences(findings, comparison, not_checked)


def file_differences(subject: Subject, base: Checkpoint) -> list[Typed]:
    return [finding for rule in _FILE_RULES for finding in rule(subject, base)]


def _repeats(finding: Typed, others: list[Finding]) -> bool:
    """Whether `--deep` has reported the same NaNs or zeros."""
    if not isinstance(finding, codes.WeightsDiffer) or not finding.tensors:
        return False
    errors = (each for each in others if each.severity == finding.severity)
    known = {name for each in errors if isinstance(each, codes.BadWeights) for name in each.tensors}
    return known.issuperset(finding.tensors)
