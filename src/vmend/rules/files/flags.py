"""Flags that do not say what they seem to."""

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


def ignored_config(subject: Subject) -> Iterator[Typed]:
    for word in subject.deployment.args:
        if word.startswith("--config="):
            yield codes.FlagIgnored(
                f"vLLM ignores {word}, and starts with none of that file's settings",
                severity="warning",
                fault="flag",
                notes=("it reads the file only after `--config` as a word of its own",),
            )
