"""What the lines of a hunk, each with its mark, say about its extent."""

USUAL_CONTEXT = 3


def count_sides(rows: list[bytes]) -> tuple[int, int]:
    marks = b"".join(row[:1] for row in rows)
    return len(marks) - marks.count(b"+"), len(marks) - marks.count(b"-")


def count_context(rows: list[bytes]) -> tuple[int, int]:
    """How many lines stand before the first change, and after the last."""
    marks = b"".join(row[:1] for row in rows)
    return len(marks) - len(marks.lstrip()), len(marks) - len(marks.rstrip())


def is_cut(rows: list[bytes], counts: tuple[int, int], trusts_counts: bool) -> bool:
    """Whether a last hunk has lost its end. It may also have been counted wrongly by hand."""
    fewest, most = sorted(
        stated - seen for stated, seen in zip(counts, count_sides(rows), strict=True)
    )
    lead, trail = count_context(rows)
    if fewest < 0 or fewest == most < USUAL_CONTEXT:  # editors strip blank lines from the end
        return False
    if not trail:
        return True
    # A hunk that lost a change lost its closing context too.
    return fewest >= USUAL_CONTEXT and (trusts_counts or trail not in (lead, USUAL_CONTEXT))
