import json
from typing import NamedTuple

import pytest
from trees import MATH, light_copy, replacing

from vmend.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def documents(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def private_vllm_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm-cache"))


@pytest.fixture
def package(engine, tmp_path):
    return light_copy(engine("0.24.0").package, tmp_path / "site")


@pytest.fixture
def save(tmp_path):
    """save("name", text) writes a patch file, and returns its path."""

    def write(name, text):
        file = tmp_path / "patches" / f"{name}.patch"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(file)

    return write


@pytest.fixture
def floor(package, save):
    """A patch after which cdiv(7, 2) is 3."""
    return save("floor", replacing(package, MATH, "-(a // -b)", "a // b"))


@pytest.fixture
def vmend_patch(package, capfd):
    """Runs `vmend patch ACTION ...` on the package."""

    def run(action, *words):
        capfd.readouterr()
        status = main(["patch", action, "--vllm", str(package.parent), *map(str, words)])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def states(vmend_patch):
    def judge(*patches):
        outcome = vmend_patch("status", "--json", *patches)
        assert outcome.status == 0, outcome.err
        return [document["state"] for document in outcome.documents]

    return judge
