"""Find `vllm serve` in a container's command, behind shells, scripts and wrappers."""

import os
import posixpath
import re
from collections.abc import Sequence

from vmend.deployment import shell
from vmend.deployment.container import Container
from vmend.deployment.files import read_text

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.(\w+\.)*api_server")
_PRELUDES = ("exec", "env", "export", "then", "do", "else", "{")
# Commands that cannot change what vLLM will find.
_HARMLESS = re.compile(r"set|echo|printf|sleep|ls|mkdir|ulimit|nvidia-smi|ray|if|fi|done|[\[}:]+")
_DEEPEST = 8


def serve_arguments(words: Sequence[str], container: Container, depth: int = 0) -> list[str] | None:
    """What follows `vllm serve`, or None if the command does not start vLLM.

    Assignments and `cd` commands that precede it are applied to `container`.
    """
    words = _after_assignments(words, container)
    if not words or depth > _DEEPEST or _HARMLESS.fullmatch(words[0]):
        return None
    for at, word in enumerate(words):
        if _SERVER_MODULE.fullmatch(word):
            return words[at + 1 :]
        is_cli = posixpath.basename(word) in ("vllm", "vllm.entrypoints.cli.main")
        if is_cli and words[at + 1 : at + 2] == ["serve"]:
            if at and posixpath.basename(words[0]) == "vmend":
                _note_skipped(words[:at], container)
            return words[at + 2 :]
    if script := _script(words, container):
        return _search_script(*script, container, depth)
    if words[0] == "cd" and words[1:]:
        container.working_dir = posixpath.join(container.working_dir, words[1])
    else:
        _note_skipped(words, container)
    return None


def _search_script(
    script: str, arguments: Sequence[str], container: Container, depth: int
) -> list[str] | None:
    for command in shell.commands(script, container.variables, arguments):
        if (found := serve_arguments(command, container, depth + 1)) is not None:
            return found
    return None


def _after_assignments(words: Sequence[str], container: Container) -> list[str]:
    for at, word in enumerate(words):
        if shell.is_assignment(word):
            name, _, value = word.partition("=")
            container.variables.values[name] = value
        elif posixpath.basename(word) not in _PRELUDES:
            return list(words[at:])
    return []


def _script(words: list[str], container: Container) -> tuple[str, list[str]] | None:
    """The text and the arguments of the shell script that the command runs, if it is readable."""
    for at, word in enumerate(words):
        if posixpath.basename(word) not in _SHELLS:
            continue
        rest = words[at + 1 :]
        inline = False
        while rest and (rest[0].startswith("-") or rest[0] == "pipefail"):
            inline |= re.fullmatch(r"-[a-z]*c[a-z]*", rest.pop(0)) is not None
        if inline and rest:
            return rest[0], rest[2:]  # rest[1] becomes $0
        return _mounted_script(rest, container) if rest else None
    return _mounted_script(words, container) if words[0].endswith(".sh") else None


def _mounted_script(words: list[str], container: Container) -> tuple[str, list[str]] | None:
    path = container.on_host(words[0])
    return (read_text(path), words[1:]) if path and os.path.isfile(path) else None


def _note_skipped(words: Sequence[str], container: Container) -> None:
    shown = " ".join(words[:4]) + " ..." * (len(words) > 4)
    container.variables.unresolved.append(f"the container first runs `{shown}`, which was not run")
