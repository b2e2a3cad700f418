"""NVIDIA's cards."""

import os
import re
import shutil
import subprocess

from vmend.knowledge.cards import GIB, Card

# Below these capabilities vLLM runs the format through Marlin, with 16-bit activations.
_NATIVE_FROM = {"NVFP4": 100, "FP8": 89}


def _card(name: str, sm: int, memory: int) -> Card:
    weight_only = {kind: f"sm{first}" for kind, first in _NATIVE_FROM.items() if sm < first}
    return Card("nvidia", name, f"sm{sm}", memory, weight_only)


def sm_of(card: Card) -> int:
    """The compute capability, as in 90."""
    return int(card.capability.removeprefix("sm"))


CARDS = {
    "t4": _card("Tesla T4", 75, 15 * GIB),
    "a100": _card("NVIDIA A100-SXM4-80GB", 80, 80 * GIB),
    "a10": _card("NVIDIA A10", 86, 24 * GIB),
    "a10g": _card("NVIDIA A10G", 86, 22 * GIB),
    "a6000": _card("NVIDIA RTX A6000", 86, 48 * GIB),
    "rtx-3090": _card("NVIDIA GeForce RTX 3090", 86, 24 * GIB),
    "l40s": _card("NVIDIA L40S", 89, 45 * GIB),
    "l4": _card("NVIDIA L4", 89, 22 * GIB),
    "rtx-4090": _card("NVIDIA GeForce RTX 4090", 89, 24 * GIB),
    "h100": _card("NVIDIA H100 80GB HBM3", 90, 80 * GIB),
    "h200": _card("NVIDIA H200", 90, 140 * GIB),
    "h20": _card("NVIDIA H20", 90, 96 * GIB),
    "gh200": _card("NVIDIA GH200 480GB", 90, 96 * GIB),
    "b200": _card("NVIDIA B200", 100, 179 * GIB),
    "gb200": _card("NVIDIA GB200", 100, 185 * GIB),
    "b300": _card("NVIDIA B300", 103, 268 * GIB),
    "rtx-pro-6000": _card("NVIDIA RTX PRO 6000 Blackwell", 120, 96 * GIB),
    "rtx-5090": _card("NVIDIA GeForce RTX 5090", 120, 32 * GIB),
    "dgx-spark": _card("NVIDIA GB10", 121, 120 * GIB),
}


def spelling(name: str) -> str:
    """`NVIDIA GeForce RTX 4090` is `4090`, and `sm_90` is `9.0`."""
    return re.sub(r"nvidia|geforce|rtx|^sm|[\s._-]", "", name.lower())


def local_card() -> Card | None:
    # nvidia-smi answers without opening a CUDA context, so nothing is allocated on the card.
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    query = [program, "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    # nvidia-smi lists every card, whatever this variable says. It takes no MIG slice as an id.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    if first.isdecimal() or first.startswith("GPU-"):
        query.append(f"--id={first}")
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        name, capability, mib = (part.strip() for part in answer.stdout.split("\n")[0].split(","))
        sm = int(capability.replace(".", ""))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    # A card with unified memory reports none of its own.
    known = next((card.memory for card in CARDS.values() if sm_of(card) == sm), 80 * GIB)
    return _card(name, sm, int(mib) << 20 if mib.isdigit() else known)
