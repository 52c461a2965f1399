"""Faster kernels for a model's modules, in place only while the engine runs."""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components import NormalizationBridge
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ffnmem.model.scope import Forward
from ffnmem.model.widening import HALVES, full_precision, stored

# torch sends fp32 products to MKL, which runs at half the speed of torch's own oneDNN on AMD processors
# with AVX-512. With AVX2 alone, MKL is the faster.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles a kernel for each shape and keeps the last 1,024. So many would fragment the heap.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192", "LRU_CACHE_CAPACITY": "192"}
# Compiling costs as much as a small product, so those are padded to a multiple of 8 rows, and shapes recur.
_PADDED_ROWS, _ROW_STEP = range(9, 256), 8
# On AMD processors MKL shares a product of few rows out badly. One block of outputs a thread is up to
# twice as fast.
_SPLIT_ROWS, _SPLIT_WEIGHTS = 400 * torch.backends.mkl.is_available(), 2**18
# Half-precision weights are widened this many at a time. On a CPU they then stay in its cache.
_WIDENED_ON_CPU, _WIDENED_ON_GPU = 2**20, 2**26

_thread = threading.local()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    count = len(rows)
    if count in _PADDED_ROWS and count % _ROW_STEP:
        rows = F.pad(rows, (0, 0, 0, -count % _ROW_STEP))
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product.resize_(*x.shape[:-1], len(weight))  # A view could not be changed in place under autograd.


def _onednn_works() -> bool:
    """The call is private to torch, so each thread tries it once.

    That first call also reads the sizes of the caches, which can only be given in the environment.
    """
    if not hasattr(_thread, "works"):
        added = {name: size for name, size in _CACHE_SIZES.items() if name not in os.environ}
        x, weight = torch.arange(20.0, dtype=torch.float32, device="cpu").view(5, 4).split([2, 3])
        try:
            os.environ.update(added)
            _thread.works = torch.equal(_onednn(x, weight, weight[0, :3]), F.linear(x, weight, weight[0, :3]))
        except (AttributeError, RuntimeError, TypeError):
            _thread.works = False
        finally:
            for name in added:
                os.environ.pop(name, None)
    return _thread.works


def _dense(weight: Tensor) -> bool:
    """oneDNN is a hundred times slower on a slice of a matrix."""
    return weight.is_contiguous() or weight.T.is_contiguous()


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype in HALVES:
        product = _multiply_widened(x, weight)
        return product if bias is None else product.add_(bias)
    fits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() and _dense(weight)
    if fits and _ONEDNN and _onednn_works():
        return _onednn(x, weight, bias)
    few_rows = fits and x.numel() <= _SPLIT_ROWS * x.shape[-1] and weight.numel() >= _SPLIT_WEIGHTS
    return (_by_thread if few_rows and torch.get_num_threads() > 1 else F.linear)(x, weight, bias)


def _by_thread(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    threads, rows = min(torch.get_num_threads(), len(weight)), x.reshape(-1, x.shape[-1])
    even, product = len(weight) - len(weight) % threads, x.new_empty(*x.shape[:-1], len(weight))
    blocks = torch.bmm(rows.expand(threads, -1, -1), weight[:even].unflatten(0, (threads, -1)).mT)
    flat = product.view(len(rows), -1)
    flat[:, :even].unflatten(1, (threads, -1)).copy_(blocks.transpose(0, 1))
    if even < len(weight):
        flat[:, even:] = F.linear(rows, weight[even:])
    return product if bias is None else product.add_(bias)


def _multiply_widened(x: Tensor, weight: Tensor) -> Tensor:
    """Widen a few of the matrix's rows at a time, taking as rows whichever axis it is stored by."""
    by_output = weight.stride(1) == 1
    rows = weight if by_output else weight.T
    step = max(1, (_WIDENED_ON_CPU if x.is_cpu else _WIDENED_ON_GPU) // rows.shape[1])
    wide, product = x.new_empty(min(step, len(rows)), rows.shape[1]), x.new_zeros(*x.shape[:-1], len(weight))
    for start in range(0, len(rows), step):
        own = slice(start, start + step)
        block = wide[: len(rows) - start].copy_(rows[own])
        if by_output:
            product[..., own] = _multiply(x, block, None)
        else:
            product += _multiply(x[..., own], block.T, None)
    return product


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradient, ctx.weight.T, None), None, None


def linear(
    x: Float[Tensor, "*batch inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "*batch outputs"]:
    """`x @ weight.T + bias` on the device's fastest kernel. Gradients flow to `x` alone.

    A weight in half precision gives what its fp32 copy would.
    """
    weight, bias = stored(weight), None if bias is None else full_precision(bias)
    if x.dtype in HALVES or x.device != weight.device:
        x = full_precision(x).to(weight.device)
    return _FrozenLinear.apply(x, weight, bias) if x.requires_grad else _multiply(x, weight.detach(), bias)


def matrix(module: Any, weight: Tensor | None = None) -> Float[Tensor, "outputs inputs"]:
    """A view of a projection's weight, or of a tensor like it. GPT-2's `Conv1D` stores it transposed."""
    weight = stored(module.weight).detach() if weight is None else weight
    return weight.T if isinstance(module, Conv1D) else weight


def is_projection(module: nn.Module) -> bool:
    """Subclasses, such as quantised layers, compute something else."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def project(module: Any, x: Tensor) -> Tensor:
    return linear(x, matrix(module), None if module.bias is None else module.bias.detach())


def project_some(module: nn.Module, tokens: Int[Tensor, " kept"], x: Tensor) -> Tensor:
    """Project the given tokens and leave zeros for the others."""
    flat, tokens = x.flatten(0, -2), tokens.to(x.device)
    kept = project(module, flat[tokens])
    return kept.new_zeros(len(flat), kept.shape[-1]).index_copy_(0, tokens, kept).unflatten(0, x.shape[:-1])


def fast_forwards(modules: Iterable[Any]) -> Iterator[tuple[nn.Module, Forward]]:
    for module in modules:
        if is_projection(module):
            if not _dense(module.weight):  # the bridge cuts GPT-2's fused projection into three slices
                module.weight.data = module.weight.data.contiguous()
            yield module, partial(project, module)
        elif isinstance(module, NewGELUActivation):
            yield module, partial(F.gelu, approximate="tanh")
        elif isinstance(module, NormalizationBridge):
            yield module, partial(_own_norm, module)


def _own_norm(norm: Any, x: Tensor, **_kwargs: Any) -> Tensor:
    """The model's own fused norm, where the bridge would spell it out step by step."""
    return norm.hook_out(norm.original_component(norm.hook_in(x)))
