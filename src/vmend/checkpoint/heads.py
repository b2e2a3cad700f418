"""Find a checkpoint's MTP head, and tell which of its modules are missing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vmend.checkpoint.documents import Json, section, setting
from vmend.checkpoint.header import Tensor
from vmend.knowledge.families import (
    DECLARING_KEYS,
    DSPARK_KEYS,
    EXPERT_COUNT_KEYS,
    HeadLayout,
    family_of,
)
from vmend.knowledge.names import (
    WEIGHTS,
    before_head,
    split_at_decoder_layer,
    split_at_expert,
    split_at_layer,
)
from vmend.wording import natural_order

_MAX_LAYERS = 64


_UNKNOWN_INLINE = HeadLayout("")
_UNKNOWN_APART = HeadLayout("mtp.")


@dataclass(frozen=True)
class Head:
    layout: HeadLayout
    key: str | None  # the setting that declares it
    layers: int  # as declared; 0 for a head that is stored but not declared
    first_layer: int  # the number of its first layer in tensor names
    stack: str  # how the names of the model's own layers start, as in "model.layers."
    experts: int  # routed experts a layer, 0 if unknown
    tensors: Mapping[str, Tensor]
    _model_layers: tuple[frozenset[str], ...]  # the modules of each kind of layer in the model

    @property
    def prefix(self) -> str:
        """How its first tensors' names start."""
        return self.layout.prefix or f"{self.stack}{self.first_layer}."

    def owns(self, name: str) -> bool:
        if not self.layout.inline:
            return before_head(name) is not None
        parts = split_at_layer(name)
        beyond = parts and parts.before == self.stack and int(parts.number) >= self.first_layer
        return bool(beyond) or name.startswith(self.layout.beside)

    def missing(self, tensor_names: Iterable[str] | None = None) -> list[str]:
        """The modules that a complete head has and these tensors lack; by default, its own."""
        names = [*filter(self.owns, self.tensors if tensor_names is None else tensor_names)]
        root = self._root(names)
        present = {name.removeprefix(root) for name in _weighted_modules(names)}
        count = 1 if self.layout.first_layer_only else min(self.layers or 1, _MAX_LAYERS)
        wanted: set[str] = set()
        for number in range(self.first_layer, self.first_layer + count):
            wanted.update(module.format(i=number) for module in self.layout.modules)
            if self.layout.block:
                wanted.update(self._block_modules(self.layout.block.format(i=number), present))
        lacking = wanted - present - set(map(_fold_experts, present))
        return sorted((root + module for module in lacking), key=natural_order)

    def _root(self, names: list[str]) -> str:
        if self.layout.inline:
            return self.stack
        return before_head(names[0] if names else self.layout.prefix) or ""

    def _block_modules(self, block: str, present: set[str]) -> set[str]:
        """The modules that a head's decoder layer needs, from the most similar model layer."""
        own = {module.removeprefix(block) for module in present if module.startswith(block)}
        folded = set(map(_fold_experts, own))
        nearest = min(
            self._model_layers, key=lambda layer: len(layer ^ folded), default=frozenset()
        )
        # A model with layers removed may have no MoE layer left, while its head has experts.
        if _has_experts(folded) and not _has_experts(nearest):
            nearest = frozenset(module for module in nearest if not module.startswith("mlp."))
        single = {parts._replace(number="") for parts in map(split_at_expert, own) if parts}
        experts = {parts.at(number) for parts in single for number in range(self.experts)}
        return {block + module for module in nearest | experts}


def find_head(config: Json, modules: Mapping[str, Mapping[str, Tensor]]) -> Head | None:
    """The head that the config declares or the tensors hold."""
    family = family_of(config)
    declaring = section(config, family.declared_in) if family.declared_in else config
    key = next((key for key in DECLARING_KEYS if _count(setting(declaring, key))), None)
    layers = _count(setting(declaring, key)) if key else 0
    layout = family.head
    if family.dspark and (of_dspark := [each for each in DSPARK_KEYS if setting(config, each)]):
        layout, key, layers = family.dspark, key or of_dspark[0], layers or 1
    beside = layout.beside if layout else ()
    depth = _count(setting(config, "num_hidden_layers"))
    # Keep only the first routed expert: the others are alike, and are 90% of the names.
    outline = [name for name in modules if ".experts." not in name or ".experts.0." in name]
    stack, numbered = _layer_stack(outline)
    apart = any(before_head(name) is not None for name in outline if not name.startswith(beside))
    beyond = bool(depth) and any(number >= depth for number in numbered)
    if layout is None or (layout.inline and apart) or (beyond and not apart and not layout.inline):
        layout = _UNKNOWN_APART if apart else _UNKNOWN_INLINE
    if not key and not apart and not (beyond and layout is not _UNKNOWN_INLINE):
        return None
    if layout.inline and not depth:
        return None
    kinds = _kinds_of_layer(modules, (numbered[n] for n in numbered if n < depth))
    tensors: dict[str, Tensor] = {}
    head = Head(
        layout=layout,
        key=key,
        layers=layers,
        first_layer=depth if layout.inline else 0,
        stack=stack,
        experts=expert_count(config),
        tensors=tensors,
        _model_layers=kinds,
    )
    if apart or beyond:
        hints = [f"{stack}{n}." for n in numbered if n >= depth] if layout.inline else ["mtp"]
        hints += beside
        for name in (name for hint in hints for name in modules if hint in name + "."):
            tensors.update((t.name, t) for t in modules[name].values() if head.owns(t.name))
    return head


def expert_count(config: Json) -> int:
    counts = (_count(setting(config, key)) for key in EXPERT_COUNT_KEYS)
    return next((count for count in counts if 0 < count <= 1 << 16), 0)


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0


def _layer_stack(modules: Iterable[str]) -> tuple[str, dict[int, list[str]]]:
    """The language model's stack of layers, and the modules of each layer."""
    stacks: dict[str, dict[int, list[str]]] = {}
    for module in modules:
        if parts := split_at_decoder_layer(module):
            stacks.setdefault(parts.before, {}).setdefault(int(parts.number), []).append(module)
    return max(stacks.items(), key=lambda stack: len(stack[1]), default=("model.layers.", {}))


def _kinds_of_layer(
    modules: Mapping[str, Mapping[str, Tensor]], layers: Iterable[list[str]]
) -> tuple[frozenset[str], ...]:
    kinds = []
    for layer in layers:
        names = (tensor.name for module in layer for tensor in modules[module].values())
        found = filter(None, map(split_at_layer, _weighted_modules(names)))
        kinds.append(frozenset(_fold_experts(each.after[1:]) for each in found))
    # A head uses full attention, even in a model whose other layers are recurrent.
    attending = (kind for kind in kinds if any("self_attn." in module for module in kind))
    return tuple(dict.fromkeys(attending))


def _weighted_modules(tensor_names: Iterable[str]) -> set[str]:
    """The modules whose weight is among these tensors. Stacked experts have no `.weight`."""
    split = (name.rpartition(".") for name in tensor_names)
    return {module for module, _, part in split if part in WEIGHTS or module.endswith(".experts")}


def _has_experts(folded: Iterable[str]) -> bool:
    return any(module.endswith(".experts") for module in folded)


def _fold_experts(module: str) -> str:
    block, experts, _ = module.partition(".experts.")
    return block + ".experts" if experts else module
