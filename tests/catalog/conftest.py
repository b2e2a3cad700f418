"""What the catalogue's reproductions run on: each release, as it is and with every patch."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

from vmend.deployment import Deployment
from vmend.patching import catalogue, overlay_environment
from vmend.verbs.check import Checker


@pytest.fixture(scope="session")
def stock(checker):
    """stock("0.24.0", model, *flags) is the report on that official release."""
    return lambda release, model, *flags: checker(release).check(Deployment(str(model), flags))


@pytest.fixture(scope="session")
def mended(engine):
    """The same as `stock`, with the whole catalogue switched on."""
    names, made = [patch.name for patch in catalogue()], {}

    def check(release, model, *flags):
        if release not in made:
            made[release] = Checker(vllm=release, gpu="h100", patches=names, offer_patches=False)
        return made[release].check(Deployment(str(model), flags))

    yield check
    for each in made.values():
        each.close()


@pytest.fixture(scope="session")
def observed(engine, tmp_path_factory):
    """observed("0.24.0", entry) is what the entry's reproduction_in_vllm.py saw in that release."""

    @cache
    def observe_all(release):
        found, scratch = engine(release), tmp_path_factory.mktemp("observed")
        environment = overlay_environment(catalogue(), found.package, os.environ)
        scripts = (patch.path.with_name("reproduction_in_vllm.py") for patch in catalogue())
        command = [found.python, Path(__file__).with_name("observe.py"), scratch]
        command += [script for script in scripts if script.exists()]
        subprocess.run(command, env={**environment, "HF_HUB_OFFLINE": "1"}, check=True)
        return json.loads((scratch / "observed.json").read_text())

    def observe(release, entry):
        outcome = observe_all(release)[entry.replace("-", "_")]
        assert "traceback" not in outcome, outcome["traceback"]
        return outcome

    return observe
