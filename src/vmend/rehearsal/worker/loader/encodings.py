"""Stand in for the decoders that read a tensor's values while the weights load."""

from typing import Any

import torch

from vmend.rehearsal.worker.seams import UnrehearsableError, after_import
from vmend.rehearsal.worker.tensors.flow import Flow
from vmend.rehearsal.worker.tensors.storage import allocate, unobserved


def install() -> None:
    after_import("vllm.model_executor.layers.quantization.utils.nvfp4_utils", _decode_by_shape)


def _decode_by_shape(utils: Any) -> None:
    if hasattr(utils, "decode_csf_scale"):
        utils.decode_csf_scale = _csf_scale


def _csf_scale(encoding: str, streams: dict[str, torch.Tensor]) -> torch.Tensor:
    """Both encodings hold a byte for each row, and four bits for each scale."""
    if encoding == "csf":
        slabs, width = streams["nvfp4_csf_fixed"].shape
        shape = 16 * slabs, 2 * (width // 16 - 1)
    elif encoding == "csf_32x2_v1":
        rows = streams["csf32_bases"].numel()
        shape = rows, 2 * streams["csf32_codes"].numel() // max(rows, 1)
    else:
        raise UnrehearsableError(f"block scales in the encoding {encoding} cannot be rehearsed")
    with unobserved():
        scale = allocate(shape, torch.float8_e4m3fn, 1.0)
        if Flow.current is not None:
            Flow.current.derive(streams.values(), [scale])
    return scale
