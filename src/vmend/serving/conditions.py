"""When each catalogue entry is needed. The rules themselves live in the entries' folders."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vmend import catalog
from vmend.catalog.subject import Subject
from vmend.findings import Finding, Remedy

if TYPE_CHECKING:
    from vmend.checkpoint import Checkpoint
    from vmend.deployment import Flags


class Condition(Protocol):
    """What an entry's `__init__.py` defines.

    An entry for a fault that no rehearsal reaches also defines RUNTIME_FAULT, the warning's text.
    """

    def may_cure(self, finding: Finding, subject: Subject) -> bool:
        """Whether this error looks like the entry's fault. Each yes costs an import of vLLM."""

    def needed(self, subject: Subject) -> bool:
        """Whether this model, with these flags, meets the fault in a vLLM that has it."""


@cache
def conditions() -> dict[str, Condition]:
    """Every entry's condition, by the entry's name."""
    folders = (found.name for found in pkgutil.iter_modules(catalog.__path__) if found.ispkg)
    return {
        folder.replace("_", "-"): import_module(f"{catalog.__name__}.{folder}")
        for folder in folders
    }


def needed(subject: Subject) -> list[str]:
    """The entries whose condition holds, going by the files and the flags alone."""
    return [name for name, entry in conditions().items() if entry.needed(subject)]


def candidates(
    findings: Sequence[Finding], target: Checkpoint, flags: Flags, drafter: Checkpoint | None = None
) -> list[str]:
    """The entries that may cure one of these errors, and so are worth a rehearsal."""
    subject = Subject(target, flags, drafter)
    errors = [finding for finding in findings if finding.severity == "error"]
    return [
        name
        for name, entry in conditions().items()
        if any(entry.may_cure(error, subject) for error in errors)
    ]


def unfixed(names: Sequence[str], package: Path, after: Sequence[str] = ()) -> list[str]:
    """Those of the entries that would change this vLLM, once it has the patches `after`."""
    return [name for name in names if _state(name, package, after) == "applies"]


def _state(name: str, package: Path, after: Sequence[str] = ()) -> str:
    from vmend.patching import judge, load_patches

    return judge(load_patches([*after, name]), package)[-1].state


def runtime_faults(
    target: Checkpoint,
    flags: Flags,
    package: Path,
    applied: Sequence[str],
    drafter: Checkpoint | None = None,
) -> list[Finding]:
    """Warnings of the faults that strike only while requests are served."""
    messages = {
        name: message
        for name, entry in conditions().items()
        if (message := getattr(entry, "RUNTIME_FAULT", None))
        and name not in applied
        and entry.needed(Subject(target, flags, drafter))
    }
    states = {name: _state(name, package) for name in messages}
    return [
        _warning(name, messages[name], fits=state == "applies")
        for name, state in states.items()
        if state in ("applies", "drifted")
    ]


def _warning(name: str, message: str, *, fits: bool) -> Finding:
    remedy = Remedy("patch", f"serve with the patch {name}, as `vmend serve` does", patch=name)
    if not fits:
        why = f"the patch {name} does not fit this vLLM; `vmend patch status {name}` says why"
        remedy = Remedy("upgrade", why)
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
