"""How a tensor's shape and an exception are put into words."""

import re
from collections.abc import Sequence

from vmend.rehearsal.protocol import Failure

_MODEL_FILE = re.compile(r"models/(?!utils|interfaces|adapters)")


def shaped(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype:<7} {list(shape)}"


def where(failure: Failure) -> str:
    """The line that vLLM's traceback would end with, and the model's own line that led there."""
    lines = [frame.rpartition(":")[0] for frame in failure.frames]
    of_model = [line for line in lines if _MODEL_FILE.search(line)][-1:]
    places = dict.fromkeys(line.rpartition("/")[2] for line in (*lines[-1:], *of_model))
    return " from ".join(places) or failure.package or "start-up"


def first_sentence(failure: Failure) -> str:
    text = quoted(failure) if failure.kind == "ValidationError" else failure.text
    sentence = re.split(r"(?<=[.!?])\s+(?=[A-Z])|\n", text, maxsplit=1)[0].rstrip(".")
    kind = failure.kind.replace("FlagsRejectedError", "a usage error")
    sentence = re.sub(r"<function (\w+) at \w+>", r"\1", sentence)
    return f"{kind}: {shortened(sentence, 160)}" if sentence else f"a bare {failure.kind}"


def quoted(failure: Failure) -> str:
    """vLLM's error message, without the dump of the input that pydantic appends."""
    text = re.sub(r"(?s)\s*\[type=\w+, input_value=.*?(?=\n\S|$)", "", failure.text)
    text = re.sub(
        r"^\d+ validation errors? for \w+\s+(Value error, |Assertion failed, )?", "", text
    )
    return shortened(" ".join(text.split()), 700) or f"a bare {failure.kind}"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit].rstrip() + "..."
