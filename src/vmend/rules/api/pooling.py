"""How an embedding model will pool, and pooling files of which only some are there."""

import posixpath
from collections.abc import Iterator

from vmend.checkpoint.documents import section
from vmend.checkpoint.side_files import MODULES, json_of, modules_of
from vmend.rehearsal.api_facts import ApiFacts
from vmend.report import Typed, codes
from vmend.report.comparison import Pooling
from vmend.rules.subject import Subject

_OF_SENTENCE_TRANSFORMERS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_METHODS = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}


def pooling_of(subject: Subject, facts: ApiFacts | None) -> Pooling | None:
    if facts is None or facts.pooling is None:
        return None
    files = [name for name in _settings(subject) if not _why_unread(subject, name, facts)]
    source = files[0] if files else "the architecture's default"
    return Pooling(facts.pooling, facts.normalizes, "the flags" if _is_given(subject) else source)


def faults(subject: Subject, facts: ApiFacts) -> Iterator[Typed]:
    checkpoint = subject.target
    if facts.pooling is None:
        return
    for name in _settings(subject, "Dense"):
        if checkpoint.folder and not json_of(checkpoint, name):
            message = (
                f"{MODULES} names {name}, which is missing, so vLLM leaves out that projection"
            )
            yield codes.PoolingUnset(message, file=MODULES)
    if _is_given(subject):
        return
    falls_back = f"so vLLM pools by {facts.pooling}, the architecture's default"
    for name in _settings(subject):
        if why := _why_unread(subject, name, facts):
            yield codes.PoolingUnset(f"{why}, {falls_back}", file=MODULES)
    others = [name for name in _OF_SENTENCE_TRANSFORMERS if name in checkpoint.top_files]
    if others and MODULES not in checkpoint.top_files and "Classif" not in subject.architecture:
        yield codes.PoolingUnset(
            f"the checkpoint has {others[0]} but no {MODULES}, {falls_back}",
            severity="warning",
            file=MODULES,
            notes=("`--base` tells how the base model pools",),
        )


def _why_unread(subject: Subject, name: str, facts: ApiFacts) -> str | None:
    settings = section(json_of(subject.target, name))
    if not settings:
        return f"{MODULES} names {name}, which is missing or unreadable"
    # Older releases read only the keys that are true, and not sentence-transformers' newer string.
    mode = settings.get("pooling_mode")
    if isinstance(mode, str) and _METHODS.get(mode, facts.pooling) != facts.pooling:
        return f"this release does not read `pooling_mode`, which is {mode!r} in {name}"
    return None


def _settings(subject: Subject, module: str = "Pooling") -> list[str]:
    folders = (path for kind, path in modules_of(subject.target) if kind == module)
    return [posixpath.join(folder, "config.json") for folder in folders]


def _is_given(subject: Subject) -> bool:
    given = subject.flags.get("pooler-config")
    return isinstance(given, dict) and any(key.endswith("pooling_type") for key in given)
