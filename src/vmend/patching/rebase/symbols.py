"""What a name means in a vLLM tree, as far as its source tells without running it."""

from __future__ import annotations

import ast
import builtins
import posixpath
from collections.abc import Iterator
from typing import Literal, NamedTuple

from vmend.patching.rebase.bindings import Binding, bindings_of, stored_on_self, strings_in
from vmend.patching.rebase.release import Release
from vmend.patching.rebase.source import FUNCTIONS, parse, statements_in

_DEEPEST = 16  # of imports, bases and assignments that are followed
_MOST_BINDINGS = 3  # of one name that are followed
_LISTS = ("list", "set", "deque", "Sequence", "Iterable")
_OF_EVERY_MODULE = {*vars(builtins), "__file__", "__path__", "__class__"}


class Place(NamedTuple):
    """A module, and the classes and functions around some code in it, outermost first."""

    path: str
    nesting: tuple[ast.AST, ...] = ()

    def inside(self, node: ast.AST) -> Place:
        return Place(self.path, (*self.nesting, node))


class Many(NamedTuple):
    """A list of instances, or a dict with them as its values."""

    element: Place
    is_dict: bool


# A place stands for its module, for its class or an instance of that, or for its function.
Meaning = Place | Many | Literal["unknown", "missing"]


class Symbols:
    def __init__(self, release: Release) -> None:
        self._release = release

    def of(self, node: ast.AST | None, place: Place, depth: int = 0) -> Meaning:
        """The meaning of an expression or an annotation."""
        match node if depth < _DEEPEST else None:
            case ast.Name(name):
                return self.lookup(name, place, depth)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                classes = [at for at, n in enumerate(place.nesting) if isinstance(n, ast.ClassDef)]
                if classes:
                    owner = Place(place.path, place.nesting[: classes[-1] + 1])
                    return self._of_classes([*self._lineage(owner, depth)][1:], name, depth)
            case ast.Attribute(ast.Name("self") as value, name):
                itself = self.of(value, place, depth + 1)
                meaning = self.member(itself, name, depth)
                is_left = meaning == "missing" and self._is_left_to_a_subclass(itself, name)
                return "unknown" if is_left else meaning
            case ast.Attribute(value, name):
                return self.member(self.of(value, place, depth + 1), name, depth)
            case ast.Subscript(value, index) if not isinstance(index, ast.Slice):
                if isinstance(many := self.of(value, place, depth + 1), Many):
                    return many.element
            case ast.Call(ast.Attribute(value, "get" | "pop" | "popleft" | "values" as method)) if (
                isinstance(many := self.of(value, place, depth + 1), Many)
            ):
                return Many(many.element, False) if method == "values" else many.element
            case ast.Call(function):
                called = self.of(function, place, depth + 1)
                if isinstance(called, Place) and called.nesting:
                    return self._result_of(called, depth)
        return "unknown"

    def lookup(self, name: str, place: Place, depth: int = 0) -> Meaning:
        for level in reversed(range(len(place.nesting))):
            scope, there = place.nesting[level], Place(place.path, place.nesting[: level + 1])
            if isinstance(scope, ast.ClassDef) and level < len(place.nesting) - 1:
                continue  # a method does not see its class's names
            if found := bindings_of(scope).get(name):
                outer = Place(place.path, place.nesting[:level])
                is_method = outer.nesting and isinstance(outer.nesting[-1], ast.ClassDef)
                if is_method and name in ("self", "cls"):
                    return outer
                return self._bound(found, there, depth)
        meaning = self._global(place.path, name, depth)
        return "unknown" if meaning == "missing" and name in _OF_EVERY_MODULE else meaning

    def member(self, owner: Meaning, name: str, depth: int = 0) -> Meaning:
        if not isinstance(owner, Place) or depth >= _DEEPEST:
            return "unknown"
        if owner.nesting:
            is_class = isinstance(owner.nesting[-1], ast.ClassDef)
            lineage = [*self._lineage(owner, depth)] if is_class else []
            return self._of_classes(lineage, name, depth) if lineage else "unknown"
        if owner.path.endswith("__init__.py"):
            inner = self._module_at(posixpath.join(posixpath.dirname(owner.path), name))
            if inner != "missing":
                return inner
        return self._global(owner.path, name, depth)

    def imported(self, node: ast.AST, alias: ast.alias, place: Place, depth: int = 0) -> Meaning:
        if not isinstance(node, ast.ImportFrom):
            return self._module(alias.name, 0, place)
        module = self._module(node.module or "", node.level, place)
        if module == "missing" or alias.name == "*":
            return module
        return self.member(module, alias.name, depth + 1)

    def takes(self, called: Meaning, keyword: str) -> bool | None:
        """Whether a function or a class takes this keyword; None if there is no telling."""
        if not isinstance(called, Place) or not called.nesting:
            return None
        node = called.nesting[-1]
        if isinstance(node, FUNCTIONS):
            names = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
            return keyword in names or node.args.kwarg is not None
        lineage = [*self._lineage(called, 0)]
        for each in lineage:
            if found := bindings_of(each.nesting[-1]).get("__init__"):
                return self.takes(each.inside(found[-1][0]), keyword)
            if keyword in bindings_of(each.nesting[-1]):  # a field of a dataclass
                return True
        return False

    def _module(self, dotted: str, level: int, place: Place) -> Meaning:
        parts = dotted.split(".") if dotted else []
        if level:
            return self._module_at("/".join([*place.path.split("/")[:-level], *parts]))
        return self._module_at("/".join(parts[1:])) if parts[:1] == ["vllm"] else "unknown"

    def _module_at(self, stem: str) -> Meaning:
        package = posixpath.join(stem, "__init__.py")
        for path in (package, f"{stem}.py"):
            if self._release.read(path) is not None:
                return Place(path)
        if stem in self._release.folders:
            return Place(package)
        is_compiled = posixpath.basename(stem).startswith("_") and "C" in posixpath.basename(stem)
        return "unknown" if is_compiled else "missing"

    def _global(self, path: str, name: str, depth: int) -> Meaning:
        tree = self._release.source(path).tree
        if tree is None or depth >= _DEEPEST:
            return "unknown"
        bindings = bindings_of(tree)
        if name in bindings:
            return self._bound(bindings[name], Place(path), depth)
        for node, alias in bindings.get("*", ()):
            assert alias is not None
            module = self.imported(node, alias, Place(path), depth)
            if (meaning := self.member(module, name, depth + 1)) != "missing":
                return meaning
        is_lazy = "__getattr__" in bindings and name in strings_in(tree)
        return "unknown" if is_lazy else "missing"

    def _bound(self, bindings: list[Binding], place: Place, depth: int) -> Meaning:
        """What a name that is bound means: the first binding that tells."""
        for node, alias in bindings[:_MOST_BINDINGS] if depth < _DEEPEST else ():
            meaning: Meaning = "unknown"
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                meaning = place.inside(node)
                if any("property" in ast.unparse(each) for each in node.decorator_list):
                    meaning = self._result_of(meaning, depth)
            elif alias and isinstance(node, ast.Import) and not alias.asname:
                meaning = self._module(alias.name.partition(".")[0], 0, place)
            elif alias:
                meaning = self.imported(node, alias, place, depth + 1)
            elif isinstance(node, ast.arg | ast.AnnAssign):
                meaning = self._annotated(node.annotation, place, depth)
            elif isinstance(node, ast.Assign):
                meaning = self.of(node.value, place, depth + 2)
            elif isinstance(node, ast.For | ast.comprehension):
                many = self.of(node.iter, place, depth + 2)
                meaning = many.element if isinstance(many, Many) and not many.is_dict else "unknown"
            if not isinstance(meaning, str):
                return meaning
        return "unknown"

    def _annotated(self, node: ast.expr | None, place: Place, depth: int) -> Meaning:
        match node:
            case ast.Constant(str(text)) if (tree := parse(text.encode())) and tree.body:
                return self._annotated(getattr(tree.body[0], "value", None), place, depth + 1)
            case ast.Subscript(ast.Name("Optional" | "type"), inner) | ast.BinOp(
                inner, ast.BitOr(), ast.Constant(None)
            ):
                return self._annotated(inner, place, depth)
            case ast.Subscript(ast.Name("dict" as kind), ast.Tuple([_, inner])) | ast.Subscript(
                ast.Name(kind), inner
            ) if kind in ("dict", *_LISTS):
                element = self._annotated(inner, place, depth)
                return Many(element, kind == "dict") if isinstance(element, Place) else "unknown"
        return self.of(node, place, depth + 1)

    def _result_of(self, called: Place, depth: int) -> Meaning:
        node = called.nesting[-1]
        if isinstance(node, FUNCTIONS):
            return self._annotated(node.returns, Place(called.path), depth + 1)
        return called

    def _lineage(self, owner: Place, depth: int) -> Iterator[Place]:
        """A class, then those of its bases that vLLM defines."""
        yield owner
        for base in getattr(owner.nesting[-1], "bases", ()) if depth < _DEEPEST else ():
            base = base.value if isinstance(base, ast.Subscript) else base
            meaning = self.of(base, Place(owner.path), depth + 1)
            if isinstance(meaning, Place) and meaning.nesting and meaning != owner:
                yield from self._lineage(meaning, depth + 1)

    def _of_classes(self, lineage: list[Place], name: str, depth: int) -> Meaning:
        for owner in lineage:
            if found := bindings_of(owner.nesting[-1]).get(name):
                return self._bound(found, owner, depth + 1)
            if stored := stored_on_self(owner.nesting[-1]).get(name):
                meanings = (
                    self._bound([(node, None)], owner.inside(method), depth + 1)
                    for method, node in stored[:_MOST_BINDINGS]
                )
                return next((each for each in meanings if each != "unknown"), "unknown")
        return "missing"

    def _is_left_to_a_subclass(self, owner: Meaning, name: str) -> bool:
        """A mixin uses attributes that only the classes which derive from it set."""
        label = getattr(owner.nesting[-1], "name", "") if isinstance(owner, Place) else ""
        for path in self._release.search(label, r"^class \w+\([^:]*\b%s\b"):
            for node in statements_in(self._release.source(path).tree or ast.Pass()):
                lineage = [*self._lineage(Place(path, (node,)), 0)]
                if owner in lineage[1:] and self._of_classes(lineage, name, _DEEPEST) != "missing":
                    return True
        return False
