"""Findings about configs, flags and the files that describe a deployment."""

from dataclasses import dataclass

from vmend.report.finding import Typed


class ConfigRejected(Typed, code="config-rejected"):
    """vLLM refuses a config."""


class ByteOrderMark(ConfigRejected):
    """The file names its encoding, so it can be saved as plain UTF-8 without loss."""


class FormatTooNew(ConfigRejected):
    """The quantization settings use something that only a later release reads."""


class UnknownFormat(Typed, code="unknown-format"):
    """The file rules do not know how the config says that the weights are stored."""


class LmHeadIgnored(Typed, code="lm-head-ignored"):
    """The config ties lm_head to the embeddings, and another one is stored."""


class DrafterContext(Typed, code="drafter-context"):
    """The drafter has fewer positions than a request may have tokens."""


class FlagIgnored(Typed, code="flag-ignored"):
    """vLLM accepts a flag, and does nothing with it."""


class ConfigsDisagree(Typed, code="configs-disagree"):
    """Two blocks of quantization settings differ."""


@dataclass(frozen=True, kw_only=True)
class ExclusionNotRead(Typed, code="exclusion-not-read"):
    """Modules are excluded under a key that vLLM does not read."""

    modules: tuple[str, ...]


class FlagsRejected(Typed, code="flags-rejected"):
    """vLLM refuses the flags."""


class SplitCutsBlock(Typed, code="split-cuts-block"):
    """Tensor parallelism cuts through a quantization block."""


class ComposeUnresolved(Typed, code="compose-unresolved"):
    """Part of a compose service could not be reproduced."""


class UnreadableEntry(Typed, code="unreadable-entry"):
    """One deployment of several could not be read."""
