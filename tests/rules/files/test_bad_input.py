"""Bad input through the real command: one clear line, or a report, and never a traceback."""

import json
import os
import subprocess
import sys

import pytest
from checkpoints import INDEX, edit_json, write_json

MODEL = "llama-llmcompressor0.15-fp8dyn"


def check(model):
    command = [sys.executable, "-m", "vmend", "check", "--static", "--json", "--gpu", "h100", model]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def ignoring(entries):
    def damage(model):
        with edit_json(model / "config.json") as config:
            config["quantization_config"]["ignore"] += entries

    return damage


def reencode(model, encoding, newline="\n"):
    text = (model / "config.json").read_text()
    (model / "config.json").write_text(text, encoding=encoding, newline=newline)


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (lambda model: model.rename(model.with_name("gone")), "no such file or folder"),
        (lambda model: (model / "config.json").write_text('{"a":'), "is not valid JSON"),
        (lambda model: (model / "config.json").write_text("[" * 99_999), "64 levels deep"),
        (lambda model: write_json(model / INDEX, {"weight_map": {"w": "../w"}}), "points outside"),
        (ignoring([f"re:x{number}" for number in range(5001)]), "limit of 5,000 regexes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_input_is_one_line(copy, damage, line):
    model = copy(MODEL)
    damage(model)
    ran = check(model)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert line in ran.stderr


def weights_as(name):
    return lambda model: (model / "model.safetensors").rename(model / name)


@pytest.mark.parametrize(
    ("damage", "status", "verdict", "codes"),
    [
        (lambda model: reencode(model, "utf-8", "\r\n"), 0, "unknown", []),
        (lambda model: reencode(model, "utf-8-sig"), 1, "crashes", ["config-rejected"]),
        (weights_as("pytorch_model.bin"), 3, "unknown", ["unsupported-format"]),
        (weights_as("model.gguf"), 3, "unknown", ["unsupported-format"]),
        (
            ignoring([rf"re:(.|.|..)*\d{{{count}}}" for count in range(9, 209)]),
            *(1, "crashes", ["config-rejected"]),
        ),
    ],
    ids=["crlf", "bom", "bin", "gguf", "200 endless regexes"],
)
def test_odd_input_gets_a_report(copy, tmp_path, damage, status, verdict, codes):
    model = copy(MODEL).rename(tmp_path / "mon modèle")
    damage(model)
    ran = check(model)
    report = json.loads(ran.stdout)
    assert (ran.returncode, ran.stderr, report["verdict"]) == (status, "", verdict)
    assert [finding["code"] for finding in report["findings"]] == codes
