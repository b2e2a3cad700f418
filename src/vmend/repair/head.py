"""Graft a donor's head: its tensors, its declaration and its exclusions."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from vmend.checkpoint import Checkpoint, Head
from vmend.checkpoint.documents import CONFIG, Json, section, setting
from vmend.checkpoint.heads import DECLARING_KEYS
from vmend.checkpoint.modules import is_embedding
from vmend.errors import InputError
from vmend.repair.donor import DonorHead, take_head
from vmend.repair.draft import Draft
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
    config, notes = _declared(draft.config, taken)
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
    changes: dict[str, Json] = {}
    if quantized := [module for module in matrices if draft.stored[module]]:
        changes = settings.include(quantized)
        settings = settings.edited(changes)
    if plain := [module for module in matrices if not draft.stored[module]]:
        changes |= (excluded := settings.exclude(plain))
        if excluded:
            notes.append(f"its unquantized modules are now listed under `{settings.exclusion_key}`")
    return draft.with_documents(changes)


def _declared(config: Json, taken: DonorHead) -> tuple[Json, list[str]]:
    """The config with the head declared, and with its per-layer lists covering the head."""
    config, notes = copy.deepcopy(config), []
    text = section(config, "text_config") or config
    key = _declaring_key(config, taken.head)
    declared = setting(config, key)
    if type(declared) is not int or declared < (taken.layers if taken.checkpoint.config else 1):
        text[key] = declared = taken.layers
        if key in config:
            config[key] = declared
        notes.append(f"{CONFIG} now declares the head: `{key}` is {declared}")
    depth = text.get("num_hidden_layers")
    if type(depth) is int:
        for name, values, how in [*_list_extensions(text, depth, declared, taken)]:
            text[name] = [*text[name], *values]
            notes.append(f"`{name}` now covers the head, {how}")
    return config, notes


def _declaring_key(config: Json, head: Head) -> str:
    in_use = (key for key in DECLARING_KEYS if setting(config, key))
    zeroed = (key for key in DECLARING_KEYS if setting(config, key) is not None)
    qwen35 = str(config.get("model_type")).startswith("qwen3_5")
    usual = "mtp_num_hidden_layers" if qwen35 else "num_nextn_predict_layers"
    return next(in_use, None) or head.key or next(zeroed, usual)


def _list_extensions(
    text: Json, depth: int, layers: int, taken: DonorHead
) -> Iterator[tuple[str, list[Any], str]]:
    """Exporters cut per-layer lists to the model's own layers; some families index past them."""
    donor = taken.checkpoint.config
    donor_depth = setting(donor, "num_hidden_layers")
    for name, ours in text.items():
        if not isinstance(ours, list) or len(ours) != depth or "token" in name:
            continue
        theirs = setting(donor, name)
        if isinstance(theirs, list) and type(donor_depth) is int:
            if donor_depth < len(theirs) <= donor_depth + layers:
                yield name, theirs[donor_depth:], "with the donor's values"
        elif not donor and "step3p" in taken.head.layout.families and name != "architectures":
            yield name, _continued(ours, layers), "by a guess, since the donor has no config"


def _continued(values: list[Any], count: int) -> list[Any]:
    """The next values of a list that repeats; else its commonest value."""
    for period in range(1, len(values) // 2 + 1):
        if values[period:] == values[:-period]:
            return [values[(len(values) + n) % period] for n in range(count)]
    counts = Counter(map(repr, values))
    return [max(values, key=lambda value: counts[repr(value)])] * count
