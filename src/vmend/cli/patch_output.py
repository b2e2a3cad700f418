"""What `vmend patch` prints, as text and as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from vmend.cli.terminal import Style, Styled, emit, log, say, say_table, say_wrapped
from vmend.patching.core.judging import net_changes
from vmend.patching.core.model import Patch, Problem, Status
from vmend.patching.core.wording import explain
from vmend.wording import count, one_line

_STATE_STYLES: dict[str, Style] = {
    "applies": "cyan",
    "applied": "green",
    "drifted": "red",
    "carried": "green",
    "suspect": "yellow",
    "conflict": "red",
}
_STATE_WIDTH = len("not-applicable")
_MOST_NOTES = 10


def print_patches(patches: Sequence[Patch], *, as_json: bool) -> None:
    for patch in patches:
        document = _patch_document(patch)
        if as_json:
            emit(document)
            continue
        say(Styled(one_line(patch.name), "bold"))
        say_wrapped(["  "], patch.reason or f"Changes {count(len(document['files']), 'file')}.")
        details = {
            "upstream": patch.upstream,
            "drop when": patch.drop_when,
            "needs": ", ".join(patch.needs),
        }
        for label, text in details.items():
            if text:
                say_wrapped(["  ", Styled(f"{label}: ", "dim")], text, indent="    ")


def print_statuses(judged: Mapping[str | None, Sequence[Status]], *, as_json: bool) -> None:
    """The same patches against each vLLM, by the value of `--vllm`."""
    is_table = len(judged) > 1 and not as_json
    for spec, statuses in judged.items():
        shown = [status for status in statuses if status.problems or not is_table]
        if shown and is_table:
            say(Styled(one_line(str(spec)), "bold"))
        for status in shown:
            if as_json:
                emit({**status_document(status), "vllm": spec})
            else:
                _print_status(status, "")
        if shown and is_table:
            say()
    if is_table:
        rows = zip(*judged.values(), strict=True)
        cells: list[list[str | Styled]] = [
            [row[0].name, *(styled(status.state) for status in row)] for row in rows
        ]
        say_table([["patch", *map(str, judged)], *cells])


def print_applied(statuses: Sequence[Status], *, as_json: bool) -> None:
    """`statuses` are those from before the patches were baked."""
    for before in statuses:
        changed = before.state == "applies"
        status = _as_baked(before) if changed else before
        if as_json:
            emit({**status_document(status), "changed": changed})
        elif changed:
            _print_status(status, f" ({count(len(net_changes([status])), 'file')} changed)")
        else:
            _print_status(status, " (nothing to do)")


def print_reverted(outcome: Mapping[str, bool], *, as_json: bool) -> None:
    for name, changed in outcome.items():
        if as_json:
            emit({"schema": 1, "name": name, "changed": changed})
        else:
            word = Styled("reverted ", "green") if changed else Styled("not baked", "dim")
            say(word, "  ", one_line(name))
    if not outcome and not as_json:
        say("No patch is baked into this vLLM.")


def log_notes(patches: Sequence[Patch]) -> None:
    for patch in patches:
        for note in _abridged(patch.notes):
            log(Styled("note", "cyan"), f": {one_line(patch.name)}: {one_line(note)}")


def status_document(status: Status) -> dict[str, Any]:
    return {
        "schema": 1,
        "name": status.name,
        "state": status.state,
        "sites": [site._asdict() for site in status.sites],
        "problems": [problem_document(problem) for problem in status.problems],
        "notes": status.notes,
    }


def problem_document(problem: Problem) -> dict[str, Any]:
    return {**problem._asdict(), "path": problem.path and f"vllm/{problem.path}"}


def _patch_document(patch: Patch) -> dict[str, Any]:
    return {
        "schema": 1,
        "name": patch.name,
        "reason": patch.reason,
        "upstream": patch.upstream,
        "drop_when": patch.drop_when,
        "needs": patch.needs,
        "path": patch.path and str(patch.path),
        "files": [f"vllm/{path}" for path in patch.paths],
        "notes": (*patch.notes, *patch.refusals),
    }


def _as_baked(status: Status) -> Status:
    sites = (s._replace(state="applied") if s.state == "applies" else s for s in status.sites)
    return status._replace(state="applied", sites=tuple(sites), notes=status.patch.notes)


def styled(state: str) -> Styled:
    return Styled(state, _STATE_STYLES.get(state, "dim"))


def print_state(state: str, name: str, remark: str = "") -> None:
    say(styled(state), " " * (_STATE_WIDTH + 2 - len(state)), one_line(name), remark)


def print_details(problems: Sequence[Problem], notes: Sequence[str]) -> None:
    for line in (line for problem in problems for line in explain(problem)):
        say(f"  {line}")
    for note in _abridged(notes):
        say("  ", Styled("note", "dim"), f": {one_line(note)}")


def _print_status(status: Status, remark: str) -> None:
    print_state(status.state, status.name, remark)
    if len({site.state for site in status.sites}) > 1:
        for site in status.sites:
            say(f"  site {one_line(site.label)}: {site.state}")
    print_details(status.problems, status.notes)


def _abridged(notes: Sequence[str]) -> Sequence[str]:
    if len(notes) <= _MOST_NOTES + 1:
        return notes
    return [*notes[:_MOST_NOTES], f"and {len(notes) - _MOST_NOTES} more; --json lists them all"]
