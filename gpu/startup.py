"""Start real vLLM on each entry of a batch file, and record its memory and how far it came.

usage: python -m gpu.startup CASES.json OUT.jsonl SECONDS

Entries share the card while their `share`s add up to 1 at most, and each engine is then told only
of its own memory use. One with `after` waits for that entry, and starts from its compile cache.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

FIGURES = (
    *("requested_memory", "peak_activation_memory", "non_torch_memory", "total_consumed"),
    *("cudagraph_memory_estimate", "available_kv_cache_memory_bytes"),
)
STEPS = ("load_model", "determine_available_memory", "compile_or_warm_up_model")


def hide_other_processes():
    import pynvml
    import torch

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    whole_card = torch.cuda.mem_get_info

    def free_and_total(device=None):
        total = whole_card()[1]
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        return total - sum(p.usedGpuMemory for p in processes if p.pid == os.getpid()), total

    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = free_and_total


def watch_the_worker(seen):
    """After each step of the start-up: vLLM's figures, and what is in use outside torch."""
    import torch
    from vllm.v1.worker.gpu_worker import Worker

    def watched(name, step):
        def run(worker, *args, **kwargs):
            result = step(worker, *args, **kwargs)
            free, total = torch.cuda.mem_get_info()
            seen["outside_torch"][name] = total - free - torch.cuda.memory_reserved()
            seen["in_use_at_start"] = total - worker.init_snapshot.free_memory
            seen["weights"] = worker.model_runner.model_memory_usage
            seen.update({key: int(vars(worker)[key]) for key in FIGURES if key in vars(worker)})
            return result

        return run

    for name in STEPS:
        setattr(Worker, name, watched(name, getattr(Worker, name)))


def serve(case):
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    seen = {"name": case["name"], "outcome": "ran", "outside_torch": {}}
    if case["share"] < 1:
        hide_other_processes()
    watch_the_worker(seen)
    try:
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        args = EngineArgs.from_cli_args(
            parser.parse_args(["--model", case["model"], *case["args"]])
        )
        engine = LLMEngine.from_engine_args(args, UsageContext.OPENAI_API_SERVER)
        config = engine.vllm_config
        seen["kv_tokens"] = config.cache_config.kv_cache_size_tokens
        seen["max_model_len"] = config.model_config.max_model_len
        longest = min(seen["max_model_len"] - 8, config.scheduler_config.max_num_batched_tokens + 8)
        for length in (5, longest):
            sampling = SamplingParams(
                max_tokens=4, ignore_eos=True, temperature=0, detokenize=False
            )
            engine.add_request(str(length), {"prompt_token_ids": [11] * length}, sampling)
        while engine.has_unfinished_requests():
            engine.step()
    except Exception as error:
        traceback.print_exc()
        seen |= {"outcome": "failed", "error": f"{type(error).__name__}: {error}"[:300]}
    return seen


def start(case, batch, out):
    cache = batch.parent / "caches" / case.get("after", case["name"])
    environment = {
        **os.environ,
        **case.get("env", {}),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
    }
    with (batch.parent / f"{case['name']}.log").open("w") as log:
        command = [sys.executable, __file__, json.dumps(case), out]
        return subprocess.Popen(command, cwd=batch.parent, env=environment, stdout=log, stderr=log)


def run_all(batch, out, seconds):
    waiting, running, end = json.loads(batch.read_text()), [], time.monotonic() + seconds
    while (waiting or running) and time.monotonic() < end:
        running = [(case, process) for case, process in running if process.poll() is None]
        unfinished = {case["name"] for case in (*waiting, *(case for case, _ in running))}
        room = 1 - sum(case["share"] for case, _ in running)
        ready = (c for c in waiting if c["share"] <= room and c.get("after") not in unfinished)
        if case := next(ready, None):
            waiting.remove(case)
            running.append((case, start(case, batch, out)))
        time.sleep(0.2)
    for _, process in running:
        process.kill()
    print("not finished:", [case["name"] for case in (*waiting, *(case for case, _ in running))])


if __name__ == "__main__":
    if len(sys.argv) == 4:
        run_all(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), float(sys.argv[3]))
    else:
        line = json.dumps(serve(json.loads(sys.argv[1]))) + "\n"
        with open(sys.argv[2], "a") as results:
            results.write(line)
        os._exit(0)
