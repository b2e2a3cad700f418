"""Configs that vLLM rejects, that disagree, or whose exclusions it does not read."""

from __future__ import annotations

from collections.abc import Iterator

from vmend.checkpoint import Quantization
from vmend.checkpoint.documents import CONFIG, section
from vmend.checkpoint.formats import declared_places
from vmend.checkpoint.formats.modelopt import MIXED, ModelOpt
from vmend.checkpoint.modules import Layer, is_embedding
from vmend.findings import Finding
from vmend.lint.exclusions import meant_for, unread_lists
from vmend.lint.subject import Subject
from vmend.lint.wording import first_of, in_order

_COMPARED_KEYS = ("quant_method", "bits", "group_size", "desc_act", "sym", "format")


def rejected(subject: Subject) -> Iterator[Finding]:
    checkpoint, settings = subject.checkpoint, subject.checkpoint.quantization
    read = {CONFIG, checkpoint.index and checkpoint.index.file, settings and settings.place.file}
    for file, flaw in checkpoint.encoding_flaws.items():
        yield Finding(
            "config-rejected",
            "error" if file in read else "warning",
            f"{file} {flaw}, and vLLM reads only plain UTF-8",
            effect="crashes",
            file=file,
            notes=("save it as UTF-8 without a BOM; CRLF line ends do no harm",),
            _facts={"reencode": [file]},
        )
    if subject.config_is_replaced:
        return
    if CONFIG not in checkpoint.documents and "params.json" not in checkpoint.top_files:
        yield _rejection(CONFIG, f"the checkpoint has no {CONFIG}")
    if not isinstance(checkpoint.config.get("quantization_config", {}), dict | None):
        yield _rejection(CONFIG, f"`quantization_config` in {CONFIG} must be a JSON object")
    if settings is None or (settings.needs_flag and not subject.names_quantization):
        return
    for flaw in settings.flaws():
        yield _rejection(settings.place.file, f"vLLM rejects {settings.place}: {flaw}")
    settings.try_regexes()
    for pattern, reason in settings.regexes.unusable.items():
        shown = pattern if len(pattern) <= 120 else pattern[:117] + "..."
        yield _rejection(settings.place.file, f"vLLM cannot use the regex `{shown}`: {reason}")


def _rejection(file: str, message: str) -> Finding:
    return Finding("config-rejected", "error", message, effect="crashes", file=file)


def _unexplained_layers(subject: Subject) -> Iterator[tuple[Layer, list[str]]]:
    for layer, members in subject.checkpoint.layers.items():
        if layer not in subject.reported and not is_embedding(layer.prefix):
            yield layer, members


def unread_exclusions(subject: Subject) -> Iterator[Finding]:
    """Unread entries that would make a difference, where no precision-mismatch says so already."""
    quantization, stored = subject.quantization, subject.checkpoint.stored
    if quantization is None:
        return
    exposed = {
        layer: members
        for layer, members in _unexplained_layers(subject)
        if not stored[members[0]] and not quantization.skips(layer)
    }
    for unread in unread_lists(quantization):
        if any(
            meant_for(quantization, unread.entries, layer, subject.checkpoint.layers[layer])
            for layer in subject.reported
        ):
            subject.reported.update(exposed)
            continue
        meant = [
            layer
            for layer in exposed
            if meant_for(quantization, unread.entries, layer, exposed[layer])
        ]
        # vLLM spares this one, so a list may as well be unread.
        meant = [
            layer for layer in meant if layer not in subject.reported and layer.prefix != "mtp.fc"
        ]
        if not meant:
            continue
        subject.reported.update(meant)
        modules = in_order(module for layer in meant for module in exposed[layer])
        yield Finding(
            "exclusion-not-read",
            "warning",
            f"{unread.place.file} excludes {first_of(modules)} under `{unread.key}`, "
            f"but vLLM reads `{quantization.exclusion_key}` in {quantization.place.file}",
            tensors=tuple(f"{module}.weight" for module in modules),
            file=unread.place.file,
            notes=(_NEWER_RELEASES,)
            * (
                unread.key == "exclude_modules"
                and unread.place == quantization.place
                and quantization.name == "modelopt"
            ),
            _facts={"exclude": [*modules]},
        )


_NEWER_RELEASES = "from 0.33.0 on, vLLM falls back on `exclude_modules` where `ignore` is absent"


def disagreements(subject: Subject) -> Iterator[Finding]:
    quantization = subject.quantization
    if quantization is None:
        return
    if isinstance(quantization, ModelOpt):
        twin = quantization.twin
        others = {twin.place: [*_between_twins(subject, quantization, twin)]} if twin else {}
    else:
        places = (place for place in declared_places(quantization.documents))
        others = {
            place: [*_between_blocks(quantization, place.block(quantization.documents))]
            for place in places
        }
    for place, differences in others.items():
        if differences:
            yield Finding(
                "configs-disagree",
                "warning",
                f"{quantization.place} and {place} disagree, and vLLM reads the first",
                file=place.file,
                notes=tuple(differences),
            )


def _between_blocks(quantization: Quantization, other: dict[str, object]) -> Iterator[str]:
    for key in _COMPARED_KEYS:
        if key in quantization.block and key in other and quantization.block[key] != other[key]:
            yield f"`{key}` is {quantization.block[key]} in one and {other[key]} in the other"


def _between_twins(subject: Subject, read: ModelOpt, twin: ModelOpt) -> Iterator[str]:
    if twin.algo and read.algo != twin.algo:
        yield f"`quant_algo` is {read.algo} in one and {twin.algo} in the other"
        return
    if _quantizes_kv_cache(read) != _quantizes_kv_cache(twin):
        quantizing = read if _quantizes_kv_cache(read) else twin
        yield f"only {quantizing.place.file} declares a quantized KV cache"
    if next(twin.flaws(), None):  # as when only one of them has the map of layers
        return
    in_one = set(read.exclusions).symmetric_difference(twin.exclusions)
    if not in_one and read.algo != MIXED:
        return
    differing = in_order(
        members[0]
        for layer, members in _unexplained_layers(subject)
        if layer.prefix != "mtp.fc" and read.skips(layer) != twin.skips(layer)
    )
    if differing:
        yield f"only one of them excludes {first_of(differing)}"


def _quantizes_kv_cache(settings: ModelOpt) -> bool:
    return bool(
        settings.block.get("kv_cache_quant_algo") or section(settings.block, "kv_cache_scheme")
    )
