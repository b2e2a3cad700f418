"""A plan repeats the user's flags, and ends up in the server's log. Their keys must not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from vmend.deployment.words import flag_name, is_flag
from vmend.findings import Finding, Report

_HIDDEN = "***"


def hide_keys(words: Sequence[str]) -> tuple[str, ...]:
    shown, name = [], ""
    for word in words:
        if is_flag(word):
            name = flag_name(word)
            flag, equals, _ = word.partition("=")
            if equals and name in ("api-key", "hf-token"):
                word = f"{flag}={_HIDDEN}"
            name = "" if equals else name
        elif name == "api-key":  # it takes several
            word = _HIDDEN
        elif name == "hf-token":
            word, name = _HIDDEN, ""
        shown.append(word)
    return tuple(shown)


def hide_keys_in(report: Report) -> Report:
    def hidden(finding: Finding) -> Finding:
        remedies = (replace(each, command=hide_keys(each.command)) for each in finding.remedies)
        return replace(finding, remedies=tuple(remedies))

    findings = tuple(map(hidden, report.findings))
    return replace(report, args=hide_keys(report.args), findings=findings)
