"""A report's memory as one labelled bar, and its kernels as one line."""

import sys

from vmend.cli.terminal import Style, Styled, say, say_wrapped, width
from vmend.report.memory import Kernels, Memory
from vmend.wording import size

_INDENT = " " * 11
# Each part's mark, its mark where the terminal lacks that one, and its colour.
_MARKS: dict[str, tuple[str, str, Style]] = {
    "weights": ("█", "#", "blue"),
    "activations": ("▓", "=", "yellow"),
    "graphs": ("▚", "+", "cyan"),
    "other": ("▒", ":", "bold"),
    "KV cache": ("░", ".", "green"),
}


def print_memory(memory: Memory) -> None:
    sizes = (
        memory.weight_bytes,
        memory.activation_bytes,
        memory.graph_bytes,
        memory.other_bytes,
        memory.kv_bytes,
    )
    parts = {name: amount for name, amount in zip(_MARKS, sizes, strict=True) if amount > 0}
    plain = "utf" not in (sys.stdout.encoding or "").lower()
    marks = {name: Styled(_MARKS[name][plain], _MARKS[name][2]) for name in parts}
    over = sum(sizes) - memory.budget_bytes
    label = f" {size(memory.budget_bytes)} budget" + f", {size(over)} over" * (over > 0)
    cells = _cells(parts, max(sum(sizes), memory.budget_bytes), width() - 13 - len(label))
    bar = [Styled(mark.text * cells[name], mark.style) for name, mark in marks.items()]
    say("  memory   [", *bar, " " * cells[""], "]", label)
    line: list[str | Styled] = []
    used = len(_INDENT)
    for name, amount in parts.items():
        text = f" {name} {size(amount)}"
        if line and used + 1 + len(text) > width():
            say(_INDENT, *line[:-1])
            line, used = [], len(_INDENT)
        line += [marks[name], text, "  "]
        used += len(text) + 3
    say(_INDENT, *line[:-1])
    if memory.kv_tokens:
        say_wrapped(["  cache    "], cache_text(memory))


def cache_text(memory: Memory) -> str:
    low, high = memory.kv_tokens_range
    spread = f" ({low:,} to {high:,})" if low != high else ""
    return (
        f"{memory.kv_tokens:,} tokens{spread}, "
        f"{memory.max_concurrency:.2f} requests of {memory.max_model_len:,}"
    )


def print_kernels(kernels: Kernels) -> None:
    def counted(layers: dict[str, int]) -> str:
        return ", ".join(f"{name} ({number:,})" for name, number in layers.items())

    kinds = {
        "attention": ", ".join(kernels.attention),
        "linear": counted(kernels.linear),
        "MoE": counted(kernels.moe),
    }
    say_wrapped(["  kernels  "], "; ".join(f"{kind} {it}" for kind, it in kinds.items() if it))


def _cells(parts: dict[str, int], total: int, columns: int) -> dict[str, int]:
    """Each part gets at least one cell. The part named "" is the budget that nothing uses."""
    cells = {name: max(round(columns * amount / total), 1) for name, amount in parts.items()}
    cells[""] = round(columns * (total - sum(parts.values())) / total)
    cells[max(cells, key=cells.__getitem__)] += columns - sum(cells.values())
    return cells
