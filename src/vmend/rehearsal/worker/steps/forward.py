"""vLLM's memory-profiling forward pass, for the target and the drafter."""

import torch

from vmend.rehearsal.worker import blame
from vmend.rehearsal.worker.seams import member
from vmend.rehearsal.worker.steps.run import Run
from vmend.rehearsal.worker.tensors.devices import CudaOnCpu


@torch.inference_mode()  # type: ignore[untyped-decorator]
def forward(run: Run) -> None:
    runner, ledger = run.worker.model_runner, run.ledger
    CudaOnCpu.disguise = CudaOnCpu.in_forward = True
    if not runner.is_pooling_model:
        # Sampling depends on values, and involves no weights.
        runner._dummy_sampler_run = lambda hidden, *a, **kw: runner.model.compute_logits(hidden)
    profile_run = member(runner, "profile_run")
    multimodal = runner.model_config.multimodal_config
    try:
        profile_run()
    except Exception as error:
        if multimodal is None or multimodal.skip_mm_profiling or not blame.is_ours(error):
            raise
        # The rehearsal's limit may be in the encoder: skip that, and still run the language model.
        multimodal.skip_mm_profiling = True
        profile_run()
        ledger.left_out.append("the multimodal encoder's forward pass")
