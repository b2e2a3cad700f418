"""vLLM's error signatures: the finding for each exception that no one tensor accounts for.

The first signature that recognises an exception wins.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

from vmend.knowledge.releases import (
    PROJECTS_DFLASH_BY_LAYER,
    TIES_QUANTIZED_HEADS,
    parse_release,
    working_transformers,
)
from vmend.rehearsal.protocol import Failure
from vmend.report import Remedy, Role, Stage, Typed, codes
from vmend.rules.config_errors import config_error, newer_architecture, newer_flag, settings_named
from vmend.rules.context import Context, Match
from vmend.rules.engine_refusals import engine_refusal
from vmend.rules.files.drafters import as_finding, misfits, other_vocabulary
from vmend.rules.loader_errors import loader_error
from vmend.rules.quoting import first_sentence, quoted, where
from vmend.rules.subject import Subject
from vmend.rules.upgrades import upgrade
from vmend.wording import first_of

_DOING = {
    Stage.FILES: "starts",  # in a log, outside the stages
    Stage.CONFIG: "reads the config",
    Stage.BUILD: "builds the {role}",
    Stage.LOAD: "loads the {role}",
    Stage.POST_PROCESS: "prepares the {role}'s weights",
    Stage.FORWARD: "first runs the {role}",
    Stage.KV_CACHE: "sets up the KV cache",
    Stage.WARM_UP: "warms the {role} up",
    Stage.REQUEST: "runs the {role} on a request",
}
_INSTALL_HINT = re.compile(r"pip install (?:-U |--upgrade )?[`'\"]?([A-Za-z][\w.\[\]-]*[\w\]])")
_CHOOSES_A_KERNEL = re.compile(r"/oracle/|/kernels/\w+/__init__|get_attn_backend|_get_scheme_from")
_SLICES_RAW_WEIGHTS = re.compile(r"(dflash|dspark)\w*(\.py|/\w+\.py)")
_CUT_INTO_BLOCKS = re.compile(r"divisible by (weight quantization block|128|the group|group)")
_SIZES_DIFFER = re.compile(r"same reduction dim|shapes cannot be multiplied|Sizes of tensors must")
_RUNS_THE_PROCESSOR = re.compile(r"hf_processor|get_processor")


def findings_from(failures: Iterable[Failure], subject: Subject) -> list[Typed]:
    causes: dict[Any, list[Failure]] = defaultdict(list)
    for failure in failures:
        causes[failure.role, failure.stage, failure.kind, failure.site].append(failure)
    return [_finding(alike, Context.of(subject)) for alike in causes.values()]


def finding_of(failure: Failure, context: Context) -> Typed:
    """The finding for one exception, of a rehearsal or of a log."""
    return _finding([failure], context)


def _finding(alike: list[Failure], context: Context) -> Typed:
    failure = alike[0]
    finding, quote = next(filter(None, (each(failure, context) for each in _SIGNATURES)))
    doing = _DOING[failure.stage].format(role="model" if failure.role == "target" else "drafter")
    notes = [
        *finding.notes,
        f"{context.vllm} stops at {where(failure)} as it {doing}{quote}",
    ]
    modules = list(dict.fromkeys(each.module for each in alike if each.module))
    if modules and not isinstance(finding, codes.PoolingPlaceholder):
        notes.append(f"in {first_of(modules)}")
    return replace(
        finding,
        effect="crashes",
        role="drafter" if finding.role == "drafter" else cast(Role, failure.role),
        tensors=tuple(dict.fromkeys(each.tensor for each in alike if each.tensor)),
        notes=tuple(notes),
        stage=failure.stage,
        frames=tuple(failure.frames),
    )


def _rejected_flags(failure: Failure, context: Context) -> Match | None:
    if failure.kind != "FlagsRejectedError":
        return None
    message = f"vLLM rejects the flags: {quoted(failure)}"
    remedies = upgrade(newer_flag(failure, context), context.version)
    return Match(codes.FlagsRejected(message, fault="flag", remedies=remedies))


def _remote_code(failure: Failure, context: Context) -> Match | None:
    if "trust_remote_code=True" not in failure.text or "custom code" not in failure.text:
        return None
    return Match(
        codes.FlagsRejected(
            "the checkpoint brings its own Python code, which vLLM runs only when told to",
            fault="flag",
            remedies=(Remedy("flag", "read that code, then add --trust-remote-code"),),
        )
    )


def _missing_package(failure: Failure, context: Context) -> Match | None:
    hint = _INSTALL_HINT.search(failure.text)
    module = (failure.missing_module or "").partition(".")[0]
    package = hint[1] if hint else module
    if not module and not (hint and failure.unimportable):
        return None
    if {module, package} & {"vllm", "torch", "transformers"}:
        return None  # installed, but in an incompatible version
    # Import and package names can differ, so suggest a command only if vLLM's error does.
    command = (*context.installer, package) if hint else ()
    return Match(
        codes.PackageMissing(
            f"vLLM needs {package} for this model, and its environment lacks it",
            fault="environment",
            remedies=(Remedy("package", f"install {package} beside vLLM", command),),
        ),
        f": {quoted(failure)}",
    )


def _incompatible_package(failure: Failure, context: Context) -> Match | None:
    in_processor = _RUNS_THE_PROCESSOR.search(failure.frames[-1] if failure.frames else "")
    config_moved = failure.package == "transformers" and "per-layer attribute" in failure.text
    if not (failure.unimportable or config_moved) and not (
        in_processor and "OSError" not in failure.kind + failure.text
    ):
        return None
    remedies: tuple[Remedy, ...] = ()
    about_transformers = in_processor or "transformers" in failure.package + failure.text
    release = parse_release(context.version)
    if about_transformers and release and (bound := working_transformers(release)):
        command = (*context.installer, bound)
        remedies = (
            Remedy("package", "install a transformers that this release works with", command),
        )
    other = failure.package not in ("", "vllm") and f"the {failure.package}"
    package = "the transformers" if about_transformers else other or "a package"
    return Match(
        codes.PackageIncompatible(
            f"{context.vllm} cannot use {package} in its environment for this model",
            fault="environment",
            remedies=remedies,
        ),
        f": {quoted(failure)}",
    )


def _missing_processor(failure: Failure, context: Context) -> Match | None:
    if not re.search(r"Can't load (\w+ ){0,2}(processor|extractor) for", failure.text):
        return None
    return Match(
        codes.ProcessorMissing(
            "the model is multimodal, but the checkpoint lacks its processor's files",
            notes=("copy preprocessor_config.json and its like from the base model",),
        )
    )


def _missing_setting(failure: Failure, context: Context) -> Match | None:
    lacking = re.match(r"'\w+Config' object has no attribute '(\w+)'", failure.text)
    if (
        not lacking
        or failure.stage not in (Stage.CONFIG, Stage.BUILD)
        or "models/" not in failure.site
    ):
        return None
    return Match(
        codes.ConfigRejected(f"vLLM reads `{lacking[1]}` from config.json, which does not have it")
    )


def _placeholder(failure: Failure, context: Context) -> Match | None:
    if failure.module_type != "StageMissingLayer" or not failure.module:
        return None
    name = failure.module.rpartition(".")[2]
    return Match(
        codes.PoolingPlaceholder(
            f"vLLM post-processes `{name}` as a quantized layer, "
            "after it has replaced it with an empty placeholder",
            fault="vllm",
            notes=(
                f"a pooling model has no use for `{name}`, so vLLM moves it to the meta device; "
                "the placeholder still forwards its quant method, unless the config excludes it",
            ),
            modules=(name,) if name == "lm_head" else (),
        ),
        f", with {first_sentence(failure)}",
    )


def _raw_weight(failure: Failure, context: Context) -> Match | None:
    drafter = context.checkpoint_of("drafter")
    if drafter and (failure.role != "drafter" or not drafter.quantization):
        return None
    about_weight = re.search(r"attribute 'weight'|mat1 and mat2|reduction dim", failure.text)
    if not about_weight or not _SLICES_RAW_WEIGHTS.search(failure.site):
        return None
    cure = PROJECTS_DFLASH_BY_LAYER if "qwen3_dflash" in failure.site else None
    return Match(
        codes.DrafterRawWeight(
            "this vLLM's DFlash drafter multiplies by the raw `qkv_proj.weight`, "
            "which a quantized drafter does not have in that form",
            fault="vllm",
            remedies=upgrade(cure, context.version),
        ),
        f", with {first_sentence(failure)}",
    )


def _misfit_drafter(failure: Failure, context: Context) -> Match | None:
    if (failure.role, failure.stage) != ("drafter", Stage.FORWARD) or not _SIZES_DIFFER.search(
        failure.text
    ):
        return None
    if context.target and context.drafter:
        for found in misfits(context.target, context.drafter, context.flags):
            return Match(as_finding(found), f", with {first_sentence(failure)}")
    return Match(
        codes.DrafterMisfit(
            "the drafter expects hidden states of another size than this target gives it",
            notes=(
                "a drafter fits one target: its hidden size, and the layers that it listens to",
            ),
        ),
        f", with {first_sentence(failure)}",
    )


def _other_vocabulary(failure: Failure, context: Context) -> Match | None:
    sizes = re.search(r"Target model vocab_size=(\d+)\. Draft model vocab_size=(\d+)", failure.text)
    return Match(as_finding(other_vocabulary(int(sizes[2]), int(sizes[1])))) if sizes else None


def _no_kernel(failure: Failure, context: Context) -> Match | None:
    too_old = "inimum capability" in failure.text or "compute capability" in failure.text
    if not too_old and not _CHOOSES_A_KERNEL.search(failure.frames[-1] if failure.frames else ""):
        return None
    card = context.card.capability if context.card else "this card"
    return Match(
        codes.NoKernel(
            f"vLLM has no kernel for this model on {card}",
            fault="checkpoint"
            if re.search("divisible|multiple of", failure.text)
            else "environment",
        ),
        f": {quoted(failure)}",
    )


def _rejected_config(failure: Failure, context: Context) -> Match | None:
    if failure.stage != Stage.CONFIG:
        return None
    return Match(
        codes.ConfigRejected(
            f"vLLM rejects the config: {quoted(failure)}",
            notes=tuple(settings_named(failure, context)),
            remedies=upgrade(newer_flag(failure, context), context.version),
        )
    )


def _engine_error(failure: Failure, context: Context) -> Match:
    # vLLM raises these types on purpose, to reject input. Any other type is unintended.
    deliberate = ("ValueError", "AssertionError", "NotImplementedError", "RuntimeError", "OSError")
    text = f"{failure.kind}: {quoted(failure)}" if failure.text else quoted(failure)
    notes = (
        [f"the line that raises it reads `{failure.source}`"]
        if not failure.text and failure.source
        else []
    )
    notes += ["called from " + ", ".join(_callers(failure))] if _callers(failure) else []
    notes[:0] = settings_named(failure, context)
    if _CUT_INTO_BLOCKS.search(failure.text):
        notes.insert(0, "a layer's size must be a multiple of its blocks: choose another scheme")
    kind = _engine_error_kind(failure)
    cure = TIES_QUANTIZED_HEADS if kind is codes.TyingUnsupported else None
    if cure:
        notes.insert(0, "`tie_word_embeddings` is true, and lm_head's quant method cannot tie it")
    return Match(
        kind(
            f"vLLM raises {text}" + (f" (as it loads {failure.tensor})" if failure.tensor else ""),
            fault="checkpoint" if failure.kind in deliberate else "vllm",
            remedies=upgrade(cure, context.version),
            notes=tuple(notes),
        )
    )


def _callers(failure: Failure) -> list[str]:
    return [frame.rpartition("/")[2].rpartition(":")[0] for frame in failure.frames[-2:-5:-1]]


def _engine_error_kind(failure: Failure) -> type[codes.EngineError]:
    if "Overwriting existing tensor" in failure.text:
        return codes.AttributeOverwritten
    in_lm_head = any("vocab_parallel_embedding.py" in frame for frame in failure.frames[-4:])
    return (
        codes.TyingUnsupported
        if in_lm_head and failure.kind == "NotImplementedError"
        else codes.EngineError
    )


_SIGNATURES: tuple[Callable[[Failure, Context], Match | None], ...] = (
    _rejected_flags,
    _remote_code,
    _missing_package,
    _missing_processor,
    _incompatible_package,
    _missing_setting,
    _placeholder,
    _raw_weight,
    engine_refusal,
    loader_error,
    _misfit_drafter,
    _other_vocabulary,
    config_error,
    _no_kernel,
    newer_architecture,
    _rejected_config,
    _engine_error,
)
