"""The pretend NVIDIA machine. Another vendor would be a sibling package with its own `install`."""

from __future__ import annotations

from vmend.cards import Card
from vmend.rehearsal.cuda import driver
from vmend.rehearsal.seams import UnrehearsableError


def install(card: Card, vllm_folder: str) -> None:
    # First, so that nothing ever finds a real driver.
    driver.load_stub(vllm_folder)
    _require_cuda_torch()

    from vmend.rehearsal.cuda import humming, kernels, queries

    queries.install(card)
    kernels.install(card)
    humming.install(card)


def _require_cuda_torch() -> None:
    import torch

    if torch.version.cuda is None:
        kind = "ROCm" if torch.version.hip else "non-CUDA"
        raise UnrehearsableError(f"only CUDA builds can be rehearsed, and this is a {kind} build")
