"""When each catalogue entry is needed. The rules themselves live in the entries' folders."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vmend import catalog
from vmend.findings import Finding, Remedy

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags


class Condition(Protocol):
    """What an entry's `__init__.py` defines.

    An entry for a fault that no rehearsal reaches also defines RUNTIME_FAULT, the warning's text.
    """

    def may_cure(self, finding: Finding) -> bool:
        """Whether this error looks like the entry's fault."""

    def needed(self, checkpoint: Checkpoint, flags: Flags) -> bool:
        """Whether this model, with these flags, meets the fault in a vLLM that has it."""


@cache
def conditions() -> dict[str, Condition]:
    """Every entry's condition, by the entry's name."""
    folders = (found.name for found in pkgutil.iter_modules(catalog.__path__) if found.ispkg)
    return {
        folder.replace("_", "-"): import_module(f"{catalog.__name__}.{folder}")
        for folder in folders
    }


def needed(checkpoint: Checkpoint, flags: Flags) -> list[str]:
    """The entries whose condition holds, going by the files and the flags alone."""
    return [name for name, entry in conditions().items() if entry.needed(checkpoint, flags)]


def candidates(findings: Sequence[Finding], checkpoint: Checkpoint, flags: Flags) -> list[str]:
    """The entries worth rehearsing for these findings."""
    errors = [finding for finding in findings if finding.severity == "error"]
    return [
        name
        for name, entry in conditions().items()
        if errors and (any(map(entry.may_cure, errors)) or entry.needed(checkpoint, flags))
    ]


def unfixed(names: Sequence[str], package: Path) -> list[str]:
    """Those of the entries that would change this vLLM."""
    if not names:
        return []
    from vmend.patching import judge, load_patches

    states = {status.name: status.state for status in judge(load_patches(names), package)}
    return [name for name in names if states[name] == "applies"]


def runtime_faults(
    checkpoint: Checkpoint, flags: Flags, package: Path, applied: Sequence[str]
) -> list[Finding]:
    """Warnings of the faults that strike only while requests are served."""
    messages = {
        name: message
        for name, entry in conditions().items()
        if (message := getattr(entry, "RUNTIME_FAULT", None))
        and name not in applied
        and entry.needed(checkpoint, flags)
    }
    return [_warning(name, messages[name]) for name in unfixed([*messages], package)]


def _warning(name: str, message: str) -> Finding:
    remedy = Remedy("patch", f"serve with the patch {name}, as `vmend serve` does", patch=name)
    return Finding(
        "runtime-fault",
        "warning",
        message,
        remedies=(remedy,),
        fault="vllm",
        effect="crashes",
        role="drafter",
        notes=("no rehearsal reaches this: it follows from the flags, the model and vLLM's code",),
    )
