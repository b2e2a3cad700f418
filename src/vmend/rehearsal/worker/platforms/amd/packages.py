"""The packages of vLLM's ROCm image, for an environment that has the CUDA wheel."""

import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from vmend.rehearsal.worker.seams import UnrehearsableError, after_import, returning

_HIP_VERSION = "7.2.0"
_IN_THE_IMAGE = ("aiter", "flash_attn", "quark", "conch")
_NOT_IN_THE_IMAGE = ("flashinfer", "deep_gemm", "humming", "cutlass", "quack")


def _attend(*args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip("qkv", args, strict=False)), **kwargs}
    if any(value is True for name, value in given.items() if name.startswith("return_")):
        raise UnrehearsableError("the stand-in for flash attention returns only its output")
    out = given.get("out")
    return (
        given["q"].new_empty((*given["q"].shape[:-1], given["v"].shape[-1])) if out is None else out
    )


# By the end of a function's full name. Most other calls are inside an operator of vLLM's, whose
# shape rule the rehearsal falls back on.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    r"\.(shuffle_weight|shuffle_scale|e8m0_shuffle)\w*": lambda tensor, *args, **kwargs: tensor,
    r"\.flash_attn_varlen_func": _attend,
    r"\.unified_attention": returning(None),
    # AITER's tables of tuned kernels are not at hand, so no shape has one.
    r"\.get_gemm_config": returning(({}, False)),
    r"\.(get_GEMM_config\w*|get_\w+_bpreshuffle_config|lookup_\w+_config)": returning(None),
}


class _StandIn(ModuleType):
    """Any name in such a package. Using one is a limit of the rehearsal, and never an error."""

    __version__ = "99.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, made := _StandIn(f"{self.__name__}.{name}"))
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for pattern, function in _FUNCTIONS.items():
            if re.search(f"(?:{pattern})$", self.__name__):
                return function(*args, **kwargs)
        return self._refuse()

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnrehearsableError(f"{self.__name__} of the ROCm image has no stand-in")

    __lt__ = __le__ = __gt__ = __ge__ = __iter__ = __getitem__ = __contains__ = _refuse
    __index__ = __float__ = __add__ = __radd__ = __mul__ = __rmul__ = __mro_entries__ = _refuse
    __sub__ = __rsub__ = __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __fspath__ = _refuse


class _Finder:
    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in _IN_THE_IMAGE:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def pretend_rocm_image() -> None:
    torch.version.hip, torch.version.cuda = _HIP_VERSION, None
    sys.modules.update(dict.fromkeys(_NOT_IN_THE_IMAGE))  # type: ignore[arg-type]
    sys.meta_path.insert(0, _Finder())  # a CUDA build of the same name would not do


def forbid_compiling() -> None:
    """The real AITER compiles a kernel on its first use, which takes minutes."""

    def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnrehearsableError(f"AITER would compile {name}")

    after_import("aiter.jit.core", lambda core: setattr(core, "build_module", refuse))
