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


class DtypeRefused(NoKernel):
    """A compiled kernel that vLLM chose is not built for the model's dtype."""


class SlowKernel(Typed, code="slow-kernel"):
    """vLLM falls back to a weight-only kernel, on a card that could quantize activations too."""


class DriverTooOld(Typed, code="driver-too-old"):
    """The driver cannot compile the PTX of a kernel that the deployment uses."""


class CacheRejected(Typed, code="kv-cache-rejected"):
    """vLLM cannot lay the KV cache out as the flags ask."""


class GraphsRejected(Typed, code="graphs-rejected"):
    """vLLM cannot capture CUDA graphs as the flags ask."""


class RuntimeFault(Typed, code="runtime-fault"):
    """A known fault of vLLM that shows only while it serves requests."""


class ImageKillsDrafter(RuntimeFault):
    """The drafter's mask of image tokens has another length than its unpadded batch."""


class NotRehearsed(Typed, code="not-rehearsed"):
    """A limit of vmend kept a stage from being checked."""
