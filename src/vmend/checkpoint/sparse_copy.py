"""A Hub repository as a local folder: its small files, and sparse shards with only headers."""

import posixpath
import re
from pathlib import Path
from urllib.parse import quote

from vmend.checkpoint.checkpoint import Checkpoint
from vmend.checkpoint.documents import section
from vmend.checkpoint.header import Problem
from vmend.errors import InputError
from vmend.system.files import require_scratch_room

_SMALL = (".json", ".jinja", ".py", ".model", ".tiktoken", ".spm", "vocab.txt", "merges.txt")
_NEVER_READ = re.compile(r"trainer_state|_results\.json|data_config|\.(bin|h5|msgpack)\.index")
_SLOW_TOKENIZER = ("vocab.json", "vocab.txt", "merges.txt")
_MODULE_FOLDER = re.compile(r"[0-9]+_\w+|additional_chat_templates")  # as in 1_Pooling


def local_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
    """A folder that vLLM can be pointed at: the checkpoint's own, or a sparse copy in `scratch`.

    The copy is named like the repository, since vLLM infers a drafter's method from its name.
    """
    if checkpoint.folder is not None:
        return checkpoint.folder
    folder = Path(scratch, quote(str(checkpoint.revision), safe=""), checkpoint.name)
    try:
        if not folder.exists():
            _fill(checkpoint, folder)
    except OSError as error:
        require_scratch_room()
        reason = error.strerror or error
        raise InputError(
            f"cannot write the headers of {checkpoint.name} to {scratch}: {reason}"
        ) from None
    return folder


def _fill(checkpoint: Checkpoint, folder: Path) -> None:
    def copy(name: str) -> None:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            _write_shard(checkpoint, name, path)
        elif name.endswith(".bin"):
            path.touch()  # a module's weights, of which only the presence counts
        else:
            path.write_bytes(checkpoint.read_file(name))

    list(checkpoint.source.map(copy, _needed_files(checkpoint)))
    small = checkpoint.small_tensors or {}
    for shard in checkpoint.loaded_shards:
        with open(folder / shard.name, "r+b") as file:
            for name, tensor in shard.tensors.items():
                if name in small and checkpoint.tensors[name] is tensor:
                    file.seek(tensor.start)
                    file.write(small[name])


def _needed_files(checkpoint: Checkpoint) -> list[str]:
    # transformers builds its own tokenizers from tokenizer.json alone.
    redundant: tuple[str, ...] = ()
    if "tokenizer.json" in checkpoint.top_files and not _has_own_tokenizer(checkpoint):
        redundant = _SLOW_TOKENIZER

    def needed(name: str) -> bool:
        parent = posixpath.dirname(name)
        if parent and not _MODULE_FOLDER.fullmatch(parent):
            return name in checkpoint.shards
        small = name.endswith(_SMALL) and not _NEVER_READ.search(name) and name not in redundant
        return small or name.endswith((".safetensors", "/pytorch_model.bin"))

    return [*filter(needed, checkpoint.files)]


def _has_own_tokenizer(checkpoint: Checkpoint) -> bool:
    if "AutoTokenizer" in section(checkpoint.config, "auto_map"):
        return True
    settings = "tokenizer_config.json"
    return settings in checkpoint.top_files and b"auto_map" in checkpoint.read_file(settings)


def _write_shard(checkpoint: Checkpoint, name: str, path: Path) -> None:
    size, header = checkpoint.read_header(name)
    with open(path, "wb") as file:
        if not isinstance(header, Problem):
            file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(size)
