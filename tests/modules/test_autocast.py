"""Under autocast a layer takes any float type and returns autocast's. Outside it nothing is cast."""

import pytest
import torch

from humming import MLP
from tests.support.moe_reference import random_moe, random_routing
from tests.support.reference import random_layer, skip_if_unsupported

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
M, K = 5, 128


def linear(dtype, device):
    layer = random_layer("int4-g32", K, K, dtype, device, bias=True)[0]
    return lambda x, other: layer(x)


def experts(dtype, device):
    layer, ids = random_moe("int4-g32", 3, K, 32, dtype, device).module, random_routing(M, 3, 2, device)[1]
    return lambda x, other: layer(x, other[:, :2], ids)


def fused(dtype, device):
    layer = random_layer("int4-g32", K, K, dtype, device, bias=True)[0]
    return lambda x, other: layer(x[1:], norm_weight=other[0], residual=other[1:])


def mlp(dtype, device):
    layer = MLP.from_float(*(torch.randn(n, K, device=device).to(dtype) / 8 for n in (2 * K, K)), "int4-g32")
    return lambda x, other: layer(x, residual=other)


CALLS = [linear, fused, experts, mlp]


def results(call, tensors, grad):
    """The output, and the gradient of each of `tensors`."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = call(*leaves)
    return y, *torch.autograd.grad(y, leaves, grad[: len(y)].to(y.dtype), materialize_grads=True)


def exact_in_all_types(device):
    """Two inputs, and a gradient whose largest magnitude lies between a half and one."""
    return (torch.randint(-100, 101, (3, M, K), device=device) / 128).unbind()


@pytest.mark.parametrize("make", [linear, fused, experts])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("autocast, given", [(BF16, F32), (BF16, F16), (BF16, BF16), (F16, F32)])
def test_the_result_and_gradients_are_those_of_the_layers_own_type(device, make, dtype, autocast, given):
    skip_if_unsupported(autocast, device)
    call, (*tensors, grad) = make(dtype, device), exact_in_all_types(device)
    y, *expected = results(call, [tensor.to(dtype) for tensor in tensors], grad)
    cast = torch.autocast(device, autocast)(call)
    actual, *grads = results(cast, [tensor.to(given) for tensor in tensors], grad)
    assert actual.dtype == autocast and torch.equal(actual, y.to(autocast))
    for value, wanted in zip(grads, expected, strict=True):  # a float32 gradient may have been spared one rounding
        error = torch.finfo(dtype).eps / 2 + torch.finfo(given).eps / 2
        torch.testing.assert_close(value.float(), wanted.float(), rtol=1.01 * error, atol=2.0**-24)
    with torch.no_grad():
        assert torch.equal(cast(*(tensor.to(given) for tensor in tensors)), actual)


@pytest.mark.parametrize("make", CALLS)
@pytest.mark.parametrize("factor", [0, 2.0**-40, 2.0**30])
def test_gradients_beyond_the_range_of_float16_pass_a_float16_layer(device, make, factor):
    skip_if_unsupported(BF16, device)
    call, (*tensors, grad) = torch.autocast(device, BF16)(make(F16, device)), exact_in_all_types(device)
    expected, actual = (results(call, tensors, grad * each)[1:] for each in (1, factor))
    assert expected[0].any() and all(torch.equal(a, b * factor) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_an_mlp_takes_float32(device, dtype):
    call, (*tensors, grad) = mlp(dtype, device), exact_in_all_types(device)
    expected = results(call, [tensor.to(dtype) for tensor in tensors], grad)
    actual = results(torch.autocast(device, dtype)(call), tensors, grad)
    assert actual[0].dtype == dtype and all(torch.equal(a.to(dtype), b) for a, b in zip(actual, expected, strict=True))


def test_a_float32_bias_is_trained_and_the_compiler_agrees(device):
    skip_if_unsupported(BF16, device)
    layer, (x, _, grad) = random_layer("int4-g32", K, K, F16, device, bias=True)[0], exact_in_all_types(device)
    layer.bias.requires_grad_().data = layer.bias.data.float()
    torch.compiler.reset()
    with torch.autocast(device, BF16):
        outputs = [each(x) for each in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    assert outputs[1].dtype == BF16 and torch.equal(*outputs)
    for y in outputs:
        assert torch.equal(torch.autograd.grad(y, layer.bias, grad.bfloat16())[0], grad.sum(0))


@pytest.mark.parametrize("make", CALLS)
def test_nothing_is_cast_outside_autocast(device, make):
    with pytest.raises(ValueError, match="x must have dtype float16"):
        make(F16, device)(*exact_in_all_types(device)[:2])
