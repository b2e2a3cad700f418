"""What vLLM's compiled kernels return and which dtypes they take, where no Python says it."""

from functools import partial
from typing import Any

import torch

from vmend.rehearsal.worker.tensors.custom_ops import DTYPES, SHAPE_RULES

_HALF = torch.float16, torch.bfloat16
_NARROW = *_HALF, torch.float8_e4m3fn, torch.int8


def install() -> None:
    SHAPE_RULES.update(
        {
            "_vllm_fa3_C::get_scheduler_metadata": _schedule,
            "_moe_C::grouped_topk": _route,
            "_moe_C::moe_wna16_gemm": lambda inputs, output, *rest: output,
            "_moe_C::moe_wna16_marlin_gemm": lambda inputs, output, *rest: output,
            "_C::weak_ref_tensor": lambda tensor: tensor,
            "_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8": _tile,
            "_vllm_fa2_C::varlen_fwd": partial(_attend, 3),
            "_vllm_fa3_C::fwd": partial(_attend, 6),
        }
    )
    DTYPES.update(
        {
            "_C::machete_prepack_B": (1, _NARROW),
            "_C::marlin_gemm": (0, _NARROW),
            "_moe_C::moe_wna16_marlin_gemm": (0, _NARROW),
            "_C::cutlass_scaled_mm": (0, _HALF),
            "_C::cutlass_scaled_fp4_mm": (0, _HALF),
        }
    )


def _schedule(batch_size: int, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.zeros(1 + batch_size, dtype=torch.int32, device="cuda")


def _attend(out_at: int, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """FlashAttention's output, and the log-sum-exp for each head and token."""
    query, value, out = args[0], args[2], args[out_at]
    if out is None:
        out = query.new_empty((*query.shape[:-1], value.shape[-1]))
    sums = query.new_empty((query.shape[-2], query.shape[0]), dtype=torch.float32)
    return [out, sums] if out_at == 3 else [out, sums, out, sums]


def _route(scores: torch.Tensor, groups: int, top_groups: int, top: int, *rest: Any) -> Any:
    """The weights and the numbers of each token's experts."""
    shape = scores.shape[0], top
    return tuple(scores.new_zeros(shape, dtype=dtype) for dtype in (torch.float32, torch.int32))


def _tile(lengths: torch.Tensor, *heads: int) -> list[torch.Tensor]:
    return [lengths.new_zeros((1, 8)), lengths.new_zeros(len(lengths) + 1)]
