"""The names under which vLLM asks the quantization config about a head's modules.

`fix` learns them from a rehearsal. `graft` has none, and goes by the family's `drafter_names`.
"""

from collections.abc import Iterable

from vmend.checkpoint.documents import Json, setting
from vmend.knowledge.families import family_of
from vmend.knowledge.layers import layer_of
from vmend.knowledge.names import split_at_layer


def drafter_names(config: Json, modules: Iterable[str]) -> dict[str, str]:
    """For each of a head's modules that the drafter calls by another name, that name."""
    family = family_of(config)
    renamed, depth = family.drafter_names, setting(config, "num_hidden_layers")
    if renamed is None or type(depth) is not int:
        return {}
    stack, asked = renamed
    names = {}
    for module in modules:
        prefix = layer_of(module).prefix
        for old, new in family.drafter_renames:
            prefix = prefix.replace(old, new)
        parts = split_at_layer(prefix)
        if parts and parts.before == stack and parts.after.startswith((".self_attn.", ".mlp.")):
            number = int(parts.number)
            names[module] = asked.format(i=number, after=depth + number) + parts.after
    return {module: name for module, name in names.items() if name != layer_of(module).prefix}
