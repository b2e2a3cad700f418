"""The index, and which safetensors files vLLM reads because of it."""

import posixpath
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from vmend.checkpoint.documents import Json
from vmend.errors import InputError
from vmend.wording import natural_order

INDEX = "model.safetensors.index.json"
MISTRAL_INDEX = "consolidated.safetensors.index.json"
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf")  # formats that vLLM loads and we do not read

_SERIES = re.compile(r"(.+)-([0-9]{1,6})-of-(0*[0-9]{1,4})\.safetensors")


class Index(NamedTuple):
    file: str
    weight_map: Mapping[str, str]  # tensor -> file
    files: frozenset[str]  # spelled as the index spells them
    document: Json


def parse_index(file: str, document: Json, label: str) -> Index:
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) - {str}:
        raise InputError(f"{label} must have a `weight_map` from tensor names to file names")
    files = frozenset(weight_map.values())
    for name in sorted(files):
        if not is_inside(name):
            raise InputError(f"{label} points outside its folder, at {name!r}")
    return Index(file, weight_map, files, document)


def is_inside(name: str) -> bool:
    """Whether a relative file name stays within its folder."""
    return posixpath.normpath(name.replace("\\", "/")).split("/")[0] not in ("", "..")


def safetensors_files(top_files: Collection[str]) -> list[str]:
    """What the glob `*.safetensors` finds, in the order in which vLLM loads it."""
    names = (name for name in top_files if name.endswith(".safetensors") and name[0] != ".")
    return sorted(names, key=natural_order)


def is_mistral_shard(name: str) -> bool:
    return name.endswith(".safetensors") and posixpath.basename(name).startswith("consolidated")


def candidates(top_files: Collection[str], load_format: str) -> tuple[list[str], str]:
    """The files that vLLM considers, and the name of the index by which it then filters them."""
    files = safetensors_files(top_files)
    mistral = [*filter(is_mistral_shard, files)]
    if load_format == "mistral" or (load_format == "auto" and mistral):
        return mistral, MISTRAL_INDEX
    return files, INDEX


def gaps_in_series(files: Collection[str]) -> list[str]:
    """The absent members of a series such as model-00001-of-00005.safetensors."""
    series: dict[tuple[str, str, str], set[int]] = {}
    for found in filter(None, map(_SERIES.fullmatch, files)):
        stem, number, total = found.groups()
        series.setdefault((stem, f"0{len(number)}", total), set()).add(int(number))
    return [
        f"{stem}-{number:{width}}-of-{total}.safetensors"
        for (stem, width, total), numbers in series.items()
        for number in range(1, int(total) + (0 not in numbers))  # some count from zero
        if number not in numbers
    ]
