"""Deployments with what vLLM did on a real H100, from its start to a few requests.

The models are sparse files with true headers. usage: python startup_cases.py FOLDER
"""

import json
import lzma
import sys
import tarfile
from pathlib import Path

from sparse import write_shapes

DATA = Path(__file__).parents[1] / "data"
CASES = json.loads((DATA / "startup" / "cases.json").read_text())


def build(folder):
    with tarfile.open(DATA / "checkpoints.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    models = json.loads(lzma.decompress((DATA / "startup" / "models.json.xz").read_bytes()))
    for name, model in models.items():
        (folder / name).mkdir()
        for file, text in model["files"].items():
            (folder / name / file).write_text(text)
        write_shapes(folder / name, model["tensors"])
    (folder / "cases.json").write_text(json.dumps(CASES))
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]))
