"""Build, load and post-process the target and the drafter, in vLLM's own worker."""

from typing import Any

from vmend.rehearsal.worker.loader.watching import Watcher
from vmend.rehearsal.worker.seams import locate, member
from vmend.rehearsal.worker.steps.adapters import load_adapters
from vmend.rehearsal.worker.steps.run import Run
from vmend.rehearsal.worker.tensors.devices import CudaOnCpu
from vmend.rehearsal.worker.tensors.dispatch import HollowOps


def load(run: Run) -> None:
    run.watcher = Watcher(run.ledger, fold=run.request.fold)
    run.until_the_end.enter_context(CudaOnCpu())
    run.until_the_end.enter_context(HollowOps())
    run.until_the_end.enter_context(locate("set_current_vllm_config", "vllm.config")(run.config))
    run.worker = _worker(run.config, run.request.rank)
    member(run.worker, "init_device")()
    member(run.worker, "load_model")()
    run.watcher.finish()
    load_adapters(run)


def _worker(config: Any, rank: int) -> Any:
    parallel = config.parallel_config
    replica, rank = divmod(rank, parallel.world_size)
    if parallel.data_parallel_size > 1:
        parallel.data_parallel_index = replica
        parallel.data_parallel_rank_local = 0
        if config.model_config.is_moe:
            parallel.data_parallel_rank = replica
        else:
            # As in vLLM's engine, each data-parallel replica of a dense model is independent.
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    return locate("Worker", "vllm.v1.worker.gpu_worker")(
        config,
        local_rank=0,
        rank=rank,
        distributed_init_method="tcp://127.0.0.1:1",
        is_driver_worker=rank % parallel.tensor_parallel_size == 0,
    )
