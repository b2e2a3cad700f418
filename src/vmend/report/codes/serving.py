"""Findings about a running server: vLLM's known faults, and what its log shows."""

from vmend.report.finding import Typed


class EngineDied(Typed, code="engine-died"):
    """A process of the server ended, and the log has no exception that says why."""


class RequestFailed(Typed, code="request-failed"):
    """A request ended with an exception, and the server went on."""


class Advisory(Typed, code="advisory"):
    """The deployment meets the condition of a fault that vLLM's users have reported."""
