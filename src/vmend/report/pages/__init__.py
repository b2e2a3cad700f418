"""The long form of each finding: one Markdown page a code, beside this file.

A page's first line is `# code: short title`. `vmend explain` and docs/findings.md both come from
these pages.
"""

from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Page:
    code: str
    title: str
    text: str


def pages() -> dict[str, Page]:
    """Every page by its code, in alphabetical order."""
    return {path.stem: _read(path) for path in sorted(_FOLDER.glob("*.md"))}


def has_page(code: str) -> bool:
    return (_FOLDER / f"{code}.md").is_file()


def _read(path: Path) -> Page:
    heading, _, text = path.read_text(encoding="utf-8").partition("\n")
    return Page(path.stem, heading.partition(": ")[2].strip(), text.strip("\n"))
