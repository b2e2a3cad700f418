"""Whether a model pools, as told without vLLM."""

import re

import pytest
from checkpoints import copy_checkpoint
from file_rules import subject

from vmend.knowledge.families import architecture_pools


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_the_endings_of_architectures_are_vllms(engine, release):
    source = (engine(release).package / "config" / "model.py").read_text()
    endings = re.findall(r'\("(\w+)", \("(generate|pooling)", ', source)

    assert len(endings) > 8
    assert [(end, architecture_pools(f"Some{end}")) for end, _ in endings] == [
        (end, runner == "pooling") for end, runner in endings
    ]


def test_flags_overrule_the_files(corpus, tmp_path):
    model = copy_checkpoint(corpus / "llama-base-bf16", tmp_path / "model")
    assert not subject(model).pools
    assert not subject(model, "--convert", "none").pools
    assert subject(model, "--convert", "embed").pools
    assert subject(model, "--runner", "pooling").pools
    (model / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert subject(model).pools
    assert not subject(model, "--runner", "generate").pools
