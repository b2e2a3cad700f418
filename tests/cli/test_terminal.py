import os
import subprocess

import pytest

from vmend.cli import terminal
from vmend.cli.patterns import fold
from vmend.cli.terminal import Styled
from vmend.deployment import Command


@pytest.fixture(autouse=True)
def no_colour_settings(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_text_cannot_drive_the_terminal(capsys):
    terminal.say("a\x1b[2Jb\rc\x9bd\u202ee [bold]é[/bold] \udcff")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\rc\\x9bd\\u202ee [bold]é[/bold] \\udcff\n"


def test_colour_is_for_terminals_and_no_color_wins(capsys, monkeypatch):
    terminal.say(Styled("x", "red"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    terminal.say(Styled("x", "red"))
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.say(Styled("x", "red"))
    assert capsys.readouterr().out.splitlines() == ["x", "\x1b[1;31mx\x1b[0m", "x"]


def test_a_command_survives_being_pasted():
    words = ["a b", "it's", '{"k": "$HOME"}', "`id`;*", "", "é", "two\nlines\\", "\x1b'", "\udcff"]
    line = str(Command(("printf", "%s\\0", *words)))
    assert line.isprintable()
    echoed = subprocess.check_output(["bash", "-c", line])
    assert echoed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


def test_wrapping_keeps_names_code_and_shapes_whole(capsys):
    name = "model.layers.0.self-attention." * 4
    terminal.say_wrapped(
        ["> "], f"{'word ' * 14}`--runner pooling` {'word ' * 11}[384, 128] {name}"
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line[:12] for line in lines[1:]] == ["  `--runner ", "  [384, 128]", "  model.laye"]
    assert lines[-1] == f"  {name}"


def test_thousands_of_names_fold_into_exact_patterns():
    experts = [f"layers.{i}.experts.{j}.w1.weight" for i in range(48) for j in range(128)]
    norms = [f"layers.{i}.norm" for i in (0, 1, 2, 7)]
    assert fold([*experts, *norms, "lm_head", "mtp.layers.0.fc"]) == [
        ("layers.{0..47}.experts.{0..127}.w1.weight", 6144),
        ("layers.{0..2,7}.norm", 4),
        ("lm_head", 1),
        ("mtp.layers.0.fc", 1),
    ]


def test_a_pattern_claims_no_name_that_is_not_there():
    assert fold(["l.0.e.1.s.3", "l.1.e.0.s.3"]) == [("l.*.e.*.s.3", 2)]
