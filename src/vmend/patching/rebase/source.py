"""A file as statements and definitions, so that code is recognised however it is laid out."""

from __future__ import annotations

import ast
import copy
import re
import warnings
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from vmend.patching.core.unified import split_lines

Name = tuple[str, ...]  # as in ("LlamaModel", "forward"); empty for the whole file

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BODIES = ("body", "handlers", "orelse", "finalbody", "cases")
_COMMENT = re.compile(rb"(?:^|\s)#\s*(.*?)\s*$")


class Scope(NamedTuple):
    """The file, or a class, function or assignment in it. Lines count from 0, the end excluded."""

    name: Name
    start: int
    end: int


class Unit(NamedTuple):
    """A statement, the head of a compound one, or any other line."""

    start: int
    end: int
    indent: int
    key: str  # the same for any layout of the same code; empty for a blank line
    owner: Name
    is_comment: bool = False


class Source:
    def __init__(self, content: bytes, is_python: bool) -> None:
        self.content = content
        self.lines = split_lines(content)
        self.tree = parse(content) if is_python else None
        self.whole = Scope((), 0, len(self.lines))
        self._statement_units: dict[int, Unit] = {}

    @cached_property
    def scopes(self) -> dict[Name, Scope]:
        """Outer ones first. What a function defines is part of that function."""
        found: dict[Name, Scope] = {(): self.whole}

        def visit(parent: ast.AST, outer: Name) -> None:
            for node in statements_in(parent):
                if (label := label_of(node)) is None or _is_overload(node):
                    continue
                name = (*outer, label)
                while name in found:  # a setter, or another branch of an `if`
                    name = (*outer, f"{name[-1]}'")
                found[name] = Scope(name, first_line(node), node.end_lineno or 0)
                if isinstance(node, ast.ClassDef):
                    visit(node, name)

        if self.tree:
            visit(self.tree, ())
        return found

    @cached_property
    def owners(self) -> list[Name]:
        """The innermost scope of each line."""
        owners: list[Name] = [()] * len(self.lines)
        for name, start, end in self.scopes.values():
            owners[start:end] = [name] * (end - start)
        return owners

    @cached_property
    def string_lines(self) -> set[int]:
        """The lines inside a string other than a docstring, whose indentation is data."""
        nodes = [*ast.walk(self.tree)] if self.tree else []
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings = (n for n in nodes if isinstance(n, ast.Constant | ast.JoinedStr))
        return {
            at
            for node in strings
            if node not in docstrings and re.search(rb"'''|\"\"\"", self.lines[node.lineno - 1])
            for at in range(node.lineno, node.end_lineno or 0)
        }

    def text(self, start: int, end: int) -> bytes:
        return b"".join(self.lines[start:end])

    def spans(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The lines of each unit."""
        while start < end:
            stop = self._statements[start][1] if start in self._statements else start + 1
            yield start, stop
            start = stop

    def units(self, start: int, end: int, *, by_line: bool = False) -> list[Unit]:
        """Without the blank lines."""
        if by_line:
            units = map(self._line, range(start, end))
        else:
            units = map(self._unit, (at for at, _ in self.spans(start, end)))
        return [unit for unit in units if unit.key]

    def is_filler(self, at: int) -> bool:
        return self.lines[at].strip()[:1] in (b"", b"#")

    def _line(self, at: int) -> Unit:
        line = self.lines[at]
        key = line.strip().decode(errors="surrogateescape")
        is_comment = self.tree is not None and key.startswith("#")
        return Unit(at, at + 1, len(line) - len(line.lstrip()), key, self.owners[at], is_comment)

    def _unit(self, at: int) -> Unit:
        if at not in self._statements:
            return self._line(at)
        if at not in self._statement_units:
            node, end, is_head = self._statements[at]
            comments = (found[1] for n in self.lines[at:end] if (found := _COMMENT.search(n)))
            key = _normalised(node, is_head, self.lines[at])
            key += "".join(f"\0{each.decode(errors='replace')}" for each in comments)
            self._statement_units[at] = self._line(at)._replace(end=end, key=key)
        return self._statement_units[at]

    @cached_property
    def _statements(self) -> dict[int, tuple[ast.AST, int, bool]]:
        """By first line: the node, its end, and whether that is only the end of its head."""
        found: dict[int, tuple[ast.AST, int, bool]] = {}
        pending: list[ast.stmt] = [*self.tree.body] if self.tree else []
        shared = set()
        while pending:
            node = pending.pop()
            inner = [*_children(node)]
            pending += inner
            if self.lines[node.lineno - 1][: node.col_offset].strip():
                shared.add(node.lineno - 1)  # after a `;` or a `:`, so the line's text must do
                continue
            for decorator in getattr(node, "decorator_list", ()):
                found[decorator.lineno - 1] = decorator, decorator.end_lineno, False
            end = first_line(inner[0]) if inner else node.end_lineno or 0
            while inner and end > node.lineno and self.is_filler(end - 1):
                end -= 1
            if end >= node.lineno and not isinstance(node, ast.Match):
                found[node.lineno - 1] = node, end, bool(inner)
        return {at: s for at, s in found.items() if shared.isdisjoint(range(at, s[1]))}


@lru_cache(maxsize=256)
def source_of(path: str, content: bytes) -> Source:
    return Source(content, path.endswith((".py", ".pyi")))


def parse(content: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):
        return None


def first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return (decorators[0] if decorators else node).lineno - 1


def label_of(node: ast.stmt) -> str | None:
    """The name that a statement defines."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return None


def statements_in(parent: ast.AST) -> Iterator[ast.stmt]:
    """Those that run in the parent's own scope, also under `if`, `try` and the like."""
    for node in _children(parent):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from statements_in(node)


def _is_overload(node: ast.stmt) -> bool:
    decorators = node.decorator_list if isinstance(node, FUNCTIONS) else []
    return any(ast.unparse(each) in ("overload", "typing.overload") for each in decorators)


def _children(node: ast.AST) -> Iterator[ast.stmt]:
    for child in (child for body in _BODIES for child in getattr(node, body, ())):
        if isinstance(child, ast.stmt):
            yield child
        else:  # an `except` or a `case`
            yield from _children(child)


def _normalised(node: ast.AST, is_head: bool, line: bytes) -> str:
    match node:
        case ast.Expr(ast.Constant(str(docstring))):
            return repr(" ".join(docstring.split()))
        case ast.expr():
            return f"@{ast.unparse(node)}"
    if is_head:
        node = copy.copy(node)
        vars(node).update({body: [] for body in (*_BODIES, "decorator_list")})
    return "el" * line.lstrip().startswith(b"elif") + ast.unparse(node).strip()
