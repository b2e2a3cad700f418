"""Repairs of a config that vLLM rejects or misreads. Later rounds add what exclusions it lacks."""

from __future__ import annotations

import copy

from vmend.checkpoint import Checkpoint
from vmend.checkpoint.documents import CONFIG, section
from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.repair.declaration import declared
from vmend.repair.donor import take_head
from vmend.repair.draft import Draft
from vmend.repair.fit import config_differences
from vmend.repair.head import refuse_donor
from vmend.repair.result import Repair
from vmend.repair.settings import hidden_settings, usable_exclusions


def reencode(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    files = finding._facts["reencode"]
    draft = draft.with_documents(
        {file: draft.source.read_json(file) for file in files} | {**draft.edited}
    )
    return draft, Repair("reencode", f"save {', '.join(files)} as plain UTF-8")


def unhide_settings(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    settings = draft.quantization
    assert settings is not None
    file, (*parents, key) = settings.place
    document = copy.deepcopy(draft.documents[file])
    del section(document, *parents)[key]
    description = f"remove {settings.place}, which hides {hidden_settings(settings)}"
    return draft.with_documents({file: document}), Repair("unhide-settings", description)


def clean_exclusions(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    settings = draft.quantization
    assert settings is not None
    place, key = settings.place, settings.exclusion_key
    while (usable := usable_exclusions(draft.quantization)) is not None:  # slow regexes show singly
        documents = {place.file: copy.deepcopy(draft.documents[place.file])}
        place.block(documents)[key] = usable
        draft = draft.with_documents(documents)
    description = f"keep only what vLLM can read under `{key}` in {place.file}"
    return draft, Repair("clean-exclusions", description)


def declare_head(draft: Draft, donor: Checkpoint | None) -> tuple[Draft, Repair]:
    """Make the config describe the head that is there. Per-layer values need a donor."""
    taken = take_head(donor or draft.source, draft)
    refuse_donor(taken.checkpoint, config_differences(taken.checkpoint, taken.head, draft))
    config, notes = declared(draft.config, taken)
    if not notes:
        raise RefusedError("the config describes the head already")
    repair = Repair("declare-head", f"describe the head in {CONFIG}", notes=tuple(notes))
    return draft.with_documents({CONFIG: config}), repair
