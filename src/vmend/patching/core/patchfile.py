"""Read a patch file: a plain diff, or diffs under a versioned header."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from ...errors import InputError
from .model import Condition, Patch, Site, Test, Variant
from .paths import package_path, root_sections
from .unified import DiffReader, Section

FORMAT = 1

_DESCRIPTIONS = ("name", "reason", "upstream", "drop-when", "needs")
_DIRECTIVE = re.compile(rb"([a-z][a-z_-]*):(?:\s+|$)")
_TEST = re.compile(r"(\S+) +(?:(contains|lacks) +(.+)|exists)")
_MAIL_TAG = re.compile(r"^\[[^]]*PATCH[^]]*\]\s*")
_NOT_PROSE = re.compile(r"(diff |Index: |From |Only in |[\w-]+: |[-=]{3}|commit )")


def parse_patch(
    source: bytes, name: str, path: Path | None = None, *, is_stored: bool = False
) -> Patch:
    """The patch in `source`. It is called `name` unless its header says otherwise.

    A patch that `is_stored` in an undo record or an overlay was accepted once, and must still open.
    """
    origin = str(path or name)
    reader = DiffReader(source, origin)
    draft = _Draft(reader)
    while not reader.done:
        if section := reader.section():
            draft.add_section(section)
        else:
            draft.read_line()
    if reader.cut and not is_stored:
        raise reader.cut
    return draft.finish(source, name, path, origin)


class _VariantDraft:
    def __init__(self, label: str) -> None:
        self.label = label
        self.sections: list[Section] = []
        self.only_if: list[list[Test]] = []


class _SiteDraft:
    def __init__(self, label: str, *, is_support: bool = False) -> None:
        self.label = label
        self.is_support = is_support
        self.variants: list[_VariantDraft] = []
        self.only_if: list[list[Test]] = []
        self.fixed_if: list[list[Test]] = []


class _Draft:
    """A patch as far as it has been read."""

    def __init__(self, reader: DiffReader) -> None:
        self._reader = reader
        self._has_header = False
        self._fields: dict[str, str] = {}
        self._prose: list[str] = []
        self._sites: list[_SiteDraft] = []
        self._last_row: list[Test] | None = None
        self._notes: list[str] = []

    def add_section(self, section: Section) -> None:
        site = self._site()
        if not site.variants:
            site.variants.append(_VariantDraft(""))
        site.variants[-1].sections.append(section)

    def read_line(self) -> None:
        directive = _DIRECTIVE.match(self._reader.peek())
        key = directive[1].decode() if directive else None
        if key == "vmend-patch":
            self._read_version()
        elif key and self._has_header:
            self._read_directive(key)
        elif key in ("only-if", "fixed-if"):
            raise self._reader.error(f"`{key}:` needs `vmend-patch: {FORMAT}` as the first line")
        elif self._reader.peek().startswith(b"Subject: "):
            self._fields.setdefault("reason", _MAIL_TAG.sub("", self._value()))
        else:
            self._read_prose(self._reader.take().decode(errors="replace"))

    def _read_prose(self, line: str) -> None:
        if line.startswith("Only in "):
            self._notes.append(f"the diff has no text for a file; use `diff -N` ({line})")
        elif not self._sites and not _NOT_PROSE.match(line) and line.strip("# \t"):
            self._prose.append(line.strip("# \t"))

    def _value(self) -> str:
        lines = [self._reader.take().partition(b":")[2]]
        while self._reader.peek()[:1] in (b" ", b"\t") and self._reader.peek().strip():
            lines.append(self._reader.take())
        return b" ".join(line.strip() for line in lines).decode(errors="replace").strip()

    def _read_version(self) -> None:
        version = self._value()
        if self._has_header or self._sites:
            raise self._reader.error("a file holds one patch, and its header comes first", -1)
        if version != str(FORMAT):
            raise self._reader.error(
                f"this patch has format {version!r}, but this vmend reads format {FORMAT}; "
                "upgrade vllm-mend",
                -1,
            )
        self._has_header = True

    def _read_directive(self, key: str) -> None:
        value = self._value()
        if key == "needs":
            self._fields[key] = f"{self._fields.get(key, '')},{value}"
        elif key in _DESCRIPTIONS:
            self._fields[key] = value
        elif key in ("site", "support"):
            self._sites.append(_SiteDraft(value, is_support=key == "support"))
            self._last_row = None
        elif key == "variant":
            self._site().variants.append(_VariantDraft(value))
            self._last_row = None
        elif key in ("only-if", "fixed-if"):
            self._last_row = [self._test(value)]
            self._condition(key).append(self._last_row)
        elif key == "and" and self._last_row:
            self._last_row.append(self._test(value))
        elif key == "and":
            raise self._reader.error("`and:` must follow `only-if:` or `fixed-if:`", -1)
        else:
            raise self._reader.error(f"unknown key {key!r}; a comment starts with `#`", -1)

    def _site(self) -> _SiteDraft:
        if not self._sites:
            self._sites.append(_SiteDraft(""))
        return self._sites[-1]

    def _condition(self, key: str) -> list[list[Test]]:
        site = self._site()
        if key == "fixed-if":
            return site.fixed_if
        return site.variants[-1].only_if if site.variants else site.only_if

    def _test(self, value: str) -> Test:
        match = _TEST.fullmatch(value)
        path = match and package_path(match[1])
        if not match or not path:
            raise self._reader.error(
                "a test is `PATH contains TEXT`, `PATH lacks TEXT` or `PATH exists`, "
                "with a path inside the vLLM package",
                -1,
            )
        if not match[2]:
            return Test(path, "exists")
        return Test(path, "lacks" if match[2] == "lacks" else "contains", match[3].encode())

    def finish(self, source: bytes, name: str, path: Path | None, origin: str) -> Patch:
        if not self._sites:
            hint = "; `vmend patch capture` makes one of a script" * origin.endswith((".py", ".sh"))
            raise InputError(f"{origin} holds no unified diff{hint}")
        if self._reader.miscounted:
            self._notes.append("some line counts are wrong, so those hunks were read to their end")
        refusals: list[str] = []
        sites = tuple(self._finish_site(site, refusals, origin) for site in self._sites)
        prose = self._prose[0] if self._prose and not self._has_header else None
        needs = (need.strip() for need in self._fields.get("needs", "").split(","))
        return Patch(
            name=self._fields.get("name") or name,
            source=source,
            digest=_digest(sites, refusals),
            sites=sites,
            path=path,
            reason=self._fields.get("reason", prose),
            upstream=self._fields.get("upstream"),
            drop_when=self._fields.get("drop-when"),
            needs=tuple(filter(None, needs)),
            notes=tuple(dict.fromkeys(self._notes)),
            refusals=tuple(dict.fromkeys(refusals)),
        )

    def _finish_site(self, site: _SiteDraft, refusals: list[str], origin: str) -> Site:
        if not site.variants or not all(variant.sections for variant in site.variants):
            raise InputError(f"{origin}: site {site.label!r}, or a variant of it, has no diff")
        variants = []
        for variant in site.variants:
            rooted = root_sections(variant.sections)
            self._notes += rooted.notes
            refusals += rooted.refusals
            variants.append(Variant(variant.label, rooted.diffs, _freeze(variant.only_if)))
        conditions = _freeze(site.only_if), _freeze(site.fixed_if)
        return Site(site.label, tuple(variants), *conditions, site.is_support)


def _freeze(rows: list[list[Test]]) -> Condition:
    return tuple(tuple(row) for row in rows)


def _digest(sites: tuple[Site, ...], refusals: list[str]) -> str:
    """Undo records keep this value, so it is spelled out and must not change."""
    effect: list[object] = [*refusals]
    for site in sites:
        effect += [site.is_support, _plain(site.only_if), _plain(site.fixed_if)]
        for variant in site.variants:
            effect.append(_plain(variant.only_if))
            for diff in variant.diffs:
                hunks = [(hunk.old_start, hunk.old, hunk.new) for hunk in diff.hunks]
                effect.append((diff.source, diff.target, hunks))
    return hashlib.sha256(ascii(effect).encode()).hexdigest()


def _plain(condition: Condition) -> list[list[tuple[object, ...]]]:
    return [[(test.path, test.verb, test.text) for test in row] for row in condition]
