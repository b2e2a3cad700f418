"""Start the worker in vLLM's interpreter, and send it requests."""

import contextlib
import json
import os
import select
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vmend.errors import UsageError
from vmend.installs.interpreter import Install
from vmend.knowledge.cards import Card
from vmend.rehearsal.protocol import Ledger, Request
from vmend.system.children import Child
from vmend.system.files import require_scratch_room

_BOOT = Path(__file__).parent / "worker" / "boot.py"
_LOG_TAIL = 4000  # bytes


class _LostError(Exception):
    """The server cannot answer."""


class Rehearser:
    """A client of the worker, which starts importing vLLM in the background on construction."""

    def __init__(self, vllm: Install, card: Card, environment: Mapping[str, str]) -> None:
        self._vllm, self._card, self._environment = vllm, card, environment
        self._cannot_start: Ledger | None = None
        self._start()

    def _start(self) -> None:
        self._ready = False
        require_scratch_room()
        self._scratch = tempfile.TemporaryDirectory(prefix="vmend-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "server.log")
        settings = {"card": asdict(self._card), "scratch": self._scratch.name}
        with self._log.open("wb") as log:
            self._server = Child(
                [self._vllm.python, _BOOT, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
                bufsize=0,
            )

    def rehearse(self, request: Request) -> list[Ledger]:
        """A ledger for each rank that differs. A crash or a hang gives one that is `lost`."""
        limits = _limits()
        if self._cannot_start:
            return [self._cannot_start]
        if self._ready and self._server.poll() is not None:
            self.close()
            self._start()
        assert self._server.stdin is not None
        try:
            if not self._ready:
                # The first import has no bytecode and is slow, so allow it at least ten minutes.
                greeting = self._read(max(limits["seconds"], 600))
                if "cannot_start" in greeting:
                    self._cannot_start = Ledger.loads(greeting["cannot_start"])
                    self.close()
                    return [self._cannot_start]
                self._ready = True
            with contextlib.suppress(BrokenPipeError):  # the read below reports a dead worker
                self._server.stdin.write(json.dumps([vars(request), limits]).encode() + b"\n")
            return [Ledger.loads(text) for text in self._read(None)["ledgers"]]
        except _LostError as error:
            log = self._log.read_bytes()[-_LOG_TAIL:].decode(errors="replace")
            lost = Ledger(lost=str(error), log=log)
            self._cannot_start = None if self._ready else lost
            self.close()
            return [lost]
        except BaseException:
            self.close()  # a late answer must not be read as the next request's
            raise

    def close(self) -> None:
        self._server.end()
        self._scratch.cleanup()

    def _read(self, seconds: float | None) -> dict[str, Any]:
        assert self._server.stdout is not None
        chunks = [b""]
        while not (chunks[-1].endswith(b"\n") and (line := _last_line(chunks))):
            if not select.select([self._server.stdout], [], [], seconds)[0]:
                raise _LostError(f"importing vLLM took more than {seconds:g} seconds")
            chunks.append(self._server.stdout.read(1 << 20))
            if not chunks[-1]:
                raise _LostError(f"vLLM's interpreter ended with status {self._server.wait()}")
        message: dict[str, Any] = json.loads(line)
        return message


def _last_line(chunks: list[bytes]) -> bytes | None:
    """The worker's answer, skipping anything that the interpreter printed at start-up."""
    return b"".join(chunks).rpartition(b"\0")[2] if any(b"\0" in c for c in chunks) else None


def _limits() -> dict[str, float]:
    return {
        "seconds": _limit("VMEND_REHEARSAL_SECONDS", 600),
        "memory": int(_limit("VMEND_REHEARSAL_MIB", 6144) * (1 << 20)),
    }


def _limit(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        limit = float(text) if text else default
    except ValueError:
        limit = 0
    if not 0 < limit < 1e9:
        raise UsageError(f"{variable} must be a positive number, not {text!r}")
    return limit
