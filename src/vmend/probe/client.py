"""A small HTTP client for one vLLM server.

It follows no redirect and uses no proxy, so the API key goes to the given address alone.
"""

import http.client
import json
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from vmend.deployment import Command
from vmend.errors import InputError, UsageError
from vmend.system.waiting import within

MAX_ANSWER = 64 << 20


class NoAnswerError(InputError):
    """The server cannot be reached, hung up, or took too long."""


@dataclass(frozen=True)
class Answer:
    status: int
    text: str

    def json(self) -> Any:
        """The body as JSON, or None if it is not."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None

    def complaint(self) -> str:
        """The HTTP status, with the server's error message."""
        detail = self.json()
        for key in ("error", "message", "detail"):
            if isinstance(detail, dict) and key in detail:
                detail = detail[key]
        words = " ".join(str(self.text if detail is None else detail).split())[:300]
        return f"HTTP {self.status}: {words}" if words else f"HTTP {self.status}"


class Client:
    def __init__(self, url: str, *, api_key: str | None = None, timeout: float = 60.0) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise UsageError(f"{url!r} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise UsageError(f"{url!r} is not an http or https URL, as in http://localhost:8000")
        if parts.username or parts.password:
            raise UsageError("the URL holds a user name or password; pass a key with --api-key")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("the API key holds characters that an HTTP header cannot carry")
        self._secure = parts.scheme == "https"
        self._root = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout
        self._secrets = Command(("--api-key", api_key) if api_key else ())
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"

    def ask(self, path: str, document: dict[str, Any] | None = None) -> Answer:
        """GET the path, or POST the document to it."""
        try:
            (answer,) = within(self._timeout, self._exchange(path, document))
        except TimeoutError:
            limit = f"{self._timeout:g} s"
            raise NoAnswerError(f"{self.url}{path} did not answer within {limit}") from None
        except http.client.IncompleteRead:
            raise NoAnswerError(f"the answer from {self.url}{path} broke off") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise NoAnswerError(f"no answer from {self.url}{path}: {reason}") from None
        if answer.status in (401, 403):
            hint = "check the API key" if self._headers else "set VLLM_API_KEY or pass --api-key"
            raise InputError(f"{self.url} refused us ({answer.complaint()}); {hint}")
        return answer

    def _exchange(
        self, path: str, document: dict[str, Any] | None
    ) -> Generator[Answer, None, None]:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        connection = kind(self._host, self._port, timeout=self._timeout)
        try:
            if document is None:
                connection.request("GET", self._root + path, headers=self._headers)
            else:
                headers = {**self._headers, "Content-Type": "application/json"}
                connection.request("POST", self._root + path, json.dumps(document), headers)
            response = connection.getresponse()
            body = response.read(MAX_ANSWER + 1)
            if len(body) > MAX_ANSWER:
                limit = f"the limit of {MAX_ANSWER >> 20} MiB"
                raise NoAnswerError(f"the answer from {self.url}{path} is larger than {limit}")
            if response.length:  # what Content-Length still promises
                raise http.client.IncompleteRead(body)
            text = body.decode(errors="replace")
            # An error is quoted, and a proxy's may repeat the request's headers.
            yield Answer(
                response.status, text if response.status == 200 else self._secrets.hide(text)
            )
        finally:
            connection.close()
