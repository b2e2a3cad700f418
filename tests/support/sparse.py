"""Header-only checkpoints: any size, in sparse files whose bytes are zero.

Only F32 scales of one value are 1, since a check reads them.
"""

import json
import math
import shutil
import struct
from pathlib import Path

from checkpoints import WIDTHS


def read_shapes(folder):
    """name -> (dtype, shape), for every shard in the folder."""
    shapes = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        shapes |= {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()}
    return shapes


def write_shapes(folder, shapes, *, like=None):
    """`like` lends its config and tokenizer."""
    if like:
        shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    header, end = {}, 0
    for name, (dtype, shape) in shapes.items():
        start, end = end, end + math.prod(shape) * WIDTHS.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(Path(folder, "model.safetensors"), "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            if entry["dtype"] == "F32" and math.prod(entry["shape"]) == 1:
                file.seek(8 + len(text) + entry["data_offsets"][0])
                file.write(struct.pack("<f", 1))
        file.truncate(8 + len(text) + end)
    return folder
