"""Collect the reproduction that each catalogue entry keeps in its own folder."""

from importlib import import_module

import pytest

from vmend.serving.conditions import conditions

for entry in conditions().values():
    name = f"{entry.__name__}.reproduction"
    pytest.register_assert_rewrite(name)
    tests = {k: staticmethod(v) for k, v in vars(import_module(name)).items() if k[:5] == "test_"}
    title = "Test" + entry.__name__.rpartition(".")[2].title().replace("_", "")
    globals()[title] = type(title, (), tests)
