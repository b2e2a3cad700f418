"""`vmend demo`: break, check, fix and check a small real export, on real vLLM."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from vmend import demo
from vmend.cli import options
from vmend.cli.render import print_report
from vmend.cli.repairs import show
from vmend.cli.terminal import Styled, emit, say, say_wrapped
from vmend.deployment import Command, Deployment
from vmend.deployment.flags import MTP_FLAGS
from vmend.errors import UsageError
from vmend.installs import find_install
from vmend.system.files import scratch_folder
from vmend.workflows.check import check_with
from vmend.workflows.checker import Checker
from vmend.workflows.fix import fix_with

_BROKEN = Deployment("./spliced", MTP_FLAGS)
_FIXED = "./spliced-fixed"


def main(argv: list[str]) -> int:
    parser = options.new_parser(
        "vmend demo", "Break a small real export as users do, then check, fix and check it."
    )
    options.add_vllm(parser)
    parser.add_argument("--gpu", metavar="G", default="h100", help="the card (default: h100)")
    parser.add_argument("--keep", metavar="DIR", help="work in this new folder, and leave it")
    options.add_json(parser)
    chosen = parser.parse_args(argv)
    if chosen.keep and os.path.lexists(chosen.keep):
        raise UsageError(f"{chosen.keep} exists; --keep takes a folder to create")
    find_install(chosen.vllm)  # a check can do without vLLM, but the demo cannot
    checker = Checker(vllm=chosen.vllm, gpu=chosen.gpu, deep=True, offer_patches=False)
    with checker, _working_in(chosen.keep):
        demo.unpack(Path())
        demo.splice_by_hand(Path("export"), Path("head"), Path(_BROKEN.model))
        if chosen.json:
            return _report_as_json(checker)
        return _narrate(checker, ["--vllm", chosen.vllm] if chosen.vllm else [])


def _narrate(checker: Checker, vllm: list[str]) -> int:
    _step(
        "1. Break it",
        "ModelOpt exported a tiny Qwen3.5 in NVFP4 and dropped its MTP head. We did what users do: "
        "spliced the BF16 head back in, and listed it under `exclude_modules`.",
    )
    _step(
        "2. Check it",
        "On a GPU, vLLM would die of a bare AssertionError. Here it runs its real loader on the "
        "safetensors headers, with a pretend card.",
        *("check", _BROKEN.model, *vllm, *_BROKEN.args),
    )
    print_report(check_with(checker, _BROKEN))
    say()
    _step(
        "3. Fix it, and check again",
        "The input stays as it is, and no weight is rewritten.",
        *("fix", _BROKEN.model, "-o", _FIXED, *vllm, *_BROKEN.args),
    )
    status = show(fix_with(checker, _BROKEN, _FIXED), as_json=False)
    say()
    say("Now try your own folder or Hub id, followed by your flags for `vllm serve`:")
    say("  ", Styled(str(Command(("vmend", "check", "MODEL", *vllm))), "bold"))
    return status


def _report_as_json(checker: Checker) -> int:
    emit(check_with(checker, _BROKEN).to_dict())
    return show(fix_with(checker, _BROKEN, _FIXED), as_json=True)


def _step(title: str, text: str, *command: str) -> None:
    say(Styled(title, "cyan"))
    say_wrapped([], text)
    say()
    if command:
        say(Styled(f"$ vmend {Command(command)}", "bold"))


@contextmanager
def _working_in(kept: str | None) -> Iterator[None]:
    before = os.getcwd()
    with nullcontext(kept) if kept else scratch_folder() as folder:
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)
