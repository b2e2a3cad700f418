"""The demo's checkpoint, and the mistake that users make with it.

export.tar.xz holds `export/`, a Qwen3.5 with tiny random weights as ModelOpt 0.45 exported it in
NVFP4, and `head/`, the BF16 MTP head that the export dropped.
"""

import json
import shutil
import tarfile
from pathlib import Path

from vmend.checkpoint import open_checkpoint


def unpack(folder: Path) -> None:
    # File by file, because `extractall` warns without a filter, and early 3.10s have none.
    with tarfile.open(Path(__file__).with_name("export.tar.xz")) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                (folder / member.name).parent.mkdir(exist_ok=True)
                (folder / member.name).write_bytes(content.read())


def splice_by_hand(export: Path, head: Path, out: Path) -> None:
    """Put the head back, and list its modules under a key that vLLM does not read."""
    shutil.copytree(export, out)
    (out / "model.safetensors").rename(out / "model-main.safetensors")
    shutil.copytree(head, out, dirs_exist_ok=True)
    weight_map = {
        name: shard.name
        for shard in sorted(out.glob("*.safetensors"))
        for name in open_checkpoint(str(shard)).tensors
    }
    index = {"metadata": {}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["exclude_modules"] = [
        name.removesuffix(".weight") for name in weight_map if name.startswith("mtp.")
    ]
    (out / "config.json").write_text(json.dumps(config, indent=2))
