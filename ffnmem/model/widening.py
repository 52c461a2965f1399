"""Weights that are stored in half precision, and are widened to fp32 only as they are used."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

HALVES = (torch.bfloat16, torch.float16)
_LOOKUPS = (
    torch.ops.aten.embedding.default,
    torch.ops.aten.index.Tensor,
    torch.ops.aten.index_select.default,
)


class _Widened(Tensor):
    """A matrix that the model's own code takes for fp32. A view or a look-up doesn't widen the whole."""

    half_precision: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, weight: Tensor) -> Any:
        wide = Tensor._make_wrapper_subclass(
            cls, weight.shape, strides=weight.stride(), dtype=torch.float32, device=weight.device
        )
        wide.half_precision = weight
        return wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and (func.is_view or func in _LOOKUPS):
            found = func(args[0].half_precision.detach(), *args[1:], **kwargs or {})
            return tree_map_only(Tensor, cls, found) if func.is_view else found.float()
        args, kwargs = tree_map_only(cls, lambda wide: wide.half_precision.detach().float(), (args, kwargs))
        return func(*args, **kwargs or {})


def widened(weight: Tensor) -> Tensor:
    return weight.detach().float() if weight.ndim < 2 else _Widened(weight)


def stored(weight: Tensor) -> Tensor:
    """A matrix as it is kept in memory."""
    return weight.half_precision if type(weight) is _Widened else weight


def full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor
