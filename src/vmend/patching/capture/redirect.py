"""Make every way in which a script finds vLLM lead to the scratch copy.

It runs as `sitecustomize` in each Python that the script starts, and uses the standard library.
"""

from __future__ import annotations

import errno
import os
import site
import sys
import sysconfig
from importlib import import_module, machinery
from types import ModuleType
from typing import Any

SCRATCH_VARIABLE = "VMEND_CAPTURE_SITE"
REAL_VARIABLE = "VMEND_CAPTURE_REAL"

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The audit events that change a file, with how many of their first arguments are paths.
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.truncate": 1, "os.chmod": 1}
_CHANGES |= {"shutil.rmtree": 1, "os.rename": 2, "os.link": 2, "os.symlink": 2}
_VERSIONS = ("__version__", "__version_tuple__")


class DormantLoader(machinery.SourceFileLoader):
    """Most scripts want only `__file__`. So a module runs, and imports torch, at its first use."""

    def exec_module(self, module: ModuleType) -> None:
        def wake(name: str) -> Any:
            if module.__name__ == "vllm" and name in _VERSIONS:
                return getattr(import_module("vllm.version"), name)
            if name.startswith("__") and name not in ("__all__", *_VERSIONS):
                raise AttributeError(name)
            if machinery.PathFinder.find_spec(name, vars(module).get("__path__", [])):
                return import_module(f"{module.__name__}.{name}")
            del vars(module)["__getattr__"]
            machinery.SourceFileLoader.exec_module(self, module)
            return getattr(module, name)

        vars(module)["__getattr__"] = wake


class ScratchFinder:
    def __init__(self, scratch: str, real: str) -> None:
        self._scratch = scratch
        self._real = real

    def find_spec(self, name: str, path: Any, target: Any = None) -> machinery.ModuleSpec | None:
        if name.partition(".")[0] != "vllm":
            return None
        spec = machinery.PathFinder.find_spec(name, path or [self._scratch])
        if spec and isinstance(spec.loader, machinery.SourceFileLoader):
            spec.loader = DormantLoader(name, spec.loader.path)
        return spec or self._compiled(name)

    def _compiled(self, name: str) -> machinery.ModuleSpec | None:
        """The libraries are too large to copy, so they are loaded from the real tree."""
        folder = os.path.join(self._real, *name.split(".")[1:-1])
        spec = machinery.PathFinder.find_spec(name, [folder])
        return spec if spec and isinstance(spec.loader, machinery.ExtensionFileLoader) else None


def redirect_site_packages(scratch: str) -> None:
    stock_paths = sysconfig.get_paths

    def get_paths(*args: Any, **options: Any) -> dict[str, str]:
        return {**stock_paths(*args, **options), "purelib": scratch, "platlib": scratch}

    sysconfig.get_paths = get_paths
    site.getsitepackages = lambda prefixes=None: [scratch]


def protect(real: str) -> None:
    """Stop a script that has found the real tree all the same. This is no sandbox."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and bool(args[2] & _WRITE_FLAGS)
        for path in args[: 1 if writes else _CHANGES.get(event, 0)]:
            if isinstance(path, int):
                continue
            if f"{os.path.realpath(os.fsdecode(path))}/".startswith(f"{real}/"):
                raise PermissionError(errno.EACCES, "capture protects the real vLLM", path)

    sys.addaudithook(audit)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, ScratchFinder(os.environ[SCRATCH_VARIABLE], os.environ[REAL_VARIABLE]))
    redirect_site_packages(os.environ[SCRATCH_VARIABLE])
    protect(os.environ[REAL_VARIABLE])
