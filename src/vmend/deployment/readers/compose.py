"""The vLLM services of a compose file."""

import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vmend.deployment import Deployment, mistakes
from vmend.deployment.container import Container
from vmend.deployment.entries import Entry
from vmend.deployment.files import read_yaml
from vmend.deployment.launch import serve_arguments
from vmend.deployment.variables import Variables, read_env_file
from vmend.errors import InputError, VmendError
from vmend.report import Finding

_OFFICIAL_IMAGE = re.compile(r"(?:.*/)?vllm/vllm-openai:v(\d+\.\d+\.\d+)(?:-[\w.-]+)?(?:@.*)?")
_ANY_OFFICIAL_IMAGE = re.compile(r"(?:.*/)?vllm/vllm-openai(?:[:@].*)?")
_ONLY_VLLM_HAS = re.compile(r"--(gpu.memory.utilization|max.model.len|speculative.config)\b")
_WORKING_DIR = "/vllm-workspace"  # of the official images


class _Loader(yaml.SafeLoader):
    """Keeps scalars as they were written, and ignores the tags `!override` and `!reset`."""

    def untagged(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.untagged)
_Loader.add_constructor("!override", _Loader.untagged)
_Loader.add_constructor("!reset", lambda _loader, _node: None)


def read_compose(path: Path) -> list[Entry]:
    entries = _entries(path, ())
    if not entries:
        raise InputError(f"{path} has no service that runs vLLM")
    return entries


def _entries(path: Path, includers: tuple[Path, ...]) -> list[Entry]:
    if path.resolve() in includers:
        raise InputError(f"{path} includes itself")
    document = _document(path)
    dotenv = path.parent / ".env"
    values = {**(read_env_file(dotenv, os.environ) if dotenv.is_file() else {}), **os.environ}
    found = (_entry(str(name), path, document, values) for name in document["services"])
    entries = [entry for entry in found if entry]
    for included in _as_list(document.get("include")):
        for name in _as_list(included.get("path") if isinstance(included, dict) else included):
            other = path.parent / Variables(values, []).expand(str(name))
            entries += _entries(other, (*includers, path.resolve()))
    return entries


def _document(path: Path) -> dict[str, Any]:
    document = read_yaml(path, _Loader)
    if isinstance(document, dict) and "include" in document:
        document.setdefault("services", {})
    if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
        raise InputError(f"{path} is not a compose file: it has no `services`")
    return document


def _entry(
    name: str, path: Path, document: dict[str, Any], values: Mapping[str, str]
) -> Entry | None:
    service = _Service(Variables(values, []))
    if os.path.exists(override := path.with_name(f"{path.stem}.override{path.suffix}")):
        service.outer.unresolved.append(
            f"{override.name} was not merged; check the output of `docker compose config`"
        )
    problem = None
    try:
        service.read(name, path, document)
        deployment = service.deployment()
    except (VmendError, RecursionError) as error:
        deployment, problem = None, f"service {name}: {error}"
    if deployment is None and not (problem and service.may_be_vllm):
        return None
    official = _OFFICIAL_IMAGE.fullmatch(service.image)
    return Entry(
        deployment or Deployment(""),
        problem,
        service=name,
        image=service.image or None,
        release=official[1] if official else None,
        unresolved=tuple(dict.fromkeys(service.outer.unresolved)),
        mistakes=tuple(service.mistakes),
    )


class _Service:
    """One service, with variables expanded and `extends` followed."""

    def __init__(self, outer: Variables) -> None:
        self.outer = outer
        self.image = ""
        self.may_be_vllm = True  # until it has been read
        self.mistakes: list[Finding] = []
        self._built = False
        self._entrypoint: list[str] | None = None
        self._command: list[str] = []
        self._container = Container({}, Variables({}, outer.unresolved), _WORKING_DIR)

    def read(self, name: str, path: Path, document: dict[str, Any], depth: int = 0) -> None:
        fields = document["services"].get(name)
        if not isinstance(fields, dict) or depth > 16:
            raise InputError(f"{path} does not define {name!r}, or it extends itself")
        if parent := fields.get("extends"):
            parent = parent if isinstance(parent, dict) else {"service": parent}
            file = path.parent / self._text(parent["file"]) if "file" in parent else path
            home = document if file == path else _document(file)
            self.read(self._text(parent.get("service")), file, home, depth + 1)
        self.image = self._text(fields.get("image")) or self.image
        self._built |= "build" in fields
        if fields.get("entrypoint") is not None:
            self._entrypoint = self._words(fields["entrypoint"])
        if fields.get("command") is not None:
            self._command = self._words(fields["command"])
        self._container.working_dir = (
            self._text(fields.get("working_dir")) or self._container.working_dir
        )
        self._read_environment(fields, path.parent)
        for volume in _as_list(fields.get("volumes")):
            self._read_volume(volume, path.parent, document.get("volumes"))

    def deployment(self) -> Deployment | None:
        """None for a service that does not serve with vLLM."""
        words = [*(self._entrypoint or ()), *self._command]
        image_name = self.image.partition("@")[0].rpartition("/")[2]
        self.may_be_vllm = bool(
            re.search(r"vllm(?!.*(router|proxy|exporter))", image_name)
            or _ONLY_VLLM_HAS.search(" ".join(words))
        )
        noted = len(self.outer.unresolved)
        arguments = serve_arguments(words, self._container)
        if arguments is None:
            del self.outer.unresolved[noted:]
            if not self.may_be_vllm or re.search(r"\bray start\b", " ".join(words)):
                return None
            if self._entrypoint is not None or not words:
                raise InputError("found no `vllm serve` in its entrypoint or command")
            arguments = words[1:] if words[0] == "serve" else words  # the image's entrypoint
        self.may_be_vllm = True
        self._note_changes_to_vllm()
        # The entrypoint of any other image is unknown to us.
        official = _ANY_OFFICIAL_IMAGE.fullmatch(self.image) and not self._built
        if official and self._entrypoint is None and arguments != words:
            self.mistakes.append(mistakes.entrypoint_repeated(words[0]))
        arguments, found = mistakes.read_past(arguments)
        self.mistakes += found
        return self._container.deployment(arguments)

    def _note_changes_to_vllm(self) -> None:
        for target in self._container.mounts:
            if re.search(r"/(site|dist)-packages(/|$)", target):
                self.outer.unresolved.append(f"the code mounted at {target} was not applied")
        for name in ("PYTHONPATH", "HF_ENDPOINT"):
            if self._container.variables.values.get(name):
                self.outer.unresolved.append(f"the service's {name} was not applied")

    def _read_environment(self, fields: dict[str, Any], folder: Path) -> None:
        values = self._container.variables.values
        for item in _as_list(fields.get("env_file")):
            spec = item if isinstance(item, dict) else {"path": item}
            file = folder / os.path.expanduser(self._text(spec.get("path")))
            if os.path.isfile(file):
                values.update(read_env_file(file, self.outer.values))
            elif spec.get("required") != "false":
                self.outer.unresolved.append(f"the env_file {file} does not exist")
        environment = fields.get("environment")
        if not isinstance(environment, dict):
            pairs = (
                self._text(item, expand=False).partition("=") for item in _as_list(environment)
            )
            environment = {name: value if equals else None for name, equals, value in pairs}
        for name, value in environment.items():
            if value is not None:
                values[str(name)] = self._text(value)
            elif name in self.outer.values:
                values[name] = self.outer.values[name]

    def _read_volume(self, volume: object, folder: Path, named: object) -> None:
        if isinstance(volume, dict):
            source, target = self._text(volume.get("source")), self._text(volume.get("target"))
            is_path = volume.get("type") == "bind"
        else:
            source, _, rest = self._text(volume).partition(":")
            source, target = (source, rest.partition(":")[0]) if rest else ("", source)
            is_path = source.startswith((".", "/", "~"))
        if not is_path:
            source = self._text(_bound_folder(named, source))
        host = Path(os.path.abspath(folder / os.path.expanduser(source))) if source else None
        self._container.mounts[posixpath.normpath(target)] = host

    def _words(self, command: object) -> list[str]:
        if isinstance(command, list):
            return [self._text(word) for word in command]
        try:
            return shlex.split(self._text(command))
        except ValueError as error:
            raise InputError(f"cannot split its command: {str(error).lower()}") from None

    def _text(self, value: object, *, expand: bool = True) -> str:
        if value is not None and not isinstance(value, str):
            raise InputError(f"it has a {type(value).__name__} where compose takes a string")
        return self.outer.expand(value or "") if expand else value or ""


def _bound_folder(volumes: object, name: str) -> object:
    """The host folder behind a named volume, which only one with a `device` has."""
    for key in (name, "driver_opts", "device"):
        volumes = volumes.get(key) if isinstance(volumes, dict) else None
    return volumes


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
