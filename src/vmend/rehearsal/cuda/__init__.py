"""The pretend NVIDIA machine. Another vendor would be a sibling package with its own `install`."""

from __future__ import annotations

from vmend.cards import Card
from vmend.rehearsal.cuda import driver


def install(card: Card, vllm_folder: str) -> None:
    # First, so that nothing ever finds a real driver.
    driver.load_stub(vllm_folder)

    from vmend.rehearsal.cuda import kernels, queries

    queries.install(card)
    kernels.install(card)
