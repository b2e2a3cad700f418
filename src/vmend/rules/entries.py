"""Rules on what a deployment's file says besides the model and the flags."""

import math
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from vmend.deployment.entries import Entry
from vmend.deployment.process import as_count
from vmend.report import Remedy, Stage, Typed, codes

_SIZES = ("tensor-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size")
# With any of these, some ranks may be on other machines or in other processes.
_SPREAD = ("nnodes", "headless", "data-parallel-rank", "data-parallel-address")
_SPREAD_DATA = ("data-parallel-hybrid-lb", "data-parallel-external-lb", "data-parallel-start-rank")
_NAME = re.compile(rb"VLLM_\w+")


def too_few_gpus(entry: Entry) -> Iterator[Typed]:
    flags = entry.deployment.flags
    backends = {str(flags.get(f"{of}-backend")) for of in ("distributed-executor", "data-parallel")}
    is_spread = any(flags.get(name) not in (None, "1") for name in (*_SPREAD, *_SPREAD_DATA))
    if entry.gpus is None or entry.clustered or is_spread or backends - {"None", "mp"}:
        return
    if entry.left_out & {*_SPREAD, *_SPREAD_DATA, "distributed-executor-backend"}:
        return
    data = "data-parallel-size" + "-local" * (flags.get("data-parallel-size-local") is not None)
    sizes = {name: as_count(flags.get(name)) or 1 for name in (*_SIZES, data)}
    if (needed := math.prod(sizes.values())) > entry.gpus:
        asked = " and ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1)
        yield codes.TooFewGpus(
            f"vLLM needs {needed} cards for {asked}, and the server gets {entry.gpus}",
            fault="flag",
            effect="crashes",
            stage=Stage.CONFIG,
            remedies=(Remedy("flag", f"give it {needed} cards, or lower a parallel size"),),
        )


def variables_not_read(
    entry: Entry, package: Path, version: str, patches: Sequence[bytes]
) -> Iterator[Typed]:
    """Most variables are listed in envs.py, so the other files are read only for the rest."""
    given = (entry.written or entry.deployment).env
    names = {name for name in given if name.startswith("VLLM_")}
    names -= entry.own_variables
    listed = _names_in(package / "envs.py") if names else set()
    names -= {*listed, *(name.decode() for text in patches for name in _NAME.findall(text))}
    files = package.rglob("*.py")
    while names and (file := next(files, None)):
        names -= _names_in(file)
    if not names or not listed:
        return
    near = {name: get_close_matches(name, listed, n=1, cutoff=0.92) for name in sorted(names)}
    yield codes.VariableNotRead(
        f"vLLM {version} does not read {', '.join(near)}",
        severity="warning",
        fault="flag",
        notes=tuple(f"it reads {found[0]}" for found in near.values() if found),
        remedies=(Remedy("flag", "remove the variable, or use the flag that replaced it"),),
    )


def _names_in(file: Path) -> set[str]:
    return {name.decode() for name in _NAME.findall(file.read_bytes())} if file.is_file() else set()
