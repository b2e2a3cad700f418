"""Findings about the weights' values, the base model, and what the API server loads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vmend.report.codes.files import UnsupportedFormat
from vmend.report.comparison import Cause
from vmend.report.finding import Typed


class BadWeights(Typed, code="bad-weights"):
    """Weights are NaN, infinite, zeros, or of a size that no trained model has."""


class WrongMagnitude(BadWeights):
    """Dequantized weights are far too large or too small."""


class NothingQuantized(Typed, code="nothing-quantized"):
    """The config declares quantization, and no weight has any."""


@dataclass(frozen=True, kw_only=True)
class WeightsDiffer(Typed, code="weights-differ"):
    """Weights are much further from the base model's than their format explains."""

    causes: Mapping[str, Cause] = field(default_factory=dict, compare=False)  # by tensor


@dataclass(frozen=True, kw_only=True)
class SettingsDiffer(Typed, code="settings-differ"):
    """The config, or a file beside it, means something else than the base model's."""

    files: tuple[str, ...] = ()  # the base's files that would restore it
    keys: tuple[str, ...] = ()  # the base's keys in config.json that would


class AnswersNotCompared(Typed, code="answers-not-compared"):
    """`--kld` could not run the two models."""


class ApiServerFault(Typed):
    """The API server cannot load or use one of the files beside the weights."""


class BadTokenizer(ApiServerFault, code="bad-tokenizer"):
    """The tokenizer does not load, is empty, or is another model's."""


class TokenizerTruncates(BadTokenizer):
    """A length limit was saved with the tokenizer."""


class BadChatTemplate(ApiServerFault, code="bad-chat-template"):
    """The chat template does not compile, or fails on a conversation."""


class BadGenerationConfig(ApiServerFault, code="bad-generation-config"):
    """The sampling defaults or the stop tokens cannot be used."""


class PoolingUnset(ApiServerFault, code="pooling-unset"):
    """vLLM falls back on the architecture's way to pool."""


class BadAdapter(Typed, code="bad-adapter"):
    """A LoRA adapter is absent, refused, or made for another model."""


class IsAdapter(UnsupportedFormat, code="is-adapter"):
    """The folder that was given as the model is a LoRA adapter."""
