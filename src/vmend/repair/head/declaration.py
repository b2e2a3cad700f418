"""What a config must say for vLLM to build a head."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vmend.checkpoint import Head
from vmend.checkpoint.documents import CONFIG, Json, section, setting
from vmend.knowledge.families import DECLARING_KEYS, DSPARK_KEYS, family_of
from vmend.repair.head.donor import DonorHead


def declared(config: Json, taken: DonorHead) -> tuple[Json, list[str]]:
    """The config with the head declared and its per-layer lists covering the head; and notes."""
    config, notes = copy.deepcopy(config), []
    text, donor = _text(config), taken.checkpoint.config
    if own := family_of(config).declared_in:
        return _with_section(config, own, taken)
    key = _declaring_key(config, taken.head)
    layers = setting(config, key)
    if key in DSPARK_KEYS:
        layers = taken.layers
    elif type(layers) is not int or layers < (taken.layers if donor else 1):
        text[key] = layers = taken.layers
        if key in config:
            config[key] = layers
        notes.append(f"{CONFIG} now declares the head: `{key}` is {layers}")
    depth = text.get("num_hidden_layers")
    if type(depth) is int:
        for name, values, how in [*_list_extensions(config, depth, layers, taken)]:
            text[name] = [*text[name][:depth], *values]
            notes.append(f"`{name}` now covers the head, {how}")
    # An exporter drops the settings that transformers does not know.
    for name, value in _text(donor).items():
        if name.startswith(("mtp_", "dspark_")) and name not in text and name not in config:
            text[name] = value
            notes.append(f"`{name}` describes the head, and is the donor's")
    return config, notes


def _with_section(config: Json, name: str, taken: DonorHead) -> tuple[Json, list[str]]:
    """For a family that describes its head in a section of its own."""
    key, own = family_of(config).declared_by, section(config, name)
    described = {**own, **section(taken.checkpoint.config, name), key: taken.layers}
    if described == own or (own.get(key) and not taken.checkpoint.config):
        return config, []
    return {**config, name: described}, [f"{CONFIG} now declares the head, in `{name}`"]


def _text(config: Json) -> Json:
    return section(config, "text_config") or config


def _declaring_key(config: Json, head: Head) -> str:
    in_use = (key for key in DECLARING_KEYS if setting(config, key))
    zeroed = (key for key in DECLARING_KEYS if setting(config, key) is not None)

    return next(in_use, None) or head.key or next(zeroed, family_of(config).declared_by)


def _list_extensions(
    config: Json, depth: int, layers: int, taken: DonorHead
) -> Iterator[tuple[str, list[Any], str]]:
    """Exporters cut per-layer lists to the model's own layers; some families index past them."""
    text, donor = _text(config), taken.checkpoint.config
    donor_depth = setting(donor, "num_hidden_layers")
    for name, ours in text.items():
        if not isinstance(ours, list) or not depth <= len(ours) < depth + layers:
            continue
        if "token" in name or name == "architectures" or f"mtp_{name}" in text:
            continue
        theirs = setting(donor, name)
        if isinstance(theirs, list) and type(donor_depth) is int:
            if len(ours) - depth < len(theirs) - donor_depth <= layers:
                yield name, theirs[donor_depth:], "with the donor's values"
        elif not donor and family_of(config).head_in_layer_lists:
            guessed = _continued(ours, depth + layers - len(ours))
            yield name, [*ours[depth:], *guessed], "by a guess, since the donor has no config"


def _continued(values: list[Any], count: int) -> list[Any]:
    """The next values of a periodic list; for any other list, its commonest value."""
    for period in range(1, len(values) // 2 + 1):
        if values[period:] == values[:-period]:
            return [values[(len(values) + n) % period] for n in range(count)]
    counts = Counter(map(repr, values))
    return [max(values, key=lambda value: counts[repr(value)])] * count
