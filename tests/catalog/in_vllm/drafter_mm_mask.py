"""Run the model runner's real `propose_draft_token_ids` on CPU tensors."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace as Bag

import numpy
import torch

RUNNER = "vllm.v1.worker.gpu_model_runner"
PINNING = ("vllm.utils.torch_utils", "vllm.v1.spec_decode.llm_base_proposer")
# Two requests verify two drafts each. Between them, a prompt has an image at tokens 2 to 4.
SCHEDULED, DRAFTS = {"a": 3, "image": 6, "b": 3}, [2, 0, 2]
SAMPLED = {"three rejected": [[7], [7], [7, 7]], "none rejected": [[7, 7, 7], [7], [7, 7, 7]]}


def observe(unpatched, scratch):
    if find_spec(RUNNER) is None:
        return {}
    modules = {"stock": unpatched(RUNNER), "patched": import_module(RUNNER)}
    for module in (*modules.values(), *map(import_module, PINNING)):
        module.PIN_MEMORY = False  # pinning needs a driver
    return {
        step: {state: draft(module, sampled) for state, module in modules.items()}
        for step, sampled in SAMPLED.items()
    }


def draft(module, sampled):
    """The drafter's input embeddings: 0 for text, and 1, 2, 3 for the image's rows."""
    starts = torch.tensor([0, *SCHEDULED.values()], dtype=torch.int32).cumsum(0, dtype=torch.int32)
    total, lengths = int(starts[-1]), starts.diff()
    attention = module.CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=total,
        max_query_len=6,
        max_seq_len=6,
        block_table_tensor=torch.zeros(3, 1),
        slot_mapping=torch.arange(total),
    )
    step = Bag(
        total_num_scheduled_tokens=total,
        num_scheduled_tokens=SCHEDULED,
        num_spec_tokens_to_schedule=2,
    )
    states, drafts = torch.zeros(total, 1), Bag(num_draft_tokens=DRAFTS)
    try:
        return runner(module, starts).propose_draft_token_ids(
            step, sampled, None, states, states, None, drafts, attention, None
        )
    except IndexError as error:
        return type(error).__name__


def runner(module, starts):
    from vllm.multimodal.inputs import PlaceholderRange

    image = Bag(identifier="image", mm_position=PlaceholderRange(offset=2, length=3))
    config = object.__new__(import_module("vllm.config").SpeculativeConfig)
    vars(config).update(method="mtp", disable_padded_drafter_batch=True)
    made = object.__new__(module.GPUModelRunner)
    vars(made).update(
        speculative_config=config,
        drafter=drafter(module),
        get_model=object,
        input_batch=Bag(req_ids=list(SCHEDULED)),
        requests={
            name: Bag(num_computed_tokens=0, mm_features=[image] * (name == "image"))
            for name in SCHEDULED
        },
        encoder_cache={"image": torch.tensor([[1.0], [2.0], [3.0]])},
        query_start_loc=Bag(np=numpy.pad(starts.numpy(), (0, 4), "edge")),
        input_ids=Bag(gpu=torch.arange(16)),
        positions=torch.arange(16),
        supports_mm_inputs=True,
        is_multimodal_pruning_enabled=False,
        use_aux_hidden_state_outputs=False,
        uses_mrope=False,
        uses_xdrope_dim=0,
    )
    return made


def drafter(module):
    """The real proposer, which stops once it has merged the image into its input."""
    from vllm.model_executor.models.utils import _merge_multimodal_embeddings

    def propose(target_token_ids, mm_embed_inputs, **_):
        text = torch.zeros(len(target_token_ids), 1)
        return _merge_multimodal_embeddings(text, *mm_embed_inputs).flatten().tolist()

    made = object.__new__(module.EagleProposer)
    vars(made).update(
        propose=propose,
        supports_mm_inputs=True,
        token_arange_np=numpy.arange(16),
        input_ids=torch.zeros(16),
        _last_draft_probs=None,
    )
    return made
