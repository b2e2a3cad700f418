"""Send what vLLM puts on a CUDA device to the CPU."""

import sys
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from vmend.rehearsal.worker import blame
from vmend.rehearsal.worker.seams import wrap

_CPU = torch.device("cpu")
_AS_SEEN = {torch.Tensor.is_cuda: True, torch.Tensor.device: torch.device("cuda", 0)}
_READS_A_VALUE = {"item", "tolist", "__bool__", "__int__", "__index__", "equal", "allclose"}
_STEPPED_IN = {"to", "cuda", "pin_memory", "is_pinned", "__get__"}


def _on_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        return _CPU if device.type == "cuda" else device
    if isinstance(device, str):
        return _CPU if device.startswith("cuda") else device
    return _CPU if type(device) is int else device


class CudaOnCpu(TorchFunctionMode):
    # Kernel wrappers check their inputs' device. While this is set, tensors report "cuda".
    disguise = False

    in_forward = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs:
            if "device" in kwargs and func is not torch.device:
                kwargs["device"] = _on_cpu(kwargs["device"])
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
        name = getattr(func, "__name__", "")
        if name in _READS_A_VALUE and self.in_forward:
            blame.last_to_read_a_value = sys._getframe(1)
        if name not in _STEPPED_IN or not args or not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs)
        if name == "to":
            return func(args[0], *map(_on_cpu, args[1:2]), *args[2:], **kwargs)
        if name == "__get__":
            disguised = self.disguise and func.__self__ in _AS_SEEN and not args[0].is_meta
            if disguised and not _is_torch(sys._getframe(1)):
                return _AS_SEEN[func.__self__]
            return func(*args, **kwargs)
        return True if name == "is_pinned" else args[0]


def _is_torch(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("torch.", "vmend."))


def install() -> None:
    # `with torch.device("cuda")` adds the device argument after our mode has run, unseen by it.
    context = torch.utils._device.DeviceContext
    wrap(context, "__init__", lambda init, self, device: init(self, _on_cpu(device)))
