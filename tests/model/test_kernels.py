"""Both matrix kernels are tested, whichever this processor is given."""

import os
import threading

import pytest
import torch
import torch.nn.functional as F

from ffnmem.model import kernels

NEEDS_ONEDNN = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="oneDNN is used on x86 alone"
)


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=NEEDS_ONEDNN)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch", [(1,), (3, 5), (0, 5)])
def test_products_and_gradients_equal_torchs(onednn, transposed, batch, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN", onednn)
    seeded = torch.Generator().manual_seed(0)
    x, weight, bias, upstream = (
        torch.randn(shape, generator=seeded) for shape in [(*batch, 24), (40, 24), (40,), (*batch, 40)]
    )
    if transposed:
        weight = weight.T.contiguous().T
    x.requires_grad_()
    found, expected = kernels.linear(x, weight, bias), F.linear(x, weight, bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, upstream) for y in (found, expected)))


@pytest.mark.parametrize("threads", [2, 3, 7, 64])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_is_the_same_however_its_outputs_are_shared_out(threads, transposed, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    seeded = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=seeded) for shape in [(3, 5, 24), (40, 24), (40,)])
    weight = weight.T.contiguous().T if transposed else weight
    torch.testing.assert_close(kernels._by_thread(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_half_precision_weights_give_what_their_fp32_copy_does(dtype, transposed, monkeypatch):
    monkeypatch.setattr(kernels, "_WIDENED_ON_CPU", 7 * 40)
    seeded = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=seeded) for shape in [(3, 5, 24), (40, 24), (40,)])
    weight = (weight.T.contiguous().T if transposed else weight).to(dtype)
    x.requires_grad_()
    found, expected = kernels.linear(x, weight, bias), F.linear(x, weight.float(), bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("broken", [None, lambda x, weight, bias: F.linear(x, weight)])
def test_a_torch_without_the_private_call_still_multiplies(broken, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN", True)
    monkeypatch.setattr(kernels, "_thread", threading.local())
    monkeypatch.setattr(kernels, "_onednn", broken)
    assert kernels.linear(torch.ones(1, 2), torch.ones(1, 2), torch.ones(1)).item() == 3
    assert not kernels._CACHE_SIZES.keys() & os.environ.keys()
