"""Requests to the Hub through huggingface_hub's session, with retries and plain errors."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import constants, get_session, get_token

from vmend.errors import InputError
from vmend.system import waiting
from vmend.version import __version__

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1.0, 3.0)  # seconds
_LONGEST_WAIT = 20  # if the Hub asks for longer, report an error instead of waiting
_TIMEOUT = 30
_TRANSIENT = (408, 429, 500, 502, 503, 504)


class HubError(InputError):
    def __init__(self, message: str, status: int | None = None, wait: float = 0) -> None:
        super().__init__(message)
        self.status = status  # None: no answer, or a broken one
        self.wait = wait

    @property
    def transient(self) -> bool:
        return self.status is None or self.status in _TRANSIENT


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    commit: str | None
    body: Iterator[bytes]


class HubClient:
    def __init__(self, repo: str, revision: str, token: str | None) -> None:
        self.repo = repo
        self.revision = revision
        # Not `build_hf_headers`: for its telemetry, that makes a request of its own.
        self._headers = {"user-agent": f"vmend/{__version__}"}
        if not token and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            token = get_token()
        if token and not (token.isascii() and token.isprintable()):
            # Checked here, because the HTTP library would print the token in its error.
            raise InputError("the Hub token holds a character that no token has")
        if token:
            self._headers["authorization"] = f"Bearer {token}"

    def fetch(self, url: str, read: Callable[[Reply], T], span: tuple[int, int] | None = None) -> T:
        """`read` applied to the reply, with retries after a transient failure."""
        failures = 0
        while True:
            try:
                with self.open(url, span) as reply:
                    return read(reply)
            except HubError as error:
                wait_or_raise(error, failures)
                failures += 1

    @contextmanager
    def open(self, url: str, span: tuple[int, int] | None = None) -> Iterator[Reply]:
        headers = dict(self._headers)
        if span:
            headers |= {"Range": f"bytes={span[0]}-{span[1] - 1}", "Accept-Encoding": "identity"}
        parts = _get(url, headers)
        body = waiting.within(waiting.DOWNLOAD_SECONDS, parts, rate=waiting.DOWNLOAD_RATE)
        try:
            with closing(body):
                response = next(body)
                if response.status_code >= 400:
                    raise self._refusal(response.status_code, response.headers)
                hops = (hop.headers.get("X-Repo-Commit") for hop in (*response.history, response))
                yield Reply(
                    response.status_code, response.headers, next(filter(None, hops), None), body
                )
        except InputError:
            raise
        except waiting.TooSlowError:
            raise InputError(f"{constants.ENDPOINT} sends {self.repo} too slowly") from None
        except Exception as error:  # each version of huggingface_hub has its own HTTP library
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            raise HubError(
                f"{self.repo} is not a folder, and {constants.ENDPOINT} cannot be reached: {cause}"
            ) from None

    def _refusal(self, status: int, headers: Mapping[str, str]) -> HubError:
        asked = re.findall(r"^\d{1,9}$", headers.get("Retry-After", ""))
        if status == 429:  # the Hub sends this header with every reply
            asked += re.findall(r";\s*t=(\d{1,9})", headers.get("RateLimit", ""))
        wait = max(map(int, asked), default=0)
        reason = self._reason(status, headers.get("X-Error-Code"), wait)
        return HubError(f"{self.repo}: {reason} (HTTP {status})", status, wait)

    def _reason(self, status: int, code: str | None, wait: int) -> str:
        log_in = "set HF_TOKEN or run `hf auth login`"
        has_token = "authorization" in self._headers
        if code == "GatedRepo":
            ask = f"ask for access at {constants.ENDPOINT}/{self.repo}"
            return f"the repository is gated; {ask}" + ("" if has_token else f", then {log_in}")
        if status == 401 and has_token:
            return f"no such folder, and the Hub rejects your token for that id; {log_in}"
        if status == 401:
            return f"no such folder, and no such public Hub repository; for a private one, {log_in}"
        if status == 403:
            advice = "check that your token may read it" if has_token else log_in
            return f"no such folder, and the Hub denies access to that id; {advice}"
        if code == "RevisionNotFound":
            return f"the repository has no revision {self.revision!r}"
        if code == "EntryNotFound":
            return "a file that vLLM needs is not in the repository"
        if status == 404:
            revision = "" if self.revision == "main" else f" with the revision {self.revision!r}"
            return f"no such folder, and no such Hub repository{revision}"
        if status == 429:
            when = f"in {wait} s" if wait else "later"
            more = "" if has_token else f", or {log_in} for a higher limit"
            return f"the Hub's rate limit is reached; try again {when}{more}"
        return f"{constants.ENDPOINT} failed to answer; try again later"


def wait_or_raise(error: HubError, failures: int) -> None:
    if not error.transient or failures >= len(RETRY_DELAYS) or error.wait > _LONGEST_WAIT:
        raise error
    time.sleep(max(error.wait, RETRY_DELAYS[failures]))


def _get(url: str, headers: Mapping[str, str]) -> Generator[Any, None, None]:
    """The response, then the pieces of its body.

    Both libraries drop the token when a redirect leaves the Hub's host.
    """
    session: Any = get_session()
    if callable(session.stream):  # httpx, from huggingface_hub 1.0 on
        request = session.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT
        )
        with request as response:
            yield response
            yield from response.iter_bytes()
    else:
        with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
            yield response
            yield from response.iter_content(1 << 16)
