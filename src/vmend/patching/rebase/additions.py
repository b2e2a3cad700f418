"""Place new imports and definitions. Any place among their siblings will do for them."""

from __future__ import annotations

import ast

from vmend.patching.rebase.placing import Doubt, Splice, shifted
from vmend.patching.rebase.source import FUNCTIONS, Scope, Source, first_line, label_of
from vmend.patching.rebase.steps import Step, statements_of

_IMPORTS = (ast.Import, ast.ImportFrom)


def names_added(step: Step) -> list[str]:
    """The names of the imports or definitions that a step adds, if it does nothing else."""
    added, removed = statements_of(step.added), statements_of(step.removed)
    if not added or removed is None or step.patched.tree is None:
        return []
    is_top = not step.scope.name and not any(line[:1] in b" \t" for line in _code(step)[:1])
    if is_top and all(isinstance(node, _IMPORTS) for node in added + removed):
        return [name for name, _ in _imports(added).items() - _imports(removed).items()]
    first = next(at for at in range(step.new_start, step.new_end) if not step.patched.is_filler(at))
    owner = step.patched.owners[first]
    if removed or not (is_top or (owner not in step.old.scopes and owner[:-1] == step.scope.name)):
        return []
    labels = [label_of(node) for node in added if not isinstance(node, _IMPORTS)]
    return [*_imports(added), *filter(None, labels)] if all(labels) else []


def has_them(step: Step, new: Source, home: Scope) -> bool:
    """Whether NEW has all that the step adds. Raises if one of its names means something else."""
    added = statements_of(step.added) or []
    ours, theirs = _meanings(added), _meanings(_siblings(new, home))
    before = _meanings(_siblings(step.old, step.scope))
    for name in names_added(step):
        if theirs.get(name) not in (None, ours[name], before.get(name)):
            raise Doubt(f"NEW has a `{name}` of its own")
    return all(theirs.get(name) == ours[name] for name in names_added(step))


def add(step: Step, new: Source, home: Scope, used_at: int | None) -> Splice:
    """`used_at` is the first line of NEW at which the patch may use what the step adds."""
    added, siblings = statements_of(step.added) or [], _siblings(new, home)
    if not siblings:
        raise Doubt("NEW has no code there to put this beside")
    if all(isinstance(node, _IMPORTS) for node in added):
        have, wanted = _imports(siblings), names_added(step)
        lines = (line for n, line in _imports(added).items() if n in wanted and have.get(n) != line)
        at = _end_of_imports(siblings)
        return Splice(at, at, tuple(f"{line}\n".encode() for line in lines))
    olds = _siblings(step.old, step.scope)
    at = _after_last([node for node in olds if node.lineno <= step.start], siblings)
    at = max(at, 0 if home.name else _end_of_imports(siblings)) or siblings[-1].end_lineno or 0
    users = [node for node in siblings if used_at is not None and first_line(node) <= used_at]
    if not home.name and users[1:] and (users[-2].end_lineno or 0) < at:
        at = max(users[-2].end_lineno or 0, _end_of_imports(siblings))
    text = b"".join(shifted(step, siblings[0].col_offset - olds[0].col_offset if olds else 0))
    is_block = isinstance(added[0], (*FUNCTIONS, ast.ClassDef))
    gap = (b"\n",) * (2 if is_block and not home.name else 1)
    return Splice(at, at, (*gap, *(text.strip(b"\r\n") + b"\n").splitlines(keepends=True)))


def _code(step: Step) -> list[bytes]:
    return [line for line in step.added if line.strip()]


def _siblings(source: Source, scope: Scope) -> list[ast.stmt]:
    """The statements directly in a module or a class."""
    if not scope.name:
        return source.tree.body if source.tree else []
    classes = (n for n in ast.walk(source.tree or ast.Pass()) if isinstance(n, ast.ClassDef))
    return next((node.body for node in classes if first_line(node) == scope.start), [])


def _imports(statements: list[ast.stmt]) -> dict[str, str]:
    """Each name that they import, with a statement that imports it alone."""
    found = {}
    for node in statements:
        origin = ""
        if isinstance(node, ast.ImportFrom):
            origin = f"from {'.' * node.level}{node.module or ''} "
        for alias in node.names if isinstance(node, _IMPORTS) else ():
            found[alias.asname or alias.name] = f"{origin}import {ast.unparse(alias)}"
    return found


def _meanings(statements: list[ast.stmt]) -> dict[str, str]:
    defined = {label: ast.dump(node) for node in statements if (label := label_of(node))}
    return _imports(statements) | defined


def _end_of_imports(statements: list[ast.stmt]) -> int:
    end = first_line(statements[0])
    for node in statements:
        is_docstring = node is statements[0] and isinstance(node, ast.Expr)
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            break
        if is_docstring or isinstance(node, _IMPORTS):
            end = node.end_lineno or 0
    return end


def _after_last(olds: list[ast.stmt], news: list[ast.stmt]) -> int:
    """The end of what the last of `olds` that NEW still has became; 0 if it has none."""
    ends = {label_of(node) or ast.dump(node): node.end_lineno or 0 for node in news}
    labels = (label_of(node) or ast.dump(node) for node in reversed(olds))
    return next((ends[label] for label in labels if label in ends), 0)
