"""Repairs that make the config say what the files hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vmend.checkpoint import Quantization
from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.repair.draft import Draft
from vmend.repair.result import Repair


def exclude(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    modules, settings = finding._facts["exclude"], _settings(draft)
    changes = settings.exclude(modules, finding._facts.get("prefixes"))
    description = f"exclude {_some(modules)} {_where(settings, changes)}"
    return draft.with_documents(changes), Repair("exclude", description, finding.tensors)


def include(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    modules, settings = finding._facts["include"], _settings(draft)
    changes = settings.include(modules, finding._facts.get("prefixes"))
    description = f"stop excluding {_some(modules)} {_where(settings, changes)}"
    return draft.with_documents(changes), Repair("include", description, finding.tensors)


def _settings(draft: Draft) -> Quantization:
    if draft.quantization is None:
        raise RefusedError("the checkpoint has no quantization config to edit")
    return draft.quantization


def _some(modules: Sequence[str]) -> str:
    return modules[0] if len(modules) == 1 else f"{len(modules):,} modules"


def _where(settings: Quantization, changes: Mapping[str, object]) -> str:
    if not changes:
        raise RefusedError("the config already says so, as far as its format can")
    others = "".join(f", and in {file}" for file in changes if file != settings.place.file)
    return f"under `{settings.exclusion_key}` in {settings.place.file}{others}"
