"""What is really quantized: the formats of the stored tensors, whatever the config says."""

from collections import Counter

from vmend.checkpoint.contents import Contents
from vmend.checkpoint.header import Tensor
from vmend.checkpoint.modules import Parts
from vmend.knowledge.dtypes import UNQUANTIZED_DTYPES
from vmend.knowledge.layers import Layer
from vmend.report.comparison import Share

_EXPONENTS = ("U8", "F8_E8M0")


def shares(checkpoint: Contents) -> tuple[Share, ...]:
    """The largest first. A quantized module's scales count towards its format."""
    sizes: Counter[str] = Counter()
    formats: dict[str, str] = {}
    for layer, members in checkpoint.layers.items():
        known: dict[str, str] = {}  # by dtype; a layer may have thousands of experts
        for module in members:
            if (matrix := checkpoint.matrices[module]).dtype not in UNQUANTIZED_DTYPES:
                if matrix.dtype not in known:
                    parts = checkpoint.modules[module]
                    known[matrix.dtype] = _format(checkpoint, layer, matrix, parts)
                formats[module] = known[matrix.dtype]
    for module, parts in checkpoint.modules.items():
        label = formats.get(module) or ("MXFP4" if "down_proj_blocks" in parts else None)
        if label:
            sizes[label] += sum([tensor.end - tensor.start for tensor in parts.values()])
        else:
            for tensor in parts.values():
                sizes[tensor.dtype] += tensor.nbytes
                if tensor.dtype.startswith("F8") and len(tensor.shape) > 1:
                    formats[module] = tensor.dtype
    total, quantized = sum(sizes.values()), {*formats.values(), "MXFP4"}
    counted = ((name, size) for name, size in sizes.most_common() if size)
    return tuple(Share(name, name in quantized, size, size / total) for name, size in counted)


def _format(checkpoint: Contents, layer: Layer, matrix: Tensor, parts: Parts) -> str:
    scale = parts.get("weight_scale") or parts.get("scale")
    has_exponents = scale is not None and scale.dtype in _EXPONENTS
    if matrix.dtype.startswith("F8"):
        return "MXFP8" if has_exponents and "weight_scale" in parts else "FP8"
    if matrix.dtype in ("U8", "I8") and scale and (has_exponents or scale.dtype == "F8_E4M3"):
        return "MXFP4" if has_exponents else "NVFP4"
    if matrix.dtype == "I8":
        return "INT8"
    settings = checkpoint.quantization
    bits = settings.storage(layer).bits if settings else None
    if "qzeros" in parts and len(parts.get("scales", matrix).shape) == 2:
        outputs = parts.get("scales", matrix).shape[1]
        bits = parts["qzeros"].nbytes * 8 // max(parts["qzeros"].shape[0] * outputs, 1)
    if matrix.dtype == "I32" and bits and bits <= 8:
        return f"INT{bits}"
    return f"packed {matrix.dtype}"
