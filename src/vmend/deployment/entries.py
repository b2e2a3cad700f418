"""One of several deployments in a file. One that cannot be read does not hide the others."""

from dataclasses import dataclass

from vmend.deployment import Deployment
from vmend.report import Finding


@dataclass(frozen=True)
class Entry:
    deployment: Deployment
    problem: str | None = None  # why it cannot be checked
    service: str | None = None  # the rest is known only for a compose service
    image: str | None = None
    release: str | None = None  # the one that the image's tag names
    unresolved: tuple[str, ...] = ()
    mistakes: tuple[Finding, ...] = ()  # in how the command is written
