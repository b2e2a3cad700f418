"""`vmend patch rebase P... --from OLD --vllm NEW -o DIR`"""

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from vmend.cli import patch_output
from vmend.cli.terminal import Styled, emit, say
from vmend.deployment import Command
from vmend.deployment.words import as_operand
from vmend.errors import UsageError
from vmend.patching import load_patches
from vmend.patching.loading import file_name_of
from vmend.patching.rebase.folder import builds_on, place_of, require_free, write_folder
from vmend.patching.rebase.stack import Outcome, State, rebase
from vmend.patching.target import find_sources
from vmend.wording import one_line


def run(chosen: argparse.Namespace) -> int:
    patches = load_patches(chosen.patches)
    require_free(chosen.out, patches, [])  # before a download
    try:
        old = find_sources(chosen.old)
    except UsageError as error:
        raise UsageError(str(error).replace("--vllm", "--from", 1)) from None
    new = find_sources(chosen.vllm)
    require_free(chosen.out, patches, [old.package, new.package])
    outcomes = rebase(patches, old, new)
    write_folder(outcomes, chosen.out)
    for outcome in outcomes:
        _print(outcome, _finishing(outcome, outcomes, chosen), chosen)
    states = Counter(outcome.state for outcome in outcomes)
    if not chosen.json:
        tally = ", ".join(f"{states[state]} {state}" for state in get_args(State) if states[state])
        say()
        say("Wrote ", Styled(one_line(str(chosen.out)), "bold"), f": {tally}.")
    return 1 if states["suspect"] or states["conflict"] else 0


def _print(outcome: Outcome, finishing: Command, chosen: argparse.Namespace) -> None:
    place = place_of(outcome, chosen.out)
    if chosen.json:
        emit(
            {
                "schema": 1,
                "name": outcome.patch.name,
                "state": outcome.state,
                "path": place and str(place),
                "files": [f"vllm/{path}" for path in sorted(outcome.on_new)],
                "problems": [*map(patch_output.problem_document, outcome.problems)],
                "notes": outcome.notes,
                "command": finishing.shown,
            }
        )
        return
    patch_output.print_state(outcome.state, outcome.patch.name)
    patch_output.print_details(outcome.problems, outcome.notes)
    if finishing.argv:
        is_suspect = outcome.state == "suspect"
        task = f"correct {place}" if is_suspect else f"resolve the markers under {place}/merged"
        say("  ", Styled("help", "cyan"), f": {one_line(task)}, then run")
        say("    ", Styled(str(finishing), "bold"))


def _finishing(
    outcome: Outcome, outcomes: Sequence[Outcome], chosen: argparse.Namespace
) -> Command:
    """What puts a patch that was finished by hand among the carried ones."""
    place = as_operand(str(place_of(outcome, chosen.out)))
    final = as_operand(str(chosen.out / file_name_of(outcome.patch)))
    if outcome.state == "suspect":
        return Command(("mv", place, final))
    if outcome.state != "conflict" or not outcome.on_new:
        return Command(())
    words = ["vmend", "patch", "import", f"{place}/merged", "-o", final]
    words += ["--vllm", chosen.vllm] if chosen.vllm else []
    for patch in builds_on(outcome, outcomes):
        words += ["--patch", as_operand(str(chosen.out / file_name_of(patch)))]
    words += [f"--reason={outcome.patch.reason}"] if outcome.patch.reason else []
    return Command(tuple(words))
