"""Repairs of names and files. No tensor's bytes change."""

from __future__ import annotations

from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.lint.names import stray_part
from vmend.repair.draft import Draft
from vmend.repair.result import Repair


def reencode(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    files = finding._facts["reencode"]
    draft = draft.with_documents(
        {file: draft.source.read_json(file) for file in files} | {**draft.edited}
    )
    return draft, Repair("reencode", f"save {', '.join(files)} as plain UTF-8")


def strip_prefix(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    """Remove what wrappers such as torch.compile left in front of the names, or inside them."""
    new, strays = {}, set()
    for name in draft.tensors:
        plain = name
        while stray := stray_part(plain):
            new[name] = plain = f".{plain}".replace(f".{stray}", ".", 1)[1:]
            strays.add(f"`{stray}`")
    taken = draft.tensors.keys() - new.keys()
    for old, name in new.items():
        if name in taken:
            raise RefusedError(f"without the prefix, {old} would be stored twice")
        taken.add(name)
    draft = draft.with_pieces_changed(new, lambda _, piece: piece._replace(name=new[piece.name]))
    description = f"strip {' and '.join(sorted(strays))} from the names of {len(new):,} tensors"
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
    wanted = {*finding.tensors} - draft.tensors.keys()
    forgotten = [
        shard
        for shard in draft.unread
        if not shard.problem and not wanted.isdisjoint(shard.tensors)
    ]
    after = draft.with_shards_read(forgotten)
    # A missing file is struck off only if the model loses nothing with it.
    missing = set(after.lost.values()) - after.shards.keys()
    harmless = finding.code == "shard-missing" and finding.severity != "error"
    from_another_checkpoint = bool(forgotten) and not draft.shards
    if not harmless and not from_another_checkpoint:
        missing -= {f for n, f in after.lost.items() if n.rpartition(".")[0] not in after.modules}
    after = after.without_files(missing)
    changes = {"with": [shard.name for shard in forgotten], "without": sorted(missing)}
    said = (f", {how} {', '.join(files)}" for how, files in changes.items() if files)
    description = f"rebuild the index{''.join(said)}"
    return after.with_index(), Repair("rebuild-index", description, finding.tensors)
