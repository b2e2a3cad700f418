"""The names that a module, a class or a function binds."""

from __future__ import annotations

import ast
from functools import lru_cache

from vmend.patching.rebase.source import FUNCTIONS, statements_in

Binding = tuple[ast.AST, ast.alias | None]  # what binds the name, and for an import which part


@lru_cache(maxsize=4096)
def bindings_of(scope: ast.AST) -> dict[str, list[Binding]]:
    found: dict[str, list[Binding]] = {}
    pending = [(scope, node) for node in reversed([*ast.iter_child_nodes(scope)])]
    while pending:
        parent, node = pending.pop()
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.setdefault(node.name, []).append((node, None))
                continue
            case ast.alias(name, asname):
                found.setdefault(asname or name.partition(".")[0], []).append((parent, node))
            case ast.arg(name):
                found.setdefault(name, []).append((node, None))
            case ast.Name(name, ast.Store()) if not isinstance(parent, ast.AugAssign):
                found.setdefault(name, []).append((parent, None))
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                found.setdefault(name, []).append((node, None))
        pending += [(node, child) for child in reversed([*ast.iter_child_nodes(node)])]
    return found


@lru_cache(maxsize=1024)
def stored_on_self(owner: ast.AST) -> dict[str, list[tuple[ast.AST, ast.AST]]]:
    """The attributes that a class's methods set, with each method and statement that does."""
    found: dict[str, list[tuple[ast.AST, ast.AST]]] = {}
    for method in (node for node in statements_in(owner) if isinstance(node, FUNCTIONS)):
        for parent in ast.walk(method):
            for node in () if isinstance(parent, ast.AugAssign) else ast.iter_child_nodes(parent):
                match node, parent:
                    case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()), _:
                        found.setdefault(name, []).append((method, parent))
                    case ast.Constant(str(name)), ast.Call(function):
                        if any(w in ast.unparse(function) for w in ("register_", "setattr")):
                            found.setdefault(name, []).append((method, parent))
    return found


@lru_cache(maxsize=64)
def strings_in(tree: ast.AST) -> set[str]:
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {each for each in strings if isinstance(each, str)}
