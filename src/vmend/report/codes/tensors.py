"""Findings about tensors that do not fit the model that vLLM builds, or hold bad values."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vmend.report.finding import Typed


@dataclass(frozen=True, kw_only=True)
class PrecisionMismatch(Typed, code="precision-mismatch"):
    """vLLM builds a layer in another precision than the checkpoint stores."""

    stored_dtype: str = ""


@dataclass(frozen=True, kw_only=True)
class WrongExclusions(PrecisionMismatch):
    """A precision mismatch that the config's exclusions cause."""

    modules: tuple[str, ...]
    # By module, the prefix that vLLM passed to the quantization config, if a rehearsal saw it.
    prefixes: Mapping[str, str] = field(default_factory=dict, compare=False)


class NotExcluded(WrongExclusions):
    """The modules are stored unquantized, and built quantized."""


class WronglyExcluded(WrongExclusions):
    """The modules are stored quantized, and built unquantized."""


class WeightsMissing(Typed, code="weights-missing"):
    """A parameter is never filled."""


class ScoreMissing(WeightsMissing):
    """A causal model is run as a classifier, and nothing fills its `score` layer."""


class ScaleMissing(Typed, code="scale-missing"):
    """A quantized weight lacks a scale."""


class ShapeMismatch(Typed, code="shape-mismatch"):
    """A tensor has another shape than its parameter."""


class DrafterMisfit(ShapeMismatch):
    """The drafter was made for a target of other sizes."""


class UnexpectedTensor(Typed, code="unexpected-tensor"):
    """The model has no parameter for a tensor, and its loader raises."""


class TensorUnused(Typed, code="tensor-unused"):
    """The loader skips a tensor."""


class BadScale(Typed, code="bad-scale"):
    """A scale is zero, negative, infinite or NaN."""


@dataclass(frozen=True, kw_only=True)
class FusedScalesDiffer(Typed, code="fused-scales-differ"):
    """The shards of a fused layer have different global scales."""

    groups: tuple[tuple[str, ...], ...] = ()  # the weight scales of each such layer


class ScalesNotRead(Typed, code="scales-not-read"):
    """The scales were too scattered to fetch from the Hub."""
