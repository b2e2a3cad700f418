"""Findings about the card's memory."""

from dataclasses import dataclass

from vmend.report.finding import Typed


@dataclass(frozen=True, kw_only=True)
class Shortage(Typed):
    """The base of the findings that more memory would cure."""

    lacking_bytes: int = 0


class TooBigForCard(Shortage, code="too-big-for-card"):
    """The weights alone exceed the card's memory."""


class CacheTooSmall(Shortage, code="kv-cache-too-small"):
    """The KV cache cannot hold one request of the longest length."""


@dataclass(frozen=True, kw_only=True)
class TooFewMambaBlocks(Shortage, code="too-few-mamba-blocks"):
    """CUDA graphs need one block of Mamba state for each sequence of a batch."""

    blocks: int = 0
    sequences: int = 0


class BudgetNotFree(Shortage, code="budget-not-free"):
    """Less of the card is free at the start than vLLM is told to use."""


class OutOfMemory(Shortage, code="out-of-memory"):
    """What vLLM takes beyond its budget does not fit on the card."""


class UnifiedMemory(Typed, code="unified-memory"):
    """The budget leaves the operating system little of the memory that it shares."""
