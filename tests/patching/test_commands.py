"""The command line around the patch manager."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from trees import MATH, diff, edit

from vmend.cli import main
from vmend.patching import catalogue


def test_list_and_status_default_to_the_catalogue(floor, vmend_patch):
    names = [patch.name for patch in catalogue()]
    listed = vmend_patch("list", "--json").documents
    assert [document["name"] for document in listed] == names
    assert all(document["schema"] == 1 and document["reason"] for document in listed)
    vmend_patch("apply", floor)
    assert [d["name"] for d in vmend_patch("status", "--json").documents] == ["floor", *names]


def test_a_folder_is_taken_in_name_order(save, vmend_patch, tmp_path):
    for name in ("20-b", "10-a", "30-c"):
        save(name, diff(f"m{name[-1]}.py", None, "A = 1\n"))
    (tmp_path / "patches" / "README.md").write_text("Not a patch.")
    (tmp_path / "patches" / "40-d.py").write_text("print()")
    outcome = vmend_patch("status", tmp_path / "patches", "--json")
    assert [document["name"] for document in outcome.documents] == ["10-a", "20-b", "30-c"]
    assert "not running 40-d.py" in outcome.err


def test_a_refused_apply_still_reports_in_json(package, floor, vmend_patch):
    edit(package / MATH, "-(a // -b)", "0")
    outcome = vmend_patch("apply", "--json", floor)
    [document] = outcome.documents
    assert (outcome.status, document["state"], document["changed"]) == (1, "drifted", False)
    assert "    return 0" in document["problems"][0]["found"]


def test_a_patch_s_text_stays_text(package, save, vmend_patch):
    patch = save("p\x1b[2J", "Why \x1b[31m\n" + diff(MATH, "\x1b]0;x\x07\n", "b\n"))
    for action in ("list", "status", "apply"):
        outcome = vmend_patch(action, patch)
        assert "\\x1b" in outcome.out + outcome.err
        assert "\x1b" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["patch", "aply"], "did you mean 'apply'"),
        (["patch", "apply"], "name the patches"),
        (["patch", "export", "x"], "-o"),
        (["patch", "status", "no-such-patch"], "is not a file, a folder or a catalogue entry"),
        (["patch", "status", "."], "holds no *.patch"),
        (["patch", "status", "--vllm", "./"], "holds neither"),
        (["run", "--patch", "x"], "name a command"),
    ],
)
def test_wrong_usage(words, why, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert why in capsys.readouterr().err


def test_status_imports_neither_torch_nor_vllm(engine):
    official = engine("0.24.0")
    code = (
        "import sys; from vmend.cli import main; status = main(['patch', 'status']);"
        "sys.exit(status or bool({'torch', 'vllm', 'numpy'} & set(sys.modules)))"
    )
    env = {**os.environ, "PYTHONPATH": str(official.package.parent)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "applies" in result.stdout


def test_status_shows_every_hunk_that_fails(package, save, vmend_patch):
    text = "".join(f"V{n} = {n}\n" for n in range(30))
    for name in ("a.py", "b.py"):
        (package / name).write_text(text.replace("= 3\n", "= 0\n").replace("= 27", "= 0"))
    new = text.replace("V3 ", "W3 ").replace("V15", "W15").replace("V27", "W27")
    patch = save("p", diff("a.py", text, new) + diff("b.py", text, new))
    [document] = vmend_patch("status", "--json", patch).documents
    places = [(problem["path"], problem["line"]) for problem in document["problems"]]
    assert places == [(f"vllm/{name}.py", line) for name in "ab" for line in (1, 25)]


def test_status_compares_releases(package, floor, vmend_patch, tmp_path):
    other = shutil.copytree(package, tmp_path / "other" / "vllm")
    edit(other / MATH, "-(a // -b)", "0")
    *details, heading, row = vmend_patch("status", floor, "--vllm", other).out.splitlines()
    assert heading.split() == ["patch", str(package.parent), str(other)]
    assert row.split() == ["floor", "applies", "drifted"] and details[0] == str(other)
    documents = vmend_patch("status", floor, "--vllm", other, "--json").documents
    assert [(d["vllm"], d["state"]) for d in documents][1:] == [(str(other), "drifted")]


def test_check_and_serve_list_what_is_baked(
    package, floor, vmend_patch, corpus, monkeypatch, capfd
):
    vmend_patch("apply", floor)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    words = [str(corpus / "llama-base-bf16"), "--vllm", sys.executable]
    main(["check", *words, "--json"])
    assert json.loads(capfd.readouterr().out)["baked"] == ["floor"]
    main(["serve", *words, "--dry-run"])
    assert "baked    floor" in capfd.readouterr().out
