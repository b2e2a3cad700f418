"""Say why a patch does not fit. The overlay says it too, where there is no command line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from .model import Problem, Status

_MAX_ROWS = 14
_MAX_COLUMN = 88


def explain_misfits(statuses: Sequence[Status]) -> str:
    lines = []
    for status in statuses:
        if not status.fits:
            lines.append(f"{status.name}: {status.state}")
            lines += (f"  {line}" for problem in status.problems for line in explain(problem))
            if status.state == "not-applicable":
                lines.append(
                    "  nothing shows that this vLLM has the fix; if it has, drop the patch"
                )
    return "\n".join(lines)


def explain(problem: Problem) -> Iterator[str]:
    line = f":{problem.line}" if problem.line else ""
    yield f"vllm/{problem.path}{line}: {problem.message}" if problem.path else problem.message
    if problem.collides_with:
        yield f"it collides with {problem.collides_with}, and would fit without that patch"
    if problem.expected and problem.expected != problem.found:
        yield from _side_by_side(problem.expected, problem.found)
    else:
        yield from (f"  | {line}" for line in problem.found[:_MAX_ROWS])


def _side_by_side(expected: Sequence[str], found: Sequence[str]) -> Iterator[str]:
    rows = list(zip_longest(expected, found, fillvalue=""))
    first = next((at for at, (ours, theirs) in enumerate(rows) if ours != theirs), 0)
    start = max(first - 3, 0) if len(rows) > _MAX_ROWS else 0
    shown = [("expected", "nearest found"), *rows[start : start + _MAX_ROWS]]
    width = min(max(len(ours) for ours, _ in shown), _MAX_COLUMN)
    for number, (ours, theirs) in enumerate(shown):
        mark = "!" if number and ours != theirs else " "
        yield f"{mark} {ours:<{width}} | {theirs}".rstrip()
    if hidden := len(rows) - len(shown) + 1:
        yield f"  ({hidden} more lines)"
