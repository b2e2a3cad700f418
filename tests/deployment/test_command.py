"""Secrets stay out of whatever shows or stores a command."""

import shlex

import pytest
from rehearsing import MTP

from vmend.cli import main
from vmend.deployment import Deployment
from vmend.deployment.command import Command

WORDS = (
    "m",
    "--hf_token=hush0",
    "--api-key",
    "hush1",
    "hush2",
    "--long-prefill-token-threshold",
    "8",
)


def test_every_way_to_show_a_command_hides_its_secrets():
    command = Command(WORDS, {"HF_TOKEN": "hush3", "VLLM_X": "a b"})

    assert command.shown == ("m", "--hf_token=***", "--api-key", "***", "***", *WORDS[-2:])
    assert command.without_secrets() == ("m", *WORDS[-2:])
    assert shlex.split(str(command)) == ["HF_TOKEN=***", "VLLM_X=a b", *command.shown]
    assert command.hide("bad: hush1 'hush3', hush12") == "bad: *** '***', hush12"
    assert "hush" not in repr(command) + repr(Deployment("m", WORDS[1:], command.env))


def test_a_model_after_a_token_is_not_hidden():
    assert Command(("--hf-token", "hush", "org/m")).shown == ("--hf-token", "***", "org/m")


@pytest.mark.parametrize("options", [["check", "--static"], ["fix", "-o", "out", "--dry-run"]])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_report_holds_a_key(corpus, tmp_path, monkeypatch, capsys, options, form):
    monkeypatch.chdir(tmp_path)
    main([*options, *form, str(corpus / "head-under-wrong-key"), *MTP, *WORDS[1:]])
    said = "".join(capsys.readouterr())
    assert "exclude" in said and "hush" not in said


def test_flags_are_changed_however_they_were_given(tmp_path):
    (tmp_path / "f.yaml").write_text("model: m\ndtype: half\nport: 1\n")
    deployment = Deployment(
        "m", ("--config", "f.yaml", "-tp=2", "--no-enforce-eager"), base=tmp_path
    )

    changed = deployment.with_flags({"tensor-parallel-size": "4", "enforce-eager": True})
    assert changed.args == ("--config", "f.yaml", "--tensor-parallel-size", "4", "--enforce-eager")
    assert deployment.with_flags({"dtype": None}).args == ("--port", "1", *deployment.args[2:])
