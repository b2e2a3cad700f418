import ast
import json
import re
import runpy
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import vmend
from vmend.checkpoint.header import Problem
from vmend.cli import main
from vmend.explain import pages

SOURCE = Path(vmend.__file__).parent
SCRIPT = Path(__file__).parents[2] / "scripts/write_findings_doc.py"


def code_expressions(node):
    """The ways in which the source names a finding's code."""
    if isinstance(node, ast.Call):
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if called in ("Finding", "finding"):
            yield from node.args[:1]
        if called in ("Finding", "replace"):
            yield from (keyword.value for keyword in node.keywords if keyword.arg == "code")
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        yield from (value for key, value in pairs if getattr(key, "value", None) == "code")


def codes_in_the_source():
    yield from get_args(get_type_hints(Problem)["code"])
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            for code in code_expressions(node):
                branches = [code.body, code.orelse] if isinstance(code, ast.IfExp) else [code]
                yield from (each.value for each in branches if isinstance(each, ast.Constant))


def test_the_pages_are_those_of_the_codes_in_the_source():
    assert set(codes_in_the_source()) == set(pages())


def test_every_page_is_headed_by_its_code_and_a_title():
    for code, page in pages().items():
        heading = (SOURCE / f"explain/{code}.md").read_text().partition("\n")[0]
        assert page.title
        assert heading == f"# {code}: {page.title}"


def test_the_doc_is_current():
    script = runpy.run_path(str(SCRIPT))
    assert script["DOC"].read_text() == script["document"](), f"run python {SCRIPT}"


@pytest.mark.parametrize("code", pages())
def test_a_page_is_printed_whole(code, capsys):
    assert main(["explain", f"error[{code}]"]) == 0
    printed = capsys.readouterr().out.partition("\n\n")[2]
    assert printed.split() == re.sub(r"```.*", "", pages()[code].text).split()


def test_the_list(capsys):
    assert main(["explain"]) == 0
    assert re.findall(r"^\S+", capsys.readouterr().out, re.MULTILINE) == list(pages())
    assert main(["explain", "--json"]) == 0
    assert [json.loads(line)["code"] for line in capsys.readouterr().out.splitlines()] == [*pages()]


def test_an_unknown_code_gets_the_nearest(capsys):
    assert main(["explain", "unreadable-entyr"]) == 2
    assert "did you mean 'unreadable-entry'?" in capsys.readouterr().err
