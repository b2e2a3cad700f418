"""Finding a vLLM never imports it, so a package that raises on import stands in for the files."""

import os
import sys
import venv

import pytest

from vmend import progress
from vmend.cli import meter
from vmend.errors import NoVllmError, UsageError
from vmend.installs import find_install
from vmend.installs.cache import cache_folder
from vmend.knowledge import releases
from vmend.patching.target import target_of_command


def write_package(folder, version="0.30.1.dev5+gabc"):
    package = folder / "vllm"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('imported')")
    (package / "_version.py").write_text(f"__version__: str\n__version__ = version = {version!r}")
    return package


@pytest.fixture
def environment(tmp_path):
    folder = tmp_path / "my env"
    venv.create(folder, symlinks=True)
    write_package(next(folder.glob("lib/*/site-packages")))
    return folder


@pytest.fixture
def nothing_at_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("VMEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not os.path.isdir(f"{p}/vllm")])


@pytest.mark.parametrize("spec", ["my env", "./my env/bin", "my env/bin/python", "python"])
def test_an_interpreter_however_it_is_named(environment, monkeypatch, spec):
    monkeypatch.chdir(environment.parent)
    monkeypatch.setenv("PATH", str(environment / "bin"))
    write_package(environment.parent, "0.0.1")  # in the current folder, where vLLM would not look
    engine = find_install(spec)
    assert (engine.python, engine.version) == (environment / "bin/python", "0.30.1.dev5+gabc")
    assert engine.package.is_relative_to(environment)


def test_pythonpath_counts(environment, tmp_path, monkeypatch):
    package = write_package(tmp_path / "fork")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    assert find_install(str(environment)).package == package


@pytest.mark.parametrize("first_line", ["#!/bin/sh", "#!/usr/bin/env python"])
def test_default_is_the_one_here_else_the_one_on_path(
    nothing_at_hand, environment, tmp_path, monkeypatch, first_line
):
    (environment / "bin/vllm").write_text(f"{first_line}\n")
    (environment / "bin/vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(environment / "bin"))
    assert find_install(None).python == environment / "bin/python"
    package = write_package(tmp_path / "here")
    monkeypatch.syspath_prepend(package.parent)
    assert find_install(None).package == package
    assert "vllm" not in sys.modules


def test_with_none_at_hand_nothing_is_downloaded(nothing_at_hand, tmp_path):
    with pytest.raises(NoVllmError, match=f"--vllm {releases.NEWEST}"):
        find_install(None)
    assert not (tmp_path / "cache").exists()


def cache_release(release):
    folder = cache_folder() / "engines" / release
    venv.create(folder, symlinks=True)
    return write_package(next(folder.glob("lib/*/site-packages")), release)


def test_the_only_cached_release_is_used_and_named_once(nothing_at_hand, capsys):
    package = cache_release("0.30.0")

    with progress.shown_on(meter.for_stderr()):
        assert find_install(None).package == find_install(None).package == package

    assert capsys.readouterr().err.count("Using vLLM 0.30.0, the only one in the cache") == 1
    assert target_of_command(["/bin/true"]) is None  # that command would not import it
    cache_release("0.31.0")
    with pytest.raises(NoVllmError, match=r"--vllm 0.30.0, --vllm 0.31.0"):
        find_install(None)


def test_the_vllm_that_is_here_comes_before_a_cached_one(nothing_at_hand, tmp_path, monkeypatch):
    cache_release("0.30.0")
    package = write_package(tmp_path / "here")
    monkeypatch.syspath_prepend(package.parent)

    assert find_install(None).package == package


def test_an_interpreter_without_vllm(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(NoVllmError, match="not installed"):
        find_install(str(tmp_path))


@pytest.mark.parametrize(
    "spec", ["/no/such/python", "newest", "", "/bin/true", __file__, os.path.dirname(__file__)]
)
def test_what_is_no_interpreter(spec):
    with pytest.raises(UsageError):
        find_install(spec)


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("0.24.0", "0.24.0"),
        ("v0.24", "0.24.0"),
        ("0.9.0.1", "0.9.0.1"),
        ("0.35.0rc1", "0.35.0rc1"),
        ("0.24.0/../x", None),
        ("0.24.0 --index-url x", None),
    ],
)
def test_release_numbers(text, release):
    assert releases.parse_release(text) == release


def test_what_a_release_needs():
    assert releases.requirements("0.30.0") == ["vllm==0.30.0", "transformers<5.17"]
    assert releases.requirements("0.24.0") == ["vllm==0.24.0", "transformers<5.14"]
    assert releases.requirements("0.31.0") == ["vllm==0.31.0"]
    mended = [r for r in ("0.26.0", "0.27.0", "0.28.0", "0.29.0") if releases.replacements(r)]
    assert mended == ["0.27.0", "0.28.0"]
    assert 10 in releases.pythons("0.31.0")
    assert 10 not in releases.pythons("0.32.0")


def test_where_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.delenv("VMEND_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/and/so/ignored")
    assert cache_folder() == tmp_path / ".cache/vmend"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/vmend"
    monkeypatch.setenv("VMEND_CACHE_DIR", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_an_official_release_is_ready_to_run(engine, release):
    installed = engine(release)
    assert installed.version == release
    assert find_install(str(installed.python)) == installed
    assert list(installed.package.glob("v1/worker/__pycache__/gpu_worker.*.pyc"))
