"""Repairs of names and files. No tensor's bytes change."""

from __future__ import annotations

from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.repair.draft import Draft
from vmend.repair.result import Repair


def reencode(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    files = finding._facts["reencode"]
    draft = draft.with_documents(
        {file: draft.source.read_json(file) for file in files} | {**draft.edited}
    )
    return draft, Repair("reencode", f"save {', '.join(files)} as plain UTF-8")


def strip_prefix(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    prefix: str = finding._facts["prefix"]
    names = finding.tensors or [name for name in draft.tensors if name.startswith(prefix)]
    # A wrapper around each layer leaves its name in the middle of the tensor's.
    new = {name: f".{name}".replace(f".{prefix}", ".")[1:] for name in names}
    taken = draft.tensors.keys() - new.keys()
    for old, name in new.items():
        if name in taken:
            raise RefusedError(f"without the prefix, {old} would be stored twice")
        taken.add(name)
    draft = draft.with_pieces_changed(new, lambda _, piece: piece._replace(name=new[piece.name]))
    description = f"strip `{prefix}` from the names of {len(new):,} tensors"
    return draft, Repair("strip-prefix", description, tuple(new))


def drop_duplicates(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    stale = {(file, name) for file, name in finding._facts["stale"]}
    names = {name for _, name in stale}
    after = draft.with_pieces_changed(names, lambda f, p: None if (f, p.name) in stale else p)
    if gone := sorted(names - after.tensors.keys()):
        raise RefusedError(f"no copy of {gone[0]} would be left")
    files = ", ".join(sorted({file for file, _ in stale}))
    description = f"drop {len(stale):,} stale {'copies' if len(stale) > 1 else 'copy'} from {files}"
    return after, Repair("drop-duplicates", description, tuple(sorted(names)))


def rebuild_index(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    """List what the shards hold, with the files that the index forgot."""
    forgotten = [
        shard
        for shard in draft.unread
        if not shard.problem and not shard.tensors.keys() <= draft.tensors.keys()
        if finding.code == "shard-missing" or (finding.file or shard.name) == shard.name
    ]
    after = draft.with_shards_read(forgotten)
    # A missing file is struck off only if nothing is lost with it. If all are missing, the index
    # is left over from another checkpoint.
    needed = {f for name, f in after.lost.items() if name.rpartition(".")[0] not in after.modules}
    stale_index = not draft.shards and bool(forgotten)
    after = after.without_files(set(after.lost.values()) - (set() if stale_index else needed))
    added = ", ".join(shard.name for shard in forgotten)
    description = f"rebuild the index{f', adding {added}' if added else ''}"
    return after.with_index(), Repair("rebuild-index", description, finding.tensors)
