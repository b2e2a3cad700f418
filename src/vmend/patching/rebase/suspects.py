"""Find what a merged patch's added lines use that OLD had and NEW has not."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vmend.patching.core.model import Change, Problem
from vmend.patching.rebase.release import Release
from vmend.patching.rebase.source import FUNCTIONS, source_of
from vmend.patching.rebase.steps import steps_between
from vmend.patching.rebase.symbols import Place, Symbols

_OF_A_CLASS = r"def %s\(|^    %s *[:=].*[^,\n]$"
# How vLLM's source defines an attribute or a keyword, and how it otherwise mentions one.
_DEFINES = {
    "attribute": rf"{_OF_A_CLASS}|\.%s *(?::[^=\n]+)?=[^=]",
    "keyword": r"^\s+%s *:|\bdef \w+\((?:[^()]*[\s,])?%s\b",
}
_MENTIONS = {"attribute": rf"""{_OF_A_CLASS}|\.%s\b|["']%s["']""", "keyword": r"\b%s\b"}


class _Use(NamedTuple):
    kind: str
    text: str  # as the patch spells it
    word: str | None  # of an attribute or a keyword
    exists: bool | None  # None where the source does not tell
    path: str
    line: int
    is_set: bool


def suspects(
    old: Release, on_old: Mapping[str, Change], new: Release, on_new: Mapping[str, Change]
) -> list[Problem]:
    """`old` and `new` are without the patch, and the changes are what it does to each."""
    before: dict[tuple[str, str], bool | None] = {}
    for use in _uses(old, on_old):
        before[use.kind, use.text] = before.get((use.kind, use.text)) or use.exists
    problems: dict[tuple[str, str, str], Problem] = {}
    for use in _uses(new, on_new):
        key = use.kind, use.text
        if (use.exists and not use.is_set) or key not in before or (use.path, *key) in problems:
            continue
        if (use.exists is False and before[key]) or _has_vanished(use, old, new, on_old):
            why = f"the {use.kind} `{use.text}` is in OLD, but not in NEW"
            line = source_of(use.path, on_new[use.path].after or b"").lines[use.line - 1]
            found = (line.rstrip().decode(errors="replace"),)
            problems[use.path, use.kind, use.text] = Problem(why, use.path, use.line, found=found)
    return [*problems.values()]


def _has_vanished(use: _Use, old: Release, new: Release, changes: Mapping[str, Change]) -> bool:
    """For an object of unknown class: OLD defined the word, and NEW has it nowhere."""
    if use.word is None or any(new.search(use.word, _MENTIONS[use.kind])):
        return False
    definers = {*old.search(use.word, _DEFINES[use.kind])}
    if use.is_set:  # setting it raises nothing, but nothing in NEW reads it
        return not changes.keys().isdisjoint(definers)
    patched = old.with_edits({path: change.after for path, change in changes.items()})
    return bool(definers) and definers.issuperset(patched.search(use.word, _DEFINES[use.kind]))


def _uses(release: Release, changes: Mapping[str, Change]) -> Iterator[_Use]:
    symbols = Symbols(release.with_edits({path: change.after for path, change in changes.items()}))
    for path, (before, after) in changes.items():
        patched = source_of(path, after or b"")
        if patched.tree is None:
            continue
        steps = steps_between(source_of(path, before or b""), patched)
        added = {at + 1 for step in steps for at in range(step.new_start, step.new_end)}
        for node, place in _nodes(patched.tree, Place(path), added):
            for kind, text, word, exists, line in _uses_in(node, place, symbols):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                yield _Use(kind, text, word, exists, path, line, is_set)


def _nodes(parent: ast.AST, place: Place, lines: set[int]) -> Iterator[tuple[ast.AST, Place]]:
    """The nodes on those lines, less those that the patch itself expects to be missing."""
    is_scope = isinstance(parent, (*FUNCTIONS, ast.ClassDef))
    for node in ast.iter_child_nodes(parent):
        first = min(getattr(n, "lineno", 0) for n in (node, *getattr(node, "decorator_list", ())))
        if first and lines.isdisjoint(range(first, getattr(node, "end_lineno", 0) + 1)):
            continue
        if isinstance(parent, ast.Try) and node in parent.body and _is_a_fallback(parent):
            continue
        there = place.inside(parent) if is_scope and isinstance(node, ast.stmt) else place
        if getattr(node, "lineno", None) in lines:
            yield node, there
        yield from _nodes(node, there, lines)


def _is_a_fallback(node: ast.Try) -> bool:
    caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
    return any(name in caught for name in ("ImportError", "ModuleNotFoundError", "AttributeError"))


def _uses_in(
    node: ast.AST, place: Place, symbols: Symbols
) -> Iterator[tuple[str, str, str | None, bool | None, int]]:
    match node:
        case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
            yield "name", name, None, symbols.lookup(name, place) != "missing", node.lineno
        case ast.Attribute(owner, name) if not _is_asked_for(name, place):
            is_known = isinstance(symbols.of(owner, place), Place) or _is_super(owner)
            exists = symbols.of(node, place) != "missing" if is_known else None
            yield "attribute", ast.unparse(node), name, exists, node.end_lineno or node.lineno
        case ast.Import() | ast.ImportFrom():
            module = f"{'.' * getattr(node, 'level', 0)}{getattr(node, 'module', None) or ''}"
            for alias in node.names:
                text = f"{module}.{alias.name}" if module.strip(".") else module + alias.name
                exists = symbols.imported(node, alias, place) != "missing"
                yield "import", text, None, exists, alias.lineno
        case ast.Call(function, keywords=keywords):
            called = symbols.of(function, place)
            for keyword in (each for each in keywords if each.arg):
                text, word = f"{ast.unparse(function)}({keyword.arg}=)", str(keyword.arg)
                yield "keyword", text, word, symbols.takes(called, word), keyword.lineno


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "super"


def _is_asked_for(attribute: str, place: Place) -> bool:
    """Whether the function around a use tests for the attribute with `hasattr`."""
    for node in ast.walk(place.nesting[-1]) if place.nesting else ():
        match node:
            case ast.Call(ast.Name("hasattr"), [_, ast.Constant(name)]) if name == attribute:
                return True
    return False
