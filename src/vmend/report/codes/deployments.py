"""Findings about what a deployment's file says besides vLLM's flags."""

from vmend.report.finding import Typed


class NotReproduced(Typed, code="not-reproduced"):
    """Part of a script, a manifest, a unit or a recipe could not be reproduced."""


class TooFewGpus(Typed, code="too-few-gpus"):
    """The parallel sizes need more cards than the file gives the server."""


class VariableNotRead(Typed, code="variable-not-read"):
    """This release of vLLM reads no such `VLLM_*` variable."""
