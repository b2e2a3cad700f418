"""Run torch's operators: for real on small tensors, by shape alone on hollow ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vmend.rehearsal.worker.blame import Reads, note_a_read
from vmend.rehearsal.worker.memory.card import MEMORY
from vmend.rehearsal.worker.tensors import custom_ops
from vmend.rehearsal.worker.tensors.flow import Flow, record_write
from vmend.rehearsal.worker.tensors.placing import is_on_device, place_results
from vmend.rehearsal.worker.tensors.shapes import by_shape, tensors_in
from vmend.rehearsal.worker.tensors.storage import (
    AFFORDABLE,
    SMALL,
    allocate,
    filled,
    is_large,
    note,
    peek,
    spans_storage,
    value_of,
)

aten = torch.ops.aten
Handler = Callable[..., Any]  # (op, *args, **kwargs) -> the op's result


class HollowOps(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that torch would add costs more than most of our ops

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = _HANDLERS.get(op) or _HANDLERS.setdefault(op, _choose_handler(op))
        return handler(op, *args, **(kwargs or {}))


def _choose_handler(op: Any) -> Handler:
    if op.namespace in ("c10d", "profiler"):
        return _for_real
    if op.namespace not in ("aten", "prims"):
        return _followed(functools.partial(custom_ops.run, HollowOps))
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
        return _decomposed
    if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _METADATA_ONLY:
        return _for_real
    return _SPECIAL.get(op) or _SPECIAL.get(op.overloadpacket) or _followed(_compute)


def _for_real(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _decomposed(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inference mode does not decompose `to`, `reshape` and the like, which may contain a copy."""
    with HollowOps():
        return op.decompose(*args, **kwargs)


def _followed(handler: Handler) -> Handler:
    """Results inherit their inputs' device, and while a model loads their checkpoint names too."""

    def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = handler(op, *args, **kwargs)
        inputs = tensors_in((args, kwargs))
        place_results(inputs, result)
        if Flow.current is not None:
            schema = zip(args, op._schema.arguments, strict=False)
            mutated = [arg for arg, spec in schema if spec.alias_info and spec.alias_info.is_write]
            Flow.current.derive(inputs, tensors_in((result, mutated)))
        return result

    return run


def _compute(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs))
    if any(tensor.is_meta for tensor in tensors) or _wants_meta(kwargs):
        return op(*args, **kwargs)
    if any(map(is_large, tensors)):
        return by_shape(op, args, kwargs)
    if math.prod(sorted(tensor.numel() for tensor in tensors)[-2:]) > SMALL * SMALL // 16:
        # Broadcasting or indexing can make a huge result from modest inputs.
        shaped = by_shape(op, args, kwargs)
        if any(tensor.numel() > AFFORDABLE for tensor in tensors_in(shaped)):
            return shaped
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError):
        if not Reads.are_made_up or not any(map(is_on_device, tensors)):
            raise
        return by_shape(op, args, kwargs)  # raises again, unless a made-up value was the cause


def _wants_meta(kwargs: dict[str, Any]) -> bool:
    return getattr(kwargs.get("device"), "type", None) == "meta"


def _factory(op: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`empty` is zeroed: skipped kernels leave outputs unwritten, and runs must not vary."""
    name = op.overloadpacket.__name__
    like = args[0] if name.startswith("new_") else None
    if _wants_meta(kwargs) or "out" in kwargs or (like is not None and like.is_meta):
        return op(*args, **kwargs)
    shape, *rest = args if like is None else args[1:]
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    # The runner keeps positions, lengths and masks in such buffers, and computes with them.
    is_bookkeeping = dtype in (torch.bool, torch.int32, torch.int64)
    if math.prod(shape) <= (AFFORDABLE if is_bookkeeping else SMALL):
        tensor = op(*args, **kwargs)
        if "empty" in name:
            tensor.untyped_storage().fill_(0)
    else:
        value = rest[0] if "full" in name else float("empty" not in name and "zeros" not in name)
        tensor = allocate(shape, dtype, value, rest[0] if "strided" in name else None)
    if "zeros" in name:
        note(tensor).zeroed = True
    if like is not None:
        place_results([like], tensor)
    return tensor


def _empty_like(op: Any, like: torch.Tensor, /, **kwargs: Any) -> torch.Tensor:
    tensor = _compute(op, like, **kwargs)
    if not tensor.is_meta and not peek(tensor).hollow:
        tensor.untyped_storage().fill_(0)
    place_results([like], tensor)
    return tensor


def _copy(op: Any, target: torch.Tensor, source: Any, /, *rest: Any, **kwargs: Any) -> Any:
    if not isinstance(source, torch.Tensor) or target.is_meta or source.is_meta:
        return _compute(op, target, source, *rest, **kwargs)
    if target.shape != source.shape:
        source.expand(target.shape)  # raises if the shapes do not broadcast, as the copy would
    record_write(target, source)
    written = peek(target)
    if is_on_device(source) and not written.on_device:
        note_a_read()
    if written.hollow:
        if sum(written.regions.values()) >= target.untyped_storage().nbytes():
            written.value = value_of(source)
        return target
    return op(target, filled((), source.dtype, value_of(source)) if peek(source).hollow else source)


def _fill(op: Any, target: torch.Tensor, /, *value: Any) -> torch.Tensor:
    if Flow.current is not None and not target.is_meta:
        record_write(target, next(iter(tensors_in(value)), None))
    if not peek(target).hollow:
        return op(target, *value)
    if spans_storage(target):
        constant = value[0] if value else 0
        note(target).value = value_of(constant) if torch.is_tensor(constant) else float(constant)
    return target


def _scatter(op: Any, target: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Which elements an index picks is not known, so the whole target counts as written."""
    if Flow.current is not None and not target.is_meta:
        record_write(target, tensors_in(args)[-1])
    return _compute(op, target, *args, **kwargs)


def _index_put(op: Any, target: torch.Tensor, indices: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The meta kernel accepts a mask of any shape, which a GPU does not."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == torch.bool and mask.shape != target.shape[: mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(target.shape)}"
        )
    return _scatter(op, target, indices, *args, **kwargs)


def _item(op: Any, tensor: torch.Tensor, /) -> Any:
    if Flow.current is not None:
        Flow.current.read(tensor)
    return op(filled((), tensor.dtype, value_of(tensor)) if peek(tensor).hollow else tensor)


def _index(op: Any, tensor: torch.Tensor, indices: list[Any], /) -> torch.Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and is_large(tensor) and not tensor.is_meta:
        picked = mask.numel() * int(value_of(mask)) if peek(mask).hollow else int(mask.sum())
        return allocate((picked, *tensor.shape[mask.dim() :]), tensor.dtype, value_of(tensor))
    return _compute(op, tensor, indices)


def _equal(op: Any, left: torch.Tensor, right: torch.Tensor, /, *tolerances: Any) -> bool:
    if peek(left).hollow or peek(right).hollow:
        return left.shape == right.shape and value_of(left) == value_of(right)
    return op(left, right, *tolerances)


def _unique(op: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    hollow = peek(tensor).hollow
    return op(filled((1,), tensor.dtype, value_of(tensor)) if hollow else tensor, *args, **kwargs)


def _product(op: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Meta kernels accept mixed dtypes, which a GPU does not."""
    left, right = tensors_in(args)[-2:]
    if left.dtype != right.dtype:
        raise RuntimeError(
            f"expected mat1 and mat2 to have the same dtype, but got: {left.dtype} != {right.dtype}"
        )
    if is_on_device(left):
        MEMORY.first_use("matmul")
    # Skip 16-bit matmuls: they are slow on a CPU, and only the model's fake values use them.
    in_model = left.dtype.itemsize < 4 and not left.is_meta
    return by_shape(op, args, kwargs) if in_model else _compute(op, *args, **kwargs)


_FACTORIES = (
    *(aten.empty, aten.zeros, aten.ones, aten.full, aten.empty_strided, aten.rand, aten.randn),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided),
)
_METADATA_ONLY = {aten.set_, aten._unsafe_view}
_SPECIAL: dict[Any, Handler] = {
    **dict.fromkeys(_FACTORIES, _factory),
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm), _followed(_product)),
    aten.index_put_: _index_put,
    aten.index_copy_: _scatter,
    **dict.fromkeys((aten.fill_, aten.zero_), _fill),
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten._local_scalar_dense: _item,
    aten.index.Tensor: _followed(_index),
    **dict.fromkeys((aten.equal, aten.allclose), _equal),
    aten._unique2: _unique,
}
_HANDLERS: dict[Any, Handler] = {}
