"""One stage of a pipeline, without its neighbours."""

from typing import Any

from vmend.rehearsal.worker.seams import answer, locate


def connect_pipeline(runner: Any) -> None:
    group = locate("get_pp_group", "vllm.distributed.parallel_state")()
    if group.world_size == 1:
        return

    def receive(*args: Any, **kwargs: Any) -> Any:
        """The runner copies what it needs into these same buffers."""
        return dict(runner.intermediate_tensors.tensors), [], []

    group.irecv_tensor_dict = receive
    answer(group, isend_tensor_dict=[], send_tensor_dict=None)
