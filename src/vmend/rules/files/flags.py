"""Flags that the file rules themselves cannot read."""

from collections.abc import Iterator

from vmend.report import Remedy, Typed, codes
from vmend.rules.subject import Subject


def unquoted_json(subject: Subject) -> Iterator[Typed]:
    """Without this finding, the drafter would go unchecked and nothing would say so."""
    text = subject.flags.get("speculative-config")
    text = " ".join(text) if isinstance(text, list) else text  # the shell split it
    if isinstance(text, str) and text not in ("", "None", "null"):
        advice = "put the JSON in single quotes, so that the shell keeps the double ones"
        yield codes.FlagsRejected(
            f"--speculative-config is not a JSON object: {text}",
            remedies=(Remedy("flag", advice),),
            fault="flag",
            effect="crashes",
        )
