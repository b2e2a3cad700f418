"""Shell completion: the candidates, and the script in a real bash."""

import os
import subprocess
import sys

import pytest

from vmend.cli import COMMANDS, main


@pytest.fixture
def after(capsys):
    def complete(line):
        assert main(["completion", "--after", *line.split(" ")]) == 0
        return capsys.readouterr().out.split()

    return complete


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ch", ["check"]),
        ("check ./m --kee", ["--keep-warm"]),
        ("serve ./m --kee", []),
        ("check --gpu t", ["t4"]),
        ("check --gpu=t", ["--gpu=t4"]),
        ("check --gpu = t", ["t4"]),
        ("check --vllm 0.24", ["0.24.0"]),
        ("check --format g", ["github"]),
        ("check --require kv", ["kv-cache"]),
        ("serve m --patch placeh", ["placeholder-quant-method"]),
        ("patch re", ["revert", "rebase"]),
        ("patch apply --json placeh", ["placeholder-quant-method"]),
        ("patch rebase --from 0.24", ["0.24.0"]),
        ("fix m --ou", ["--out"]),
        ("explain bad-sc", ["bad-scale"]),
        ("engines s", ["stop"]),
        ("completion z", ["zsh"]),
        # These are left to the shell, which offers files.
        ("check ", []),
        ("fix m -o ", []),
        ("check m --chat-template ", []),
        ("run -- python --", []),
        ("nonsense --", []),
    ],
)
def test_candidates(after, line, expected):
    assert after(line) == expected


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"patch"}))
def test_every_command_offers_its_flags(after, command):
    assert "--help" in after(f"{command} --")


def test_the_script_in_bash(tmp_path):
    typing = """
        eval "$(vmend completion bash)"
        COMP_WORDS=(vmend check '$(touch ran)' --gpu rtx-509 --json); COMP_CWORD=4
        _vmend; echo "${COMPREPLY[@]}"; complete -p vmend
    """
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}

    said = subprocess.check_output(["bash", "-c", typing], env=env, cwd=tmp_path, text=True)

    assert said == "rtx-5090\ncomplete -o default -F _vmend vmend\n"
    assert not (tmp_path / "ran").exists()
