"""One stage of a pipeline, or one data-parallel replica, without its neighbours."""

from typing import Any

from vmend.rehearsal.worker.seams import after_import, answer, locate, module, wrap


def connect_pipeline(runner: Any) -> None:
    group = locate("get_pp_group", "vllm.distributed.parallel_state")()
    if group.world_size == 1:
        return

    def stages(get_stages: Any, config: Any, caches: list[Any]) -> Any:
        """The core expects one cache from each worker, and has only ours."""
        return get_stages(config, caches * group.world_size)

    if hasattr(core := module("vllm.v1.engine.core"), "get_pipeline_stages"):
        wrap(core, "get_pipeline_stages", stages)

    def receive(*args: Any, **kwargs: Any) -> Any:
        """The runner copies what it needs into these same buffers."""
        return dict(runner.intermediate_tensors.tensors), [], []

    group.irecv_tensor_dict = receive
    answer(group, isend_tensor_dict=[], send_tensor_dict=None)


def agree_with_replicas() -> None:
    """Each replica sends a column, which ends with its CUDA graph mode. All get this one's."""

    def exchange(run_all_reduce: Any, *args: Any, **kwargs: Any) -> Any:
        columns = run_all_reduce(*args, **kwargs)
        columns[-1] = columns[-1].max()
        return columns

    def hook(home: Any) -> None:
        if hasattr(home, "_run_ar"):
            wrap(home, "_run_ar", exchange)

    after_import("vllm.v1.worker.dp_utils", hook)
