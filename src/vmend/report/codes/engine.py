"""Findings about vLLM itself, its environment and the card."""

from dataclasses import dataclass

from vmend.report.finding import Typed


class EngineError(Typed, code="engine-error"):
    """vLLM raises, and no other finding describes the cause."""


class AttributeOverwritten(EngineError):
    """Post-processing sets an attribute that the tensor already has."""


class TyingUnsupported(EngineError):
    """The quant method of lm_head cannot tie it to the embeddings."""


class NoKernel(Typed, code="no-kernel"):
    """vLLM has no kernel for this model on this card."""


class PackageMissing(Typed, code="package-missing"):
    """vLLM's environment lacks a package that this model needs."""


class PackageIncompatible(Typed, code="package-incompatible"):
    """A package in vLLM's environment has a version that does not work."""


@dataclass(frozen=True, kw_only=True)
class PoolingPlaceholder(Typed, code="pooling-placeholder"):
    """vLLM post-processes a layer that it has replaced with a placeholder."""

    modules: tuple[str, ...] = ()  # those whose exclusion avoids it


class DrafterRawWeight(Typed, code="drafter-raw-weight"):
    """A DFlash drafter slices a weight that is quantized."""


class RuntimeFault(Typed, code="runtime-fault"):
    """A known fault of vLLM that shows only while it serves requests."""


class TooBigForCard(Typed, code="too-big-for-card"):
    """The weights alone exceed the card's memory."""


class NotRehearsed(Typed, code="not-rehearsed"):
    """A limit of vmend kept a stage from being checked."""
