"""Become `vllm serve`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NoReturn

from vmend.engine import Engine
from vmend.patching import load_patches, overlay_environment


def serve_command(engine: Engine, words: Sequence[str]) -> list[str]:
    """`vllm serve WORDS`, through the engine's own interpreter."""
    script = engine.python.with_name("vllm")
    # The script is preferred: `-m` would let a vllm/ in the current folder hide the engine's.
    if script.is_file() and b"from vllm.entrypoints" in script.read_bytes():
        return [str(engine.python), str(script), "serve", *words]
    return [str(engine.python), "-m", "vllm.entrypoints.cli.main", "serve", *words]


def become(command: Sequence[str], engine: Engine, patches: Sequence[str]) -> NoReturn:
    """Replace this process, so that signals and the exit status are vLLM's."""
    environment = dict(os.environ)
    # vLLM builds kernels with the ninja beside it, in an environment that may not be active.
    path, tools = os.get_exec_path(), str(engine.python.parent)
    if tools not in path:
        environment["PATH"] = os.pathsep.join([tools, *path])
    overlaid = overlay_environment(
        load_patches(patches), engine.package, environment, engine.python
    )
    os.execve(command[0], list(command), overlaid)
