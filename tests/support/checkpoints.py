"""Copy a checkpoint and plant faults in it, without torch.

model = copy_checkpoint(corpus / "llama-modelopt0.49-fp8", tmp_path / "model")
with edit_tensors(model) as tensors:
    del tensors["lm_head.weight"]
    tensors["model.layers.0.mlp.down_proj.input_scale"] = scalar(0.0)
with edit_json(model / "config.json") as config:
    config["quantization_config"]["ignore"].append("model.layers.1*")
"""

import json
import math
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

INDEX = "model.safetensors.index.json"
WIDTHS = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}  # the rest take one byte


class Stored(NamedTuple):
    dtype: str
    shape: tuple
    data: bytes


def filled(dtype, *shape, byte=0x38):
    """A tensor of one repeated byte. The default is a sound value in every dtype."""
    return Stored(dtype, shape, bytes([byte]) * (math.prod(shape) * WIDTHS.get(dtype, 1)))


def scalar(value, shape=()):
    return Stored("F32", shape, struct.pack("<f", value))


def value_of(tensor):
    return struct.unpack("<f", tensor.data)[0]


def copy_checkpoint(source, destination):
    """A writable copy."""
    destination = Path(destination)
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    destination.chmod(0o755)
    return destination


def read_shard(path):
    raw = Path(path).read_bytes()
    data_start = 8 + int.from_bytes(raw[:8], "little")
    header, data = json.loads(raw[8:data_start]), raw[data_start:]
    header.pop("__metadata__", None)
    return {
        name: Stored(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def write_shard(path, tensors):
    """Widest dtypes first, as the safetensors library orders them."""
    ordered = sorted(tensors.items(), key=lambda item: (-WIDTHS.get(item[1].dtype, 1), item[0]))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, data) in ordered:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(tensor.data for _, tensor in ordered)
    _replace(path, struct.pack("<Q", len(text)) + text + data)


def read_tensors(folder):
    """Every tensor of every shard in the folder."""
    shards = map(read_shard, sorted(Path(folder).glob("*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def write_index(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    weight_map = {name: shard.name for shard in shards for name in read_shard(shard)}
    write_json(Path(folder, INDEX), {"metadata": {}, "weight_map": weight_map})


def write_checkpoint(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    write_shard(folder / "model.safetensors", tensors)
    return folder


@contextmanager
def edit_tensors(folder):
    """Tensors stay in their shards, new ones join the last, and an index is kept true."""
    shards = {path: read_shard(path) for path in sorted(Path(folder).glob("*.safetensors"))}
    homes = {name: path for path, shard in shards.items() for name in shard}
    tensors = {name: shards[path][name] for name, path in homes.items()}
    yield tensors
    last = max(shards)
    for path in shards:
        write_shard(path, {n: t for n, t in tensors.items() if homes.get(n, last) == path})
    if Path(folder, INDEX).exists():
        write_index(folder)


def write_json(path, document):
    _replace(path, json.dumps(document, indent=2).encode())


@contextmanager
def edit_json(path):
    document = json.loads(Path(path).read_text(encoding="utf-8"))
    yield document
    write_json(path, document)


def _replace(path, data):
    """Never write in place: the file may be a link to one that other tests share."""
    Path(path).unlink(missing_ok=True)
    Path(path).write_bytes(data)
