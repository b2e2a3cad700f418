"""What the conditions of several entries have in common."""

from vmend.report import codes
from vmend.rules.subject import Subject

# The errors that follow when vLLM builds a layer in the wrong precision.
OF_A_WRONG_BUILD = (
    codes.EngineError,
    codes.NoKernel,
    codes.PrecisionMismatch,
    codes.ShapeMismatch,
    codes.UnexpectedTensor,
)


def is_modelopt(subject: Subject) -> bool:
    quantization = subject.target.quantization
    return quantization is not None and "modelopt" in quantization.name.lower()
