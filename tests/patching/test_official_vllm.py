"""The overlay on whole official releases, with torch and Triton."""

import json
import subprocess

import pytest
from trees import VMEND, diff, replacing

KERNELS = "model_executor/layers/mamba/ops/triton_helpers.py"
RETURN = "    return tl.math.exp2("
SCRIPT = """
import inspect, json, sys, types
import vllm.envs
from vllm import added
from vllm.compilation.decorators import _verify_source_unchanged
from vllm.model_executor.layers.mamba.ops import triton_helpers as kernels
from vllm.model_executor.models.registry import _LazyRegisteredModel

def reuses_graph(edit):
    traced = [
        types.SimpleNamespace(module=module.__name__, content=edit(inspect.getsource(module)))
        for module in (kernels, added, vllm.envs)
    ]
    config = types.SimpleNamespace(compilation_config=types.SimpleNamespace(traced_files=set()))
    try:
        _verify_source_unchanged(types.SimpleNamespace(inlined_sources=traced), config)
    except RuntimeError:
        return False
    return True

import triton
kernel = triton.runtime.JITFunction(getattr(kernels.fast_exp, "fn", kernels.fast_exp))
print(json.dumps({
    "kernel": kernel.src,
    "same": reuses_graph(lambda text: text),
    "stale": reuses_graph(lambda text: text.replace("PATCHED", "STOCK")),
    "model infos": str(_LazyRegisteredModel._get_cache_dir()),
}))
"""


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_triton_and_the_caches_see_the_patched_text(release, engine, save, tmp_path):
    official = engine(release)
    before = (official.package / KERNELS).read_bytes()
    text = replacing(official.package, KERNELS, RETURN, f"    PATCHED = 1\n{RETURN}")
    text += replacing(official.package, KERNELS, "# SPDX", "# moves every line\n# SPDX", context=1)
    patch = save("p", text + diff("added.py", None, "A = 1\n"))
    command = [*VMEND, "run", "--patch", patch, "--vllm", official.python, "--", "python", "-c"]
    result = subprocess.run([*command, SCRIPT], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr

    seen = json.loads(result.stdout.splitlines()[-1])
    assert seen["kernel"].startswith("def fast_exp(")
    assert "PATCHED = 1" in seen["kernel"]
    assert (seen["same"], seen["stale"]) == (True, False)
    assert seen["model infos"].startswith(f"{tmp_path}/vllm-cache/vmend-patched-")
    assert (official.package / KERNELS).read_bytes() == before
