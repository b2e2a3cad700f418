"""Tools to replace or wrap functions in vLLM and in the libraries below it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class UnrehearsableError(Exception):
    """A limit of the rehearsal, and no fault of the user's."""


class SeamMovedError(UnrehearsableError):
    def __init__(self, seam: str) -> None:
        super().__init__(f"this vLLM has no `{seam}`, which the rehearsal hooks into")


def locate(name: str, *modules: str) -> Any:
    """`name` from the first of the modules that has it; releases keep it in different ones."""
    for module in modules:
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
        else:
            if hasattr(found, name):
                return getattr(found, name)
    raise SeamMovedError(f"{modules[0]}.{name}")


def module(name: str) -> Any:
    locate("__name__", name)
    return sys.modules[name]


def member(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise SeamMovedError(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`."""
    original = member(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def answer(owner: Any, **answers: Any) -> None:
    """Make each named function of `owner` return a fixed value, where `owner` has it."""
    for name, value in answers.items():
        if hasattr(owner, name):
            setattr(owner, name, returning(value))


class _ImportHooks:
    def __init__(self) -> None:
        self.hooks: dict[str, Callable[[Any], None]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        # Delegate to the other finders, so that a patch overlay can still supply the module.
        others = [finder for finder in sys.meta_path if finder is not self] or [PathFinder]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, exec_module: Callable[[ModuleType], None], loaded: ModuleType) -> None:
        exec_module(loaded)
        if loaded.__name__ in self.hooks:
            self.hooks[loaded.__name__](loaded)


_IMPORT_HOOKS = _ImportHooks()


def after_import(name: str, hook: Callable[[Any], None]) -> None:
    """Call `hook(module)` once it is imported, before anyone else sees it."""
    if name in sys.modules:
        hook(sys.modules[name])
        return
    if _IMPORT_HOOKS not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORT_HOOKS)
    _IMPORT_HOOKS.hooks[name] = hook
