"""The names under which vLLM asks the quantization config about a head's modules.

`fix` learns them from a rehearsal. `graft` has none, so the families whose drafter does not use
the checkpoint's names are spelled out here, and tested against real vLLM.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from vmend.checkpoint.documents import Json, setting
from vmend.checkpoint.heads import layout_of
from vmend.checkpoint.modules import layer_of

_BLOCK = r"(?=self_attn\.|mlp\.)"
# By a layout's first family: how a name starts in the checkpoint, and in the drafter.
# `i` is the layer's number as stored, and `after` counts on from the model's own layers.
_RENAMED = {
    "step3p": (r"model\.layers\.([0-9]+)\." + _BLOCK, "model.layers.{i}.mtp_block."),
    "mimo": (r"model\.mtp_layers\.([0-9]+)\." + _BLOCK, "model.layers.{after}."),
    "ernie4_5": (r"model\.mtp_block\.([0-9]+)\.", "model.layers.{after}."),
}


def drafter_names(config: Json, modules: Iterable[str]) -> dict[str, str]:
    """For each of a head's modules that the drafter calls by another name, that name."""
    layout, depth = layout_of(config), setting(config, "num_hidden_layers")
    if layout is None or layout.families[0] not in _RENAMED or type(depth) is not int:
        return {}
    stored, asked = _RENAMED[layout.families[0]]
    names = {}
    for module in modules:
        if found := re.match(stored, prefix := layer_of(module).prefix):
            number = int(found[1])
            names[module] = asked.format(i=number, after=depth + number) + prefix[found.end() :]
    return names
