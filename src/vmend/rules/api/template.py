"""A chat template that does not compile, raises, or leaves out what the user wrote."""

from collections.abc import Iterator

from vmend.checkpoint.side_files import template_of
from vmend.knowledge.conversations import QUESTION
from vmend.rehearsal.api_facts import ApiFacts, Raised
from vmend.report import Severity, Typed, codes
from vmend.rules.subject import Subject

_DELIBERATE = "TemplateError"  # what a template's own `raise_exception` raises
_OF_SYNTAX = ("TemplateSyntaxError", "TemplateAssertionError")


def faults(subject: Subject, facts: ApiFacts) -> Iterator[Typed]:
    def finding(what: str, severity: Severity, raised: Raised | None = None) -> Typed:
        is_own = not (subject.flags.get("chat-template") or subject.flags.get("tokenizer"))
        own = template_of(subject.target) if is_own else None
        why = f": {' '.join(raised.text.split())}" if raised else ""
        return codes.BadChatTemplate(
            f"the chat template {what}{why}",
            severity=severity,
            file=own[0] if own else None,
            fault="checkpoint" if is_own else "flag",
        )

    user = facts.turns.get("user")
    if user is None:
        return
    if user.raised and user.raised.kind in _OF_SYNTAX:
        yield finding("does not compile, so every chat request fails", "error", user.raised)
    elif user.raised:
        severity: Severity = "warning" if user.raised.kind == _DELIBERATE else "error"
        yield finding("fails on a user turn", severity, user.raised)
    elif QUESTION not in user.prompt:
        # Some models for images have a fixed prompt.
        yield finding("leaves out the user's text", "warning" if facts.is_multimodal else "error")
    else:
        for name, turn in facts.turns.items():
            if turn.raised:
                yield finding(
                    f"fails on a {name} turn", _harm(subject, name, turn.raised), turn.raised
                )


def _harm(subject: Subject, turn: str, raised: Raised) -> Severity:
    """Many sound templates have no system role, or no tools."""
    if turn == "tool":
        return "error" if subject.flags.get("enable-auto-tool-choice") else "note"
    return "note" if raised.kind == _DELIBERATE else "warning"
