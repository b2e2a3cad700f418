"""Run the scripts of in_vllm/ in one patched vLLM, which is imported only once.

usage: python observe.py SCRATCH SCRIPT...
"""

import importlib
import json
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType


def unpatched(name):
    """A second copy of one of vLLM's modules, as it is on disk."""
    patched = importlib.import_module(name)
    module = sys.modules[f"{name}_stock"] = ModuleType(f"{name}_stock")
    module.__package__, module.__file__ = patched.__package__, patched.__file__
    exec(compile(Path(patched.__file__).read_bytes(), patched.__file__, "exec"), vars(module))
    return module


def observe(script, scratch):
    try:
        return runpy.run_path(script)["observe"](unpatched, scratch)
    except Exception:
        return {"traceback": traceback.format_exc()}


if __name__ == "__main__":
    scratch, *scripts = map(Path, sys.argv[1:])
    seen = {script.stem: observe(str(script), scratch) for script in scripts}
    (scratch / "observed.json").write_text(json.dumps(seen))
