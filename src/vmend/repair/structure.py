"""Repairs of names and files. No tensor's bytes change."""

from __future__ import annotations

from vmend.errors import RefusedError
from vmend.findings import Finding
from vmend.lint.names import stray_part
from vmend.repair.draft import Draft
from vmend.repair.result import Repair
from vmend.repair.shard import Piece


def without_wrappers(name: str) -> str:
    while stray := stray_part(name):
        name = f".{name}".replace(f".{stray}", ".", 1)[1:]
    return name


def strip_prefix(draft: Draft, finding: Finding) -> tuple[Draft, Repair]:
    """Remove what wrappers such as torch.compile left in front of the names, or inside them."""
    # The check knows some stray roots only by the model's family.
    root = finding._facts.get("prefix", "")
    rooted = {name: name.removeprefix(root) for name in finding.tensors}
    plain = {name: without_wrappers(rooted.get(name, name)) for name in draft.tensors}
    new = {old: name for old, name in plain.items() if name != old}
    strays = {f"`{stray_part(name) or root}`" for name in new}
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
    # The check may have seen an index of our own making, or holes in place of the bytes.
    for file, piece in draft.pieces():
        if (file, piece.name) in stale and not _is_spare(piece, after.piece(piece.name), draft):
            raise RefusedError(f"nothing tells which copy of {piece.name} is meant")
    files = _some(sorted({file for file, _ in stale}))
    description = f"drop {len(stale):,} stale {'copies' if len(stale) > 1 else 'copy'} from {files}"
    return after, Repair("drop-duplicates", description, tuple(sorted(names)))


def _is_spare(piece: Piece, kept: Piece, draft: Draft) -> bool:
    return draft.is_indexed(kept) or next(piece.chunks(), b"") == next(kept.chunks(), b"")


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
    said = (f", {how} {_some(files)}" for how, files in changes.items() if files)
    description = f"rebuild the index{''.join(said)}"
    return after.with_index(), Repair("rebuild-index", description, finding.tensors)


def _some(files: list[str]) -> str:
    return ", ".join(files) if len(files) <= 2 else f"{files[0]} and {len(files) - 1} more files"
