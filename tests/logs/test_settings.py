"""The flags that are read from a log are those that vLLM was given."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from vmend.logs.settings import given_settings

FLAGS = [
    "",
    "-tp 2 --max-model-len 32k --no-enable-prefix-caching --enforce-eager --kv-cache-dtype fp8",
    "--max-model-len -1 --served-model-name a b --gpu-memory-utilization 0.8 -O1 --dtype half",
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2, "model": null}'""",
    """-cc '{"cudagraph_mode": "PIECEWISE", "pass_config": {"fuse_allreduce_rms": false}}'""",
    "-cc.dynamic_shapes_config.type unbacked -cc.cudagraph_copy_inputs true",
    "-cc.mode=0 --cudagraph-capture-sizes 1 2 4 --attention-backend TRITON_ATTN",
    "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes",
    "--structured-outputs-config.backend xgrammar --attention-config.flash_attn_version 2",
    """--runner pooling --pooler-config '{"pooling_type": "MEAN", "use_activation": false}'""",
    """--hf-overrides '{"architectures": ["A"], "x": "<b>it'"'"'s é</b>"}' --moe-backend triton""",
    """--limit-mm-per-prompt '{"image": 0}' --kernel-config.enable_flashinfer_autotune false""",
    "--enable-lora --lora-modules one=/a two=/b --max-lora-rank 16",
    """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
    "--enable-eplb --eplb-config.window_size 100 -dp 2 --enable-expert-parallel",
]


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_vllm_logs_the_same_line_for_the_flags_that_were_read(engine, release):
    command = [engine(release).python, Path(__file__).with_name("print_flags.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as vllm:

        def logged(words):
            print(json.dumps(words), file=vllm.stdin, flush=True)
            line = next(line for line in vllm.stdout if line.startswith("non-default args: "))
            return line.removeprefix("non-default args: ").strip()

        wrong = []
        for flags in FLAGS:
            first = logged(["org/model", *shlex.split(flags)])
            deployment, unreadable = given_settings(first)
            if unreadable or logged([deployment.model, *deployment.args]) != first:
                wrong.append((flags, first, deployment))
    assert wrong == []
