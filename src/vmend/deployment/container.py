"""A container's files, seen from the host."""

import json
import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from vmend.deployment import Deployment
from vmend.deployment.command import Command
from vmend.deployment.variables import Variables
from vmend.deployment.words import config_words, flag_name, is_flag, split_model, take_flag
from vmend.errors import InputError

# Variables that change what vLLM does. The rest, like PATH, describe the container alone.
_KEPT_PREFIXES = ("VLLM_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# Flags whose value is a file that the loader does not need.
_DISPENSABLE = ("template", "plugin", "file", "dir", "media-path", "certs")


@dataclass
class Container:
    mounts: dict[str, Path | None]  # by path in the container; None is a volume that docker owns
    variables: Variables
    working_dir: str

    def on_host(self, path: str) -> Path | None:
        inside = PurePosixPath(posixpath.normpath(posixpath.join(self.working_dir, path)))
        for target in (inside, *inside.parents):
            if str(target) in self.mounts:
                source = self.mounts[str(target)]
                return source and source / inside.relative_to(target)
        return None

    def deployment(self, words: Sequence[str]) -> Deployment:
        """The arguments of `vllm serve` in the container, as they would be given on the host."""
        config, words = take_flag(words, "config")
        configured = config_words(self._needed(config, "--config")) if config else []
        configured_model, configured = take_flag(configured, "model")
        model, args = split_model(words, None, default=configured_model)
        # The file's flags come first, so that the command's own win, as in vLLM.
        given = Deployment(model, (*configured, *args))
        if token := given.hub_token:
            self.variables.values["HF_TOKEN"] = token
        inside = Deployment(model, Command(given.args).without_secrets())
        places = {model: self._checkpoint(model, inside.flags.revision, "the model")}
        if drafter := inside.flags.drafter:
            places[drafter] = self._checkpoint(
                drafter, inside.flags.drafter_revision, "the drafter"
            )
        environment = {
            name: value
            for name, value in self.variables.values.items()
            if name.startswith(_KEPT_PREFIXES) and not value.startswith("/")
        }
        return Deployment(places[model], self._arguments(inside.args, places), environment)

    def _checkpoint(self, name: str, revision: str | None, role: str) -> str:
        host = self.on_host(name)
        if name.startswith(("/", ".")) or (host and os.path.exists(host)):
            return str(self._needed(name, role))
        return str(self._snapshot(name, revision or "main") or name)

    def _needed(self, path: str, role: str) -> Path:
        if host := self.on_host(path):
            return host
        raise InputError(f"{role} is at {path} in the container, where no host folder is mounted")

    def _snapshot(self, repository: str, revision: str) -> Path | None:
        """The repository in the container's Hub cache, if its download is complete."""
        values = self.variables.values
        cache = values.get("XDG_CACHE_HOME") or f"{values.get('HOME') or '/root'}/.cache"
        home = values.get("HF_HOME") or f"{cache}/huggingface"
        hub = values.get("HF_HUB_CACHE") or values.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
        if (folder := self.on_host(hub)) is None:
            return None
        from vmend.checkpoint.hub import cached_snapshot, has_all_weights  # noqa: PLC0415 (slow)

        # vLLM would finish a partial download, so in that case check the Hub instead.
        snapshot = cached_snapshot(repository, revision, folder)
        with suppress(InputError):
            return snapshot.folder if snapshot and has_all_weights(snapshot) else None
        return None

    def _arguments(self, args: Sequence[str], places: dict[str, str]) -> tuple[str, ...]:
        words: list[str] = []
        flag = ""
        for word in args:
            joined = is_flag(word) and "=" in word
            flag = word.partition("=")[0] if is_flag(word) else flag
            value = word.partition("=")[2] if joined else word
            moved = self._move(value, places if _names_a_checkpoint(flag) else {})
            if moved == value and value.startswith("/") and flag_name(flag).endswith(_DISPENSABLE):
                self.variables.unresolved.append(f"{flag} {value} is not on the host; left out")
                words = words if joined else words[:-1]
            else:
                words.append(f"{flag}={moved}" if joined else moved)
        return tuple(words)

    def _move(self, value: str, places: dict[str, str]) -> str:
        """A flag's value, with the container's paths in it replaced by the host's."""
        if value.lstrip().startswith("{"):
            try:
                document = json.loads(value)
            except ValueError:
                return value
            moved = self._move_in(document, places)
            return value if moved == document else json.dumps(moved)
        if value in places:
            return places[value]
        return str(self.on_host(value) or value) if value.startswith(("/", "./")) else value

    def _move_in(self, document: Any, places: dict[str, str]) -> Any:
        if isinstance(document, dict):
            return {
                key: self._move_in(value, places if key == "model" else {})
                for key, value in document.items()
            }
        return self._move(document, places) if isinstance(document, str) else document


def _names_a_checkpoint(flag: str) -> bool:
    if "." in flag:
        return flag.endswith(".model")
    return flag_name(flag) in ("speculative-config", "spec-model", "tokenizer")
