"""The backward pass decodes a bounded band of a weight at a time, and every band lands in its place."""

import pytest
import torch

from humming import _ops
from humming._autograd import products
from tests.support.reference import assert_product, random_layer

N, K = 72, 600


@pytest.fixture
def decoded(monkeypatch):
    """Makes a band two k-blocks, and lists the sizes of what is decoded."""
    sizes, dequantize = [], _ops.dequantize_band

    def counted(*arguments):
        sizes.append((result := dequantize(*arguments))[0].numel())
        return result

    monkeypatch.setattr(products, "BAND_WEIGHTS", 2 * N * 128)
    monkeypatch.setattr(_ops, "dequantize_band", counted)
    return sizes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name, act_order",
    [("int4-g128", False), ("int3-g32-zp", True), ("int8-g256", False), ("nvfp4", False), ("int8-aint8", False)],
)
def test_a_dense_gradient_is_right_in_bands(device, decoded, name, act_order, dtype):
    layer, weight = random_layer(name, N, K, dtype, device, g_idx=torch.randperm(K) // 32 if act_order else None)
    x, grad = (torch.randn(2, 3, width, device=device).to(dtype) for width in (K, N))
    layer(x.requires_grad_()).backward(grad)
    assert_product(x.grad, grad, weight.T)
    assert len(decoded) >= 3 and max(decoded) <= 2 * N * 128
