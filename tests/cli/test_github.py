"""`check --format github`, and the recipe that uses it."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from checkpoints import copy_checkpoint

from vmend.cli import main

RECIPES = Path(__file__).parents[2] / "docs" / "recipes.md"
COMPOSE = """\
services:
  sound:
    image: vllm/vllm-openai:v0.24.0
    command: --model /sound
    volumes: ["{corpus}/llama-base-bf16:/sound"]
  faulty:
    image: vllm/vllm-openai:v0.24.0
    command: --model /faulty --api-key sk-of-the-server
    volumes: ["{corpus}/zero-input-scale:/faulty"]
"""


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))


def errors(said):
    return [line for line in said.splitlines() if line.startswith("::error ")]


def test_the_recipe_marks_the_line_of_the_faulty_service(corpus, capsys):
    gate = RECIPES.read_text().partition("## A gate in CI")[2]
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", gate, re.S)[1])
    _, *words = shlex.split(workflow["jobs"]["check"]["steps"][-1]["run"])
    Path("compose.yaml").write_text(COMPOSE.format(corpus=corpus))

    assert main([*words, "--static"]) == 1

    said = capsys.readouterr().out
    (error,) = errors(said)
    assert error.startswith("::error file=compose.yaml,line=8,title=bad-scale%3A faulty%3A ")
    assert "input_scale" in error and "sk-of-the-server" not in said


def test_a_checkpoint_in_the_repository_is_marked_itself(corpus, tmp_path, monkeypatch, capsys):
    copy_checkpoint(corpus / "zero-input-scale", tmp_path / "models" / "a,b")
    monkeypatch.chdir("models")

    assert main(["check", "a,b", "--static", "--format", "github"]) == 1

    (error,) = errors(capsys.readouterr().out)
    assert error.startswith("::error file=models/a%2Cb/model.safetensors,title=")


def test_a_sound_model_has_no_annotation(corpus, capsys):
    assert main(["check", str(corpus / "llama-base-bf16"), "--static", "--format=github"]) == 0
    assert "::" not in capsys.readouterr().out


def test_a_users_text_is_never_a_command(capsys):
    model = "./absent\n::add-mask::x ##[error]y %0A"
    Path("batch.json").write_text(json.dumps([{"model": model, "name": model}]))

    main(["check", "--batch", "batch.json", "--static", "--format", "github"])

    verdict, annotation = capsys.readouterr().out.splitlines()
    assert verdict.startswith("unknown: ") and "##[" not in verdict
    assert re.fullmatch(r"::\w+ file=batch.json,line=1,title=[^:,]*::.*%250A.*", annotation)


def test_format_names_the_other_shapes_too(corpus, capsys):
    check = ["check", str(corpus / "llama-base-bf16"), "--static"]

    assert main([*check, "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["schema"] == 1
    assert main([*check, "--format", "github", "--json"]) == 2
    assert "give --json or --format github, not both" in capsys.readouterr().err
