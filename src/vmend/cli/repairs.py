"""What `fix` and `graft` share: their options, and their result as a person reads it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from vmend.cli.terminal import Style, Styled, one_line, say, say_wrapped, shell_line
from vmend.wording import count, size

if TYPE_CHECKING:
    from vmend.repair.result import Result

_MTP = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":1}')
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


def add_output(parser: argparse.ArgumentParser, *, donor_required: bool) -> None:
    parser.add_argument(
        "-o", "--out", metavar="OUT", required=True, help="the folder to create; it must not exist"
    )
    parser.add_argument(
        "--head-from",
        metavar="SRC",
        required=donor_required,
        help="the donor of the MTP head: a folder, one .safetensors file, or a Hub id",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan, the config diff and the bytes to be written; write nothing",
    )
    parser.add_argument(
        "--copy", action="store_true", help="copy unchanged shards instead of linking them"
    )


def print_result(result: Result) -> None:
    if result.status == "exists":
        say(one_line(result.out), " was already made by this same command; nothing was written.")
    else:
        _print_repairs(result)
    if result.status == "planned":
        _print_diff(result.diff)
    if result.status in ("planned", "written"):
        _print_files(result)
    for note in result.notes:
        say_wrapped([Styled("note", "cyan"), ": "], note, indent="  ")
    if result.report:
        from vmend.cli.render import print_report

        say()
        planned = result.status == "planned"
        print_report(result.report, title=f"{result.out}, as planned" if planned else None)
    elif result.status == "written":
        from vmend.repair.offers import as_operand

        say(Styled("help", "cyan"), ": vLLM has not seen the result. To rehearse it:")
        say("  ", Styled(shell_line(["vmend", "check", as_operand(result.out), *_MTP]), "bold"))


def _print_repairs(result: Result) -> None:
    if not result.repairs:
        left = result.report is not None and result.report.errors
        say("no repair was made" if left else "nothing to fix")
    for repair in result.repairs:
        label = Styled(f"repair[{repair.kind}]", "green")
        say_wrapped([label, ": "], repair.description, indent="  ")
        for note in repair.notes:
            say_wrapped([Styled("   = ", "blue")], note)


def _print_diff(diff: str) -> None:
    lines = diff.splitlines()
    if lines:
        say()
    for line in lines:
        style = _DIFF_STYLES.get(line[:1])
        say(Styled(line, style) if style else line)


def _print_files(result: Result) -> None:
    say()
    verb = "Would write" if result.status == "planned" else "Wrote"
    say(f"{verb} {size(result.bytes_written)} to ", Styled(one_line(result.out), "bold"))
    for action in ("written", "copied", "reflinked", "hard-linked", "linked"):
        if files := [file for file in result.files if file.action == action]:
            names = [file.name for file in files]
            which = ", ".join(names) if len(names) <= 4 else count(len(names), "file")
            say_wrapped([f"  {action:<12}{size(sum(file.size for file in files)):>10}  "], which)
