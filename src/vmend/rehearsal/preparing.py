"""Put the seams in place and import vLLM: the slow part, done once for many rehearsals."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable

from vmend.cards import Card
from vmend.rehearsal import cuda
from vmend.rehearsal.isolation import isolate
from vmend.rehearsal.seams import UnrehearsableError, locate

_ALWAYS_NEEDED = ("flashinfer", "vllm.model_executor.layers.quantization.modelopt")


def prepare(card: Card, scratch: str) -> None:
    # Imports make millions of objects and no garbage.
    gc.disable()
    isolate(scratch)
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise UnrehearsableError(f"{sys.executable} cannot import vLLM")
    cuda.install(card, os.path.dirname(spec.origin))

    from vmend.rehearsal import collectives, headers
    from vmend.rehearsal.hollow import custom_ops, devices

    devices.install()
    custom_ops.install()
    headers.install()
    collectives.install()
    if not locate("current_platform", "vllm.platforms").is_cuda():
        raise UnrehearsableError("only CUDA builds of vLLM can be rehearsed, and this is not one")
    locate("Worker", "vllm.v1.worker.gpu_worker")

    from vmend.rehearsal import arguments

    arguments.inspect_models_in_process()
    arguments.serve_parser()
    import_ahead(_ALWAYS_NEEDED)


def import_ahead(names: Iterable[str]) -> None:
    """Import what an earlier rehearsal had to, so that later ones start with it."""
    for name in names:
        # Remote code belongs to one checkpoint.
        if name not in sys.modules and not name.startswith("transformers_modules"):
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    gc.freeze()
