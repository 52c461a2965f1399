"""Two stand-ins for GPUs, "sim:0" and "sim:1". They compute on the CPU, and refuse to mix as CUDA's do.

`install` changes torch for the whole process, so `python -m tests.on_devices` is a process of its own.
"""

from collections import Counter

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# What makes a program wait for a GPU: reading a result, or an operation whose output's size depends on one.
_SYNCING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount")
# The copies from the CPU to a device so far, and the times that the CPU would have waited for one.
traffic = Counter()
_library = torch.library.Library("aten", "IMPL")


def _numbered(device):
    device = torch.device(device)
    return torch.device("sim", device.index or 0) if device.type == "sim" else device


def _placed(tensor, device):
    return Simulated(tensor, _numbered(device)) if torch.device(device).type == "sim" else tensor


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real, device):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, dtype=real.dtype, device=device, **layout
        )
        tensor.real_tensor = real
        return tensor

    def __repr__(self):
        return f"{self.real_tensor} on {self.device}"

    def tolist(self):
        traffic["syncs"] += 1
        return self.real_tensor.tolist()

    def data_ptr(self):
        return self.real_tensor.data_ptr()

    def untyped_storage(self):
        return self.real_tensor.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if set(types) - {cls}:
            return NotImplemented
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        indices = [x for x in args[1] if x is not None] if name in _INDEXING else []
        # A number on the CPU, or an index there, may meet a tensor on any device.
        placed = [x for x in tensors if isinstance(x, cls) or (x.ndim and not any(x is i for i in indices))]
        if name != "copy_" and len(devices := {x.device for x in placed}) > 1:
            raise RuntimeError(f"{func} got tensors on {sorted(map(str, devices))}.")
        device = kwargs.get("device") or placed[0].device
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        target = args[0].device if name == "copy_" else torch.device(device)
        traffic["copies"] += sum(
            x.is_cpu and x.numel() > 0 for x in (args[1:2] if name == "copy_" else indices)
        )
        masks = any(x.dtype == torch.bool for x in indices)
        traffic["syncs"] += name in _SYNCING or masks or target.type == "cpu"
        real_args, real_kwargs = tree_map_only(cls, lambda x: x.real_tensor, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, lambda x: _placed(x, device), result)


class _FromPython(TorchFunctionMode):
    """Torch builds a tensor from a list without the dispatcher, so that is done on the CPU first."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device}
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor):
            device = kwargs.pop("device", None)
            return func(*args, **kwargs).to(device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and not args[0].is_cpu:
            index = tuple(map(_as_index, args[1] if isinstance(args[1], tuple) else args[1:2]))
            args = (args[0], index, *(torch.as_tensor(x, dtype=args[0].dtype) for x in args[2:]))
        return func(*args, **kwargs)


def _as_index(part):
    if isinstance(part, list | tuple | range | np.ndarray):
        return torch.as_tensor(np.array(part) if len(part) else np.zeros(0, dtype=int))
    return part


def _factory(make):
    return lambda *args, dtype=None, device=None, **_: _placed(make(*args, dtype=dtype), device)


def _copy(source, target, _non_blocking=False):
    traffic["syncs" if target.is_cpu else "copies"] += bool(source.numel()) and (
        source.is_cpu or target.is_cpu
    )
    getattr(target, "real_tensor", target).copy_(getattr(source, "real_tensor", source))
    return target


def install():
    _setup_privateuseone_for_python_backend("sim")
    factories = {"empty.memory_format": torch.empty, "empty_strided": torch.empty_strided}
    factories |= dict.fromkeys(["arange", "arange.start", "arange.start_step"], torch.arange)
    for name, make in factories.items():
        _library.impl(name, _factory(make), "PrivateUse1")
    _library.impl("_copy_from", _copy, "PrivateUse1")
    torch.accelerator.empty_cache = lambda: None
    torch.autograd.set_multithreading_enabled(False)
    _FromPython().__enter__()
