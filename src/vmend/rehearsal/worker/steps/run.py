"""The state that the steps of one rehearsal share."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from vmend.rehearsal.protocol import Ledger, Request
from vmend.rehearsal.worker.loader.watching import Watcher


@dataclass
class Run:
    request: Request
    ledger: Ledger
    until_the_end: ExitStack  # for the modes that stay on through the later steps
    args: Any = None  # the flags, as vLLM parsed them
    config: Any = None  # vLLM's VllmConfig
    worker: Any = None  # vLLM's GPU worker
    watcher: Watcher | None = None
