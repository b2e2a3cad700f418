"""What a worker has read of its surroundings, and whether that has changed since.

Both interpreters import this, so it uses only the standard library.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

VMEND = os.path.dirname(os.path.dirname(__file__))
_PACKAGE_RECORDS = (".dist-info", ".egg-info", ".egg-link", ".pth")
_NEVER_READ = ("__pycache__", ".git", ".cache")
_DEEPEST = 16  # links may form a circle

# Native code reads these too, and vLLM scans for its own, so they count whether or not Python
# was seen to ask for them.
_ALWAYS_READ = (
    *("VLLM_", "HF_", "TRANSFORMERS_", "TORCH", "PYTORCH", "TRITON_", "FLASHINFER_", "PYTHON"),
    *("CUDA", "NCCL_", "HIP_", "ROCM", "HSA_", "AITER_", "LD_", "LANG", "LC_"),
)
# The worker overwrites these, and a scheduler gives them new values at every start.
_REPLACED = ("VLLM_HOST_IP", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass
class Footprint:
    files: list[str]  # the modules that were imported, and the programs that were looked for
    folders: list[str]  # those on sys.path
    digest: str  # of both, as the worker found them
    variables: list[str]  # those that were asked for by name, set or not

    def is_current(self) -> bool:
        found = [*map(status, self.files)], [*map(importable_in, self.folders)]
        return digest_of(found) == self.digest

    def values_in(self, environment: Mapping[str, str]) -> str:
        """As a digest, since a variable's value may be a secret."""
        return digest_of([environment.get(name) for name in self.variables])


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def always_read(environment: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in environment if name.startswith(_ALWAYS_READ))
    return {name: environment[name] for name in names if name not in _REPLACED}


def counts_only_if_read(variable: str) -> bool:
    return not variable.startswith(_ALWAYS_READ) and variable not in _REPLACED


def status(path: str) -> str:
    """Text that changes when the file does. It is empty if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ""
    # A new hard link changes the ctime, and uv links each file into every environment.
    is_shared = found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ino if is_shared else found.st_ctime_ns}"


def importable_in(folder: str) -> list[tuple[str, str]]:
    """What changes when a package is added to a folder on sys.path, or replaced or removed."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return [("", status(folder))]  # it may be a zip file
    return [
        (name, status(os.path.join(folder, name)) if name.endswith(_PACKAGE_RECORDS) else "")
        for name in names
        if name.endswith((".py", ".so", *_PACKAGE_RECORDS))
        or (name.isidentifier() and name not in _NEVER_READ)
    ]


def files_below(folder: str, depth: int = _DEEPEST) -> Iterator[str]:
    """The paths of the files, in a fixed order. At depth 1, only those in the folder itself."""
    try:
        with os.scandir(folder) as found:
            entries = sorted((entry.path, entry.name, entry.is_dir()) for entry in found)
    except OSError:
        return
    for path, name, is_folder in entries:
        if not is_folder:
            yield path
        elif depth > 1 and name not in _NEVER_READ:
            yield from files_below(path, depth - 1)


def tree_digest(folder: str) -> str:
    return digest_of([(path, status(path)) for path in files_below(folder)])
