"""What a check is asked about the weights' values, and what it therefore leaves unchecked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vmend.errors import InputError, UsageError
from vmend.report import Report
from vmend.rules.subject import Subject

DEFAULT_TOKENS = 512
_MOST_TOKENS = 32768
_MOST_CHARACTERS = 64 * _MOST_TOKENS
_DEFAULT_TEXT = Path(__file__).with_name("kld.txt")


@dataclass(frozen=True)
class Baseline:
    """The base model, and the text on which `--kld` runs both models."""

    model: str
    kld: bool = False
    text: str = ""
    tokens: int = DEFAULT_TOKENS
    vllm: str | None = None  # whose interpreter runs them

    @classmethod
    def of(
        cls,
        base: str | os.PathLike[str] | None,
        *,
        kld: bool = False,
        text: str | os.PathLike[str] | None = None,
        tokens: int | None = None,
        vllm: str | None = None,
    ) -> Baseline | None:
        """From the flags, which must fit each other."""
        if not kld and (text is not None or tokens is not None):
            raise UsageError("--text and --kld-tokens need --kld")
        if base is None:
            if kld:
                raise UsageError("--kld needs --base, the model that this one was made from")
            return None
        tokens = DEFAULT_TOKENS if tokens is None else tokens
        if not 2 <= tokens <= _MOST_TOKENS:
            raise UsageError(f"--kld-tokens must be from 2 to {_MOST_TOKENS:,}, not {tokens}")
        read = _read_text(_DEFAULT_TEXT if text is None else Path(text)) if kld else ""
        return cls(os.fspath(base), kld, read, tokens, vllm)


def values_not_checked(report: Report, subject: Subject) -> Iterator[str]:
    comparison = report.comparison
    if subject.deep and any(each.folder is None for each in subject.checkpoints):
        yield "the weights outside the sample that was read from the Hub"
    if comparison is None:
        if not subject.deep:
            yield "weight values (--deep reads them)"
        yield "likeness to the base model (--base)"
    elif comparison.divergence is None:
        yield "answers against the base's (--kld)"
    else:
        yield "the effect of quantized activations or KV cache (--kld measures weights only)"


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if not text.strip():
        raise InputError(f"{path} holds no text")
    return text
