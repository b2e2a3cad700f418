"""Progress of long work. Library code reports it; it is shown only if the command line asks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: int = 1, /) -> None: ...


class Display:
    """Where progress goes. This one shows nothing."""

    def task(self, description: str, total: int | None) -> AbstractContextManager[Advance]:
        return nullcontext(lambda amount=1: None)

    def notice(self, text: str) -> None:
        pass


_displays = [Display()]
_headings: list[str] = []


def task(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Long work, as in `with task("Reading scales", total=size) as advance: advance(len(chunk))`.

    Work that ends quickly is never shown. `advance` may be called from any thread.
    """
    return _displays[-1].task(": ".join([*_headings, description]), total)


@contextmanager
def heading(text: str) -> Iterator[None]:
    """Put this before each task's description, as in "[2/5] chat"."""
    _headings.append(text)
    try:
        yield
    finally:
        _headings.pop()


def notice(text: str) -> None:
    """Something that the user should know now, such as the size of a download."""
    _displays[-1].notice(text)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()
