"""How an embedding model will pool, and pooling files of which only some are there."""

import posixpath
from collections.abc import Iterator

from vmend.checkpoint.side_files import MODULES, json_of, modules_of
from vmend.rehearsal.api_facts import ApiFacts
from vmend.report import Typed, codes
from vmend.report.comparison import Pooling
from vmend.rules.subject import Subject

_OF_SENTENCE_TRANSFORMERS = ("config_sentence_transformers.json", "sentence_bert_config.json")


def pooling_of(subject: Subject, facts: ApiFacts | None) -> Pooling | None:
    if facts is None or facts.pooling is None:
        return None
    files = [name for name in _settings(subject) if json_of(subject.target, name)]
    source = files[0] if files else "the architecture's default"
    return Pooling(facts.pooling, facts.normalizes, "the flags" if _is_given(subject) else source)


def faults(subject: Subject, facts: ApiFacts) -> Iterator[Typed]:
    checkpoint = subject.target
    if facts.pooling is None or _is_given(subject):
        return
    falls_back = f"so vLLM pools by {facts.pooling}, the architecture's default"
    for name in _settings(subject):
        if not json_of(checkpoint, name):
            message = f"{MODULES} names {name}, which is missing or unreadable, {falls_back}"
            yield codes.PoolingUnset(message, file=MODULES)
    others = [name for name in _OF_SENTENCE_TRANSFORMERS if name in checkpoint.top_files]
    if others and MODULES not in checkpoint.top_files and "Classif" not in subject.architecture:
        yield codes.PoolingUnset(
            f"the checkpoint has {others[0]} but no {MODULES}, {falls_back}",
            severity="warning",
            file=MODULES,
            notes=("`--base` tells how the base model pools",),
        )


def _settings(subject: Subject) -> list[str]:
    folders = (path for kind, path in modules_of(subject.target) if kind == "Pooling")
    return [posixpath.join(folder, "config.json") for folder in folders]


def _is_given(subject: Subject) -> bool:
    given = subject.flags.get("pooler-config")
    return isinstance(given, dict) and any(key.endswith("pooling_type") for key in given)
