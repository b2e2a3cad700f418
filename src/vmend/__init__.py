"""Check and repair quantized checkpoints for vLLM, without a GPU.

The names in `__all__` are the whole Python API. Every submodule is private.
"""

__version__ = "0.1.0"
__all__ = ["Finding", "Remedy", "Report", "VmendError", "check", "fix", "graft"]

# Spelled out because importing `typing` would slow `vmend --help`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from vmend.errors import VmendError
    from vmend.findings import Finding, Remedy, Report
    from vmend.verbs.check import check
    from vmend.verbs.fix import fix
    from vmend.verbs.graft import graft

_HOMES = {
    "Finding": "findings",
    "Remedy": "findings",
    "Report": "findings",
    "VmendError": "errors",
    "check": "verbs.check",
    "fix": "verbs.fix",
    "graft": "verbs.graft",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'vmend' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"vmend.{_HOMES[name]}"), name)
