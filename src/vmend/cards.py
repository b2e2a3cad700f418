"""The GPUs that a rehearsal can pretend to be."""

from __future__ import annotations

import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from typing import Literal

from vmend.errors import UsageError

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    name: str
    sm: int  # compute capability, as in 90
    memory: int  # bytes
    source: Literal["flag", "local", "default"] = "flag"

    @property
    def capability(self) -> str:
        return f"sm{self.sm}"


# The first card of each capability stands for it.
CARDS = {
    "t4": Card("Tesla T4", 75, 15 * GIB),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 80 * GIB),
    "a10": Card("NVIDIA A10", 86, 24 * GIB),
    "a10g": Card("NVIDIA A10G", 86, 22 * GIB),
    "a6000": Card("NVIDIA RTX A6000", 86, 48 * GIB),
    "rtx-3090": Card("NVIDIA GeForce RTX 3090", 86, 24 * GIB),
    "l40s": Card("NVIDIA L40S", 89, 45 * GIB),
    "l4": Card("NVIDIA L4", 89, 22 * GIB),
    "rtx-4090": Card("NVIDIA GeForce RTX 4090", 89, 24 * GIB),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 80 * GIB),
    "h200": Card("NVIDIA H200", 90, 140 * GIB),
    "h20": Card("NVIDIA H20", 90, 96 * GIB),
    "gh200": Card("NVIDIA GH200 480GB", 90, 96 * GIB),
    "b200": Card("NVIDIA B200", 100, 179 * GIB),
    "gb200": Card("NVIDIA GB200", 100, 185 * GIB),
    "b300": Card("NVIDIA B300", 103, 268 * GIB),
    "rtx-pro-6000": Card("NVIDIA RTX PRO 6000 Blackwell", 120, 96 * GIB),
    "rtx-5090": Card("NVIDIA GeForce RTX 5090", 120, 32 * GIB),
    "dgx-spark": Card("NVIDIA GB10", 121, 120 * GIB),
}


def choose_card(wanted: str | None) -> Card:
    """The card that `--gpu` names; without it the local card, else an H100."""
    if wanted is None:
        return _local_card() or replace(CARDS["h100"], source="default")
    for name, card in CARDS.items():
        if _key(wanted) in map(_key, (name, card.name, card.capability)):
            return card
    capabilities = ", ".join(dict.fromkeys(card.capability for card in CARDS.values()))
    raise UsageError(
        f"unknown GPU {wanted!r}; choose from {', '.join(CARDS)}, "
        f"or give its compute capability: {capabilities}"
    )


def _key(name: str) -> str:
    """`NVIDIA GeForce RTX 4090` is `4090`, and `sm_90` is `9.0`."""
    return re.sub(r"nvidia|geforce|rtx|^sm|[\s._-]", "", name.lower())


def _local_card() -> Card | None:
    # nvidia-smi answers without opening a CUDA context, so nothing is allocated on the card.
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    query = [program, "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        name, capability, mib = (part.strip() for part in answer.stdout.split("\n")[0].split(","))
        sm = int(capability.replace(".", ""))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    # A card with unified memory reports none of its own.
    known = next((card.memory for card in CARDS.values() if card.sm == sm), 80 * GIB)
    return Card(name, sm, int(mib) << 20 if mib.isdigit() else known, "local")
