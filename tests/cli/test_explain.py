import ast
import json
import re
import runpy
from pathlib import Path

import pytest

import vmend
from vmend.cli import main
from vmend.explain import pages

SOURCE = Path(vmend.__file__).parent
SCRIPT = Path(__file__).parents[2] / "scripts/write_findings_doc.py"


def codes_given_to_findings():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding":
                for code in [*node.args[:1], *(k.value for k in node.keywords if k.arg == "code")]:
                    branches = [code.body, code.orelse] if isinstance(code, ast.IfExp) else [code]
                    yield from (each.value for each in branches if isinstance(each, ast.Constant))


def test_every_code_has_a_page():
    assert set(codes_given_to_findings()) - set(pages()) == set()


def test_every_page_has_a_title_and_a_code_that_is_raised():
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    for code, page in pages().items():
        heading = (SOURCE / f"explain/{code}.md").read_text().partition("\n")[0]
        assert heading == f"# {code}: {page.title}"
        assert f'"{code}"' in source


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
