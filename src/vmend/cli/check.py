"""`vmend check`: what vLLM will do with a checkpoint, and why."""

import argparse
import os
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

from vmend.cli import options, render, values
from vmend.cli.markdown import print_markdown
from vmend.cli.matrix import print_matrix
from vmend.cli.terminal import emit, say
from vmend.deployment import Deployment
from vmend.deployment.entries import Entry
from vmend.deployment.readers.batch import read_batch
from vmend.deployment.words import is_flag
from vmend.errors import UsageError
from vmend.rehearsal.cards import choose_card
from vmend.wording import count
from vmend.workflows.batch import Outcome, check_entries
from vmend.workflows.scope import Baseline


def main(argv: list[str]) -> int:
    chosen, words = options.split_vllm_flags(_parser(), argv)
    if chosen.json and chosen.markdown:
        raise UsageError("give --json or --markdown, not both")
    entries = _entries(chosen, words)
    settings = list(product(chosen.vllm or [None], chosen.gpu or [None]))
    for gpu in chosen.gpu or ():
        choose_card(gpu)  # reject a typo in any card before the first slow check
    outcomes: list[Outcome] = []
    for vllm, gpu in settings:
        with closing(_check(entries, vllm, gpu, chosen)) as stream:
            for outcome in stream:
                if chosen.json:
                    emit(outcome.to_dict())
                elif len(settings) == 1 and not chosen.markdown:
                    _print(outcome, first=not outcomes, alone=len(entries) == 1)
                outcomes.append(outcome)
    if chosen.markdown:
        print_markdown([outcome.report for outcome in outcomes])
    elif not chosen.json and len(outcomes) != 1:
        _print_summary(outcomes, entries, chosen)
    statuses = {outcome.exit_status(strict=chosen.strict) for outcome in outcomes}
    return 1 if 1 in statuses else max(statuses, default=0)


def _parser() -> argparse.ArgumentParser:
    parser = options.new_parser(
        "vmend check",
        "Say what vLLM will do with a checkpoint, and why, without a GPU. MODEL is a folder or a "
        "Hub id. Every flag that is not listed here, and everything after `--`, goes to vLLM's own "
        "`serve` parser, so you can paste your command.",
        usage="vmend check MODEL [options] [vLLM flags]\n"
        "       vmend check (--batch FILE | --compose FILE) [options] [vLLM flags]",
    )
    options.add_vllm(parser, repeat=True)
    options.add_gpu(parser, repeat=True)
    options.add_patch(parser)
    add = parser.add_argument
    add("--static", action="store_true", help="check the files only; needs no vLLM")
    add("--deep", action="store_true", help="read every scale and weight, for damaged values")
    values.add_base(parser, "compare the weights and the files around them")
    values.add_kld(parser)
    add("--markdown", action="store_true", help="print a block for a model card")
    add("--strict", action="store_true", help="exit with 3 if a stage could not be checked")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--batch", metavar="FILE", help='check a JSON list of {"model": ..., "args": [...]}')
    add("--compose", metavar="FILE", help="check each vLLM service of a compose file")
    options.add_json(parser)
    return parser


def _entries(chosen: argparse.Namespace, words: list[str]) -> list[Entry]:
    if chosen.batch is None and chosen.compose is None:
        deployment = Deployment.from_command(words)
        if deployment.model.endswith((".yaml", ".yml")) and os.path.isfile(deployment.model):
            raise UsageError(
                f"{deployment.model} is no checkpoint; name a compose file with --compose, "
                "and a file of vLLM's flags with --config"
            )
        return [Entry(deployment)]
    if words and not is_flag(words[0]):
        raise UsageError(f"--batch and --compose name their own models, so not {words[0]!r} too")
    if chosen.batch is not None:
        entries = read_batch(Path(chosen.batch))
    else:
        from vmend.deployment.readers.compose import read_compose  # noqa: PLC0415 (yaml is slow)

        entries = read_compose(Path(chosen.compose))
    return [
        replace(entry, deployment=replace(entry.deployment, args=(*entry.deployment.args, *words)))
        for entry in entries
    ]


def _check(
    entries: Sequence[Entry], vllm: str | None, gpu: str | None, chosen: argparse.Namespace
) -> Generator[Outcome, None, None]:
    return check_entries(
        entries,
        vllm=vllm,
        gpu=gpu,
        static=chosen.static,
        deep=chosen.deep,
        patches=chosen.patch,
        keep_going=chosen.batch is not None or chosen.compose is not None,
        baseline=Baseline.of(
            chosen.base, kld=chosen.kld, text=chosen.text, tokens=chosen.kld_tokens, vllm=vllm
        ),
    )


def _print(outcome: Outcome, *, first: bool, alone: bool) -> None:
    if not first:
        say()
    service, model = outcome.entry.service, outcome.report.model
    title = f"service {service}: {model}".rstrip(": ") if service else model or "(no model)"
    render.print_report(outcome.report, title=title, with_flags=bool(service) or not alone)


def _print_summary(
    outcomes: Sequence[Outcome], entries: Sequence[Entry], chosen: argparse.Namespace
) -> None:
    if len(outcomes) > len(entries):
        print_matrix(outcomes, entries, chosen.vllm or [None], chosen.gpu or [None])
        return
    verdicts = Counter(outcome.report.verdict for outcome in outcomes)
    counts = ", ".join(f"{verdicts[v]} {v}" for v in render.VERDICT_STYLES if verdicts[v])
    say()
    say(f"Checked {count(len(outcomes), 'deployment')}", f": {counts}." if counts else ".")
