"""Needed when a Quark checkpoint stores some routed experts in 16 bits."""

from vmend.catalog.shared import OF_A_WRONG_BUILD
from vmend.checkpoint import Checkpoint
from vmend.report import Finding
from vmend.rules.subject import Subject


def may_cure(finding: Finding, subject: Subject) -> bool:
    in_experts = not finding.tensors or any(".experts" in name for name in finding.tensors)
    return isinstance(finding, OF_A_WRONG_BUILD) and in_experts and needed(subject)


def needed(subject: Subject) -> bool:
    target = subject.target
    unused_head = None if subject.flags.uses_head else target.head
    in_target = (m for m in _plain_experts(target) if not (unused_head and unused_head.owns(m)))
    return any(in_target) or bool(subject.drafter and _plain_experts(subject.drafter))


def _plain_experts(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.quantization is None or checkpoint.quantization.name != "quark":
        return []
    plain = (module for module, quantized in checkpoint.stored.items() if not quantized)
    return [module for module in plain if ".experts." in f"{module}."]
