"""The release that added each architecture, quant method, speculative setting and flag.

`scripts/release_table.py` writes additions.json from the sources of the supported releases.
"""

import json
from functools import cache
from pathlib import Path
from typing import Literal

from vmend.knowledge.releases import Change

Kind = Literal["architecture", "quant method", "speculative method", "speculative setting", "flag"]
TABLE = Path(__file__).with_suffix(".json")


@cache
def additions() -> dict[Kind, dict[str, list[str]]]:
    """By kind and release. What the oldest supported release has is not listed."""
    table: dict[Kind, dict[str, list[str]]] = json.loads(TABLE.read_text())
    return table


def addition(kind: Kind, name: str) -> Change | None:
    release = next((each for each, names in additions()[kind].items() if name in names), None)
    return Change(release, f"it has the {kind} {name}") if release else None
