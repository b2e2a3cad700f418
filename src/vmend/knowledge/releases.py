"""What differs between vLLM's releases."""

import re
from typing import NamedTuple

from packaging.version import Version

# Those that docs/releases.md covers. The test suite runs the first and the last.
SUPPORTED = ("0.24.0", "0.25.1", "0.26.0", "0.27.1", *(f"0.{minor}.0" for minor in range(28, 36)))
NEWEST = SUPPORTED[-1]
SIZE = "about 10 GB"
BYTES_ON_DISK = 10 * 10**9


class Change(NamedTuple):
    """Something that vLLM does from one release on."""

    release: str
    what: str


READS_EXCLUDE_MODULES = Change("0.33.0", "it reads `exclude_modules` where `ignore` is absent")
AUTOROUND_GOES_BY_DTYPE = Change("0.35.0", "it goes by the stored dtype")
GPTQ_EXPERTS_GO_BY_DTYPE = Change("0.35.0", "experts too go by the allow list or their dtype")
LAST_TO_SKIP_MISSING_SHARDS = "0.25"
LAST_TO_SKIP_INDEXED_PATHS = "0.24"


def parse_release(text: str) -> str | None:
    """The release that the text names, as PyPI spells it: "v0.24" gives "0.24.0"."""
    match = re.fullmatch(r"v?(\d{1,4}\.\d{1,4})(\.\d{1,4})?((?:rc|\.post|\.)\d{1,4})?", text, re.A)
    return match and f"{match[1]}{match[2] or '.0'}{match[3] or ''}"


def pythons(release: str) -> range:
    """The minor versions of Python 3 that the release's wheel accepts."""
    return range(10 if _is_before(release, "0.32") else 11, 15)


def requirements(release: str) -> list[str]:
    # Before 0.31.0 vLLM set no upper bound on transformers, and later ones break its multimodal
    # processors. For those releases we apply the bound that 0.31.0 declares.
    bounds = ["transformers<5.18"] if _is_before(release, "0.31") else []
    return [f"vllm=={release}", *bounds]


def replacements(release: str) -> list[str]:
    """Packages to install after the release, overriding its own pins."""
    # These pin FlashInfer 0.6.16.post3, which Python cannot import before 3.12.
    affected = _is_before(release, "0.29") and not _is_before(release, "0.27")
    return ["flashinfer-python==0.6.16.post4"] if affected else []


def working_transformers(release: str) -> str | None:
    """A bound on transformers with which every model works, where `requirements` is too loose."""
    # 5.15 changed Gemma 4's config, and 5.17 dropped a class that Pixtral and LLaVA import.
    bounds = {"0.27": "transformers<5.15", "0.31": "transformers<5.17"}
    return next((bound for before, bound in bounds.items() if _is_before(release, before)), None)


def _is_before(release: str, other: str) -> bool:
    """A release candidate counts as its release."""
    return Version(release).release < Version(other).release
