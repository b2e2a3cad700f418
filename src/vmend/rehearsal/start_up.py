"""One rank's start-up, stage by stage, as `vllm serve` would go through it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import Any

from vmend.ledger import Layout, Ledger, Request
from vmend.rehearsal import blame
from vmend.rehearsal.arguments import FlagsRejectedError, engine_config
from vmend.rehearsal.forward import run_forward
from vmend.rehearsal.hollow.devices import CudaOnCpu
from vmend.rehearsal.hollow.dispatch import HollowOps
from vmend.rehearsal.seams import locate, member
from vmend.rehearsal.watching import Watcher


def rehearse(request: Request, save: Callable[[Ledger], None]) -> None:
    """`save` is called after each stage, so that a crash loses only the stage under way."""
    ledger = Ledger(rank=request.rank)
    watcher = None
    try:
        os.chdir(request.cwd)
        config = engine_config(request, ledger)
        ledger.layout = _layout(config.parallel_config)
        watcher = Watcher(ledger, fold=request.fold)
        _finish(ledger, ["config"], "build", save)
        with CudaOnCpu(), HollowOps(), locate("set_current_vllm_config", "vllm.config")(config):
            worker = _worker(config, request.rank)
            member(worker, "init_device")()
            member(worker, "load_model")()
            watcher.finish()
            _finish(ledger, ["build", "load", "post-process"], "forward", save)
            # After a failed step of loading, a forward pass would only trip over the debris.
            if all(failure.tensor for failure in ledger.failures):
                run_forward(worker.model_runner, ledger)
                ledger.finished.append("forward")
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        failure = blame.describe(error, ledger.stage, _role(error, watcher, ledger.stage))
        failure.ours &= not isinstance(error, FlagsRejectedError)
        ledger.failures.append(failure)
    save(ledger)


def _finish(ledger: Ledger, done: list[str], then: str, save: Callable[[Ledger], None]) -> None:
    ledger.finished += done
    ledger.stage = then
    save(ledger)


def _layout(parallel: Any) -> Layout:
    return Layout(
        tensor=parallel.tensor_parallel_size,
        pipeline=parallel.pipeline_parallel_size,
        data=parallel.data_parallel_size,
        expert=parallel.enable_expert_parallel,
    )


def _worker(config: Any, rank: int) -> Any:
    parallel = config.parallel_config
    replica, rank = divmod(rank, parallel.world_size)
    if parallel.data_parallel_size > 1:
        parallel.data_parallel_index = replica
        parallel.data_parallel_rank_local = 0
        if config.model_config.is_moe:
            parallel.data_parallel_rank = replica
        else:
            # As in vLLM's engine: the replicas of a dense model know nothing of each other.
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    return locate("Worker", "vllm.v1.worker.gpu_worker")(
        config,
        local_rank=0,
        rank=rank,
        distributed_init_method="tcp://127.0.0.1:1",
        is_driver_worker=rank % parallel.tensor_parallel_size == 0,
    )


def _role(error: BaseException, watcher: Watcher | None, stage: str) -> str:
    if watcher is None:
        return "target"
    if stage != "forward":
        return watcher.role
    in_hand = set(map(id, blame.locals_of(error, innermost=12)))
    shared = set(map(id, watcher.networks[0][0].modules()))
    drafters = {id(each) for network, _ in watcher.networks[1:] for each in network.modules()}
    return "drafter" if in_hand & (drafters - shared) else "target"
