"""Graft a donor's head: its tensors, its declaration and its exclusions."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from vmend.checkpoint import Checkpoint
from vmend.checkpoint.documents import CONFIG, Json
from vmend.checkpoint.modules import is_embedding
from vmend.errors import InputError
from vmend.repair.declaration import declared
from vmend.repair.donor import take_head
from vmend.repair.draft import Draft
from vmend.repair.drafter_names import drafter_names
from vmend.repair.fit import config_differences, tensor_differences
from vmend.repair.result import Repair

_MOST_DIFFERENCES = 4


def graft_head(draft: Draft, donor: Checkpoint) -> tuple[Draft, Repair]:
    """Add the donor's head in a file of its own, in place of any head that is there."""
    if not draft.config:
        raise InputError(f"{draft.source.name} has no {CONFIG}; give the checkpoint's folder")
    taken = take_head(donor, draft)
    refuse_donor(donor, config_differences(donor, taken.head, draft))

    replaced = bool(draft.head and draft.head.tensors)
    config, notes = declared(draft.config, taken)
    if config != draft.config:
        draft = draft.with_documents({CONFIG: config})
    draft = _without_head(draft).with_side_file("mtp", taken.pieces)
    if draft.head is None or not draft.head.tensors:
        raise InputError(f"{draft.source.name} has no place for the head of {donor.name}")
    refuse_donor(donor, tensor_differences(draft))
    draft = _with_exclusions(draft, notes)

    names = tuple(sorted(piece.name for piece in taken.pieces))
    done = "replace the head with that" if replaced else "graft the head"
    description = f"{done} of {donor.name} ({len(names):,} tensors)"
    return draft, Repair("graft-head", description, names, tuple(notes))


def needs_head(draft: Draft) -> bool:
    """Whether the files show the head to be absent, incomplete, damaged or of the wrong size."""
    head = draft.head
    if head is None or not head.tensors or any(map(head.owns, draft.lost)):
        return True
    if any(tensor.file in draft.damaged for tensor in islice(head.tensors.values(), 1)):
        return True
    return any(tensor_differences(draft))


def refuse_donor(donor: Checkpoint, differences: Iterable[str]) -> None:
    if found := [*islice(differences, _MOST_DIFFERENCES)]:
        raise InputError(f"the head of {donor.name} does not fit: {'; '.join(found)}")


def _without_head(draft: Draft) -> Draft:
    head = draft.head
    if head is None:
        return draft
    others = {file for name, file in draft.lost.items() if not head.owns(name)}
    forgotten = (s.name for s in draft.unread if s.tensors and all(map(head.owns, s.tensors)))
    draft = draft.without_files({*set(draft.lost.values()) - others, *forgotten})
    return draft.with_pieces_changed(head.tensors, lambda file, piece: None)


def _with_exclusions(draft: Draft, notes: list[str]) -> Draft:
    head, settings = draft.head, draft.quantization
    assert head is not None
    if settings is None:
        return draft
    if not settings.understood:
        notes.append(f"vmend cannot edit the exclusions of {settings.name}, so none was added")
        return draft
    modules = {name.rpartition(".")[0] for name in head.tensors}
    matrices = sorted(m for m in modules if m in draft.stored and not is_embedding(m))
    asked = drafter_names(draft.config, matrices)
    changes: dict[str, Json] = {}
    if quantized := [module for module in matrices if draft.stored[module]]:
        changes = settings.include(quantized, {m: asked[m] for m in quantized if m in asked})
        settings = settings.edited(changes)
    if plain := [module for module in matrices if not draft.stored[module]]:
        changes |= (excluded := settings.exclude(plain, asked))
        if renamed := [module for module in plain if module in asked]:
            # Some of these drafters know no shards. Asked again, a format adds the fused names.
            changes |= settings.edited(changes).exclude(renamed, asked)
        if excluded:
            notes.append(f"its unquantized modules are now listed under `{settings.exclusion_key}`")
    return draft.with_documents(changes)
