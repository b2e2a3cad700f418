"""Pass tensors to a model's `load_weights`. When one makes it raise, continue with the rest."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from vmend.knowledge.names import any_expert
from vmend.rehearsal.protocol import Failure, Slot
from vmend.rehearsal.worker import blame
from vmend.rehearsal.worker.loader.headers import Stored, dtype_name
from vmend.rehearsal.worker.tensors.flow import Flow
from vmend.rehearsal.worker.tensors.storage import peek, unobserved
from vmend.report import Stage

# Some loaders end by checking that every parameter was filled.
_COUNTS_GAPS = re.compile(r"not in the checkpoint|not initialized from|not loaded from")
_ENOUGH_FAILURES = 3  # after this many experts fail alike, assume that the rest do


class Feeder:
    def __init__(self, network: torch.nn.Module, role: str, flow: Flow) -> None:
        self.failures: list[Failure] = []
        self.reached_the_end = False
        self._network = network
        self._role = role
        self._flow = flow
        self._handed = 0
        self._drained = False
        self._failed_kinds: Counter[Any] = Counter()

    def feed(self, load_weights: Callable[..., Any], pending: list[tuple[str, Stored]]) -> Any:
        """Returns what `load_weights` does, or None if it ever raised."""
        while True:
            try:
                loaded = load_weights(self._hand_over(pending))
            except Exception as error:
                if self._drained and not self.failures and _COUNTS_GAPS.search(str(error)):
                    self.failures, self.reached_the_end = [self._describe(error, None)], True
                    return None
                culprit = self._culprit(error, pending)
                failure = self._describe(error, culprit)
                if culprit is None or failure.ours:
                    self._give_up(replace(failure, tensor=None))
                    return None
                self.failures.append(failure)
                pending = self._without_peers(self._after(culprit, pending), culprit, failure)
            else:
                self.reached_the_end = True
                return None if self.failures else loaded

    def _hand_over(self, pending: list[tuple[str, Stored]]) -> Iterator[tuple[str, torch.Tensor]]:
        self._handed, self._drained = 0, False
        for name, stored in pending:
            self._handed += 1
            yield name, stored.tensor()
        self._drained = True

    def _culprit(self, error: Exception, pending: list[tuple[str, Stored]]) -> Stored | None:
        handed = {stored.name: stored for _, stored in pending[: self._handed]}
        with unobserved():
            in_locals = (name for each in _tensors(error) for name in peek(each).origins)
            name = next((name for name in in_locals if name in handed), None)
        if self._drained:
            # The loader buffers its input, or raised after its loop with a tensor still in a local.
            return handed[name] if name and name not in self._flow.used else None
        return handed[name] if name else pending[self._handed - 1][1] if self._handed else None

    def _after(
        self, culprit: Stored, pending: list[tuple[str, Stored]]
    ) -> list[tuple[str, Stored]]:
        if self._drained:
            done = self._flow.used | {culprit.name}
            return [item for item in pending if item[1].name not in done]
        position = next(i for i, (_, stored) in enumerate(pending) if stored is culprit)
        return pending[position + 1 :]

    def _without_peers(
        self, pending: list[tuple[str, Stored]], culprit: Stored, failure: Failure
    ) -> list[tuple[str, Stored]]:
        """Skip like experts after a few fail: they share a parameter, and restarts are slow."""
        kind = _kind(culprit)
        self._failed_kinds[kind] += 1
        if self._failed_kinds[kind] < _ENOUGH_FAILURES:
            return pending
        peers = {stored.name for _, stored in pending if _kind(stored) == kind}
        self.failures += [replace(failure, tensor=name) for name in sorted(peers)]
        return [item for item in pending if item[1].name not in peers]

    def _give_up(self, failure: Failure) -> None:
        # If an error recurs without the tensors blamed for it, they were not its cause.
        rightly = [each for each in self.failures if each.frames != failure.frames]
        self.failures = [*rightly, failure]
        self.reached_the_end = self._drained and bool(rightly) and not failure.ours

    def _describe(self, error: Exception, culprit: Stored | None) -> Failure:
        failure = blame.describe(error, Stage.LOAD, self._role)
        if culprit is None:
            return failure
        failure.tensor = culprit.name
        with unobserved():
            parameters = {_storage(p): name for name, p in self._network.named_parameters()}
            # The narrowest view of a parameter in the innermost call is the tensor's slot.
            views = [each for each in _tensors(error, innermost=2) if _storage(each) in parameters]
            if views:
                view = min(views, key=torch.Tensor.numel)
                failure.parameter = parameters[_storage(view)]
                failure.slot = Slot(dtype_name(view.dtype), list(view.shape))
        return failure


def _tensors(error: Exception, innermost: int | None = None) -> Iterable[torch.Tensor]:
    # After a KeyError, the local variables still hold the previous tensor's parameter.
    if innermost and isinstance(error, KeyError):
        return []
    return (each for each in blame.locals_of(error, innermost) if isinstance(each, torch.Tensor))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _kind(stored: Stored) -> tuple[Any, ...]:
    return any_expert(stored.name), stored.dtype, stored.shape
