"""What each official vLLM release needs in order to work."""

from __future__ import annotations

import re

NEWEST = "0.35.0"  # the newest that we test against
SIZE = "about 10 GB"
BYTES_ON_DISK = 10 * 10**9


def parse_release(text: str) -> str | None:
    """The release that the text names, as PyPI spells it: "v0.24" gives "0.24.0"."""
    match = re.fullmatch(r"v?(\d{1,4}\.\d{1,4})(\.\d{1,4})?((?:rc|\.post|\.)\d{1,4})?", text, re.A)
    return match and f"{match[1]}{match[2] or '.0'}{match[3] or ''}"


def order(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)))


def pythons(release: str) -> range:
    """The minor versions of Python 3 that the release's wheel accepts."""
    return range(10 if order(release) < (0, 32) else 11, 15)


def requirements(release: str) -> list[str]:
    # Before 0.31.0 vLLM set no upper bound on transformers, and later ones break its multimodal
    # processors. They get the bound that 0.31.0 chose for itself.
    bounds = ["transformers<5.18"] if order(release) < (0, 31) else []
    return [f"vllm=={release}", *bounds]


def replacements(release: str) -> list[str]:
    """What goes in afterwards, over the release's own pins."""
    # These pin FlashInfer 0.6.16.post3, which Python cannot import before 3.12.
    return ["flashinfer-python==0.6.16.post4"] if (0, 27) <= order(release) < (0, 29) else []


def transformers_of_its_day(release: str) -> str | None:
    """For the models that even the bound of `requirements` is too loose for."""
    # 5.15 changed Gemma 4's config, and 5.17 dropped a class that Pixtral and LLaVA import.
    bounds = {(0, 27): "transformers<5.15", (0, 31): "transformers<5.17"}
    return next((bound for before, bound in bounds.items() if order(release) < before), None)
