"""Gradients of the fused calls, against float64 autograd through the decoded weights."""

import pytest
import torch
import torch.nn.functional as F

from humming import Activation
from tests.modules.test_activation import FUNCTIONS
from tests.modules.test_gradients import REFUSAL, TRANSFORMS, UNSUPPORTED
from tests.modules.test_mlp import both_layers, random_linear
from tests.support.fused_reference import EPS, IDENTITY, random_mlp, random_product
from tests.support.moe_reference import Estimate, activation_value, assert_estimate, rotate
from tests.support.reference import DTYPES, bfloat16_if_any

F16 = torch.float16


def function_gradient(product, x, norm_weight, grad):
    """The Estimate of the gradient of the sums, gate first, at the sums that the product gives in 16 bits.

    Float32 costs a few last places of each derivative's terms, which (1 + |a|) (1 + |b|) bounds within a factor of 4.
    """
    activation, dtype = product.activation, x.dtype
    if activation == IDENTITY:
        return Estimate.exact(grad)
    sums = product._replace(activation=IDENTITY)(x, norm_weight).double()
    sums = torch.cat([sums[:, 0::2], sums[:, 1::2]], 1) if activation.gated else sums
    a, b = sums.requires_grad_().chunk(2, 1) if activation.gated else (sums.requires_grad_(), torch.ones_like(sums))
    (value,) = torch.autograd.grad(activation_value(activation, a, b), sums, grad.double())
    slack = 2.0**-18 * (grad.abs() * (1 + a.abs()) * (1 + b.abs())).detach().repeat(1, 1 + activation.gated)
    return Estimate.exact(value)._replace(slack=slack).rounded(dtype)


def expected_gradients(product, x, norm_weight, grad):
    """The Estimates of the gradients of x, norm_weight and the bias, which has the gate first."""
    x, norm_weight = x.detach(), None if norm_weight is None else norm_weight.detach()
    weight, config, dtype = product.weights.values[0], product.weights.config, x.dtype
    sums = function_gradient(product, x, norm_weight, grad)
    bias = Estimate.exact(sums.value.sum(0))._replace(slack=(sums.bound + 2.0**-22 * sums.value.abs()).sum(0))

    # The weight is decoded to 16 bits, and torch may round partial sums of its product to them too.
    info = torch.finfo(dtype)
    weight_error = info.eps * (weight.abs() + info.smallest_normal)
    spread = (sums.bound**2 @ weight**2 + sums.value**2 @ weight_error**2).sqrt()
    slack = len(weight) * 2.0**-23 * sums.value.abs() @ weight.abs()
    inputs = Estimate(sums.value @ weight, spread, slack).rounded(dtype)
    if config.hadamard_block_size:
        inputs = rotate(inputs, config.hadamard_block_size).rounded(dtype)
    if norm_weight is None:
        return inputs, None, bias.rounded(dtype)

    x, factors = x.double().requires_grad_(), norm_weight.double().requires_grad_()
    scale = (x.square().mean(1, keepdim=True) + EPS).rsqrt()
    values = torch.autograd.grad(x * scale * factors, (x, factors), inputs.value)
    error, unit = inputs.bound + 2.0**-20 * inputs.value.abs(), (x * scale).abs().detach()
    weighted = error * factors.detach().abs()
    slacks = scale.detach() * (weighted + unit * (weighted * unit).mean(1, keepdim=True)), (error * unit).sum(0)
    estimates = [Estimate.exact(value)._replace(slack=slack) for value, slack in zip(values, slacks, strict=True)]
    return *(each.rounded(dtype) for each in estimates), bias.rounded(dtype)


def check_product(product, m, norm, call=None):
    x, norm_weight = product.inputs(m, norm)
    residual = product.residual(m) if product.activation == IDENTITY else None
    grad, bias = product.residual(m) / 4, product.packed["bias"]
    for leaf in (x, norm_weight, residual, bias):
        leaf is None or leaf.requires_grad_()
    (call or product)(x, norm_weight, residual).backward(grad)
    with torch.no_grad():
        bias_grad = torch.cat([bias.grad[0::2], bias.grad[1::2]]) if product.activation.gated else bias.grad
    bias.requires_grad_(False).grad = None
    expected = expected_gradients(product, x, norm_weight, grad)
    for actual, estimate in zip((x.grad, norm and norm_weight.grad, bias_grad), expected, strict=True):
        if estimate is not None:
            assert_estimate(actual, estimate)
    assert residual is None or torch.equal(residual.grad, grad)


@pytest.mark.parametrize("activation", FUNCTIONS, ids=repr)
def test_every_function(device, activation, monkeypatch):
    monkeypatch.setattr("humming._autograd.gemm._FLOAT32_COLUMNS", 16)
    product = random_product("int4-g32", 35, 96, F16, device, activation)
    for norm in (False, True):
        check_product(product, 5, norm)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["nvfp4-h16", "int3-g32-zp", "fp8-block-afp8-ag128", "int8-aint8-astatic-azp-h32", "mxfp4-amxfp4"]
)
def test_formats(device, name, dtype, monkeypatch):
    monkeypatch.setattr("humming._autograd.products.BAND_WEIGHTS", 2**13)
    for activation in (IDENTITY, Activation("silu")):
        check_product(random_product(name, 70, 288, dtype, device, activation, act_order="g32" in name), 9, True)


def test_a_compiled_backward_pass(device):
    product = random_product("int4-g32", 32, 64, F16, device, "silu")
    arguments = product.arguments(None)

    def call(x, norm_weight, residual):
        return torch.ops.humming.fused_gemm(x, *arguments[1:10], norm_weight, *arguments[11:])

    torch.compiler.reset()
    check_product(product, 5, True, torch.compile(call, fullgraph=True, backend="aot_eager"))


def test_an_mlp_is_its_two_products(device):
    layer = random_mlp("int4-g32-aint8", 96, 40, F16, device, bias=True)
    (x, norm_weight), residual, grad = layer.w13.inputs(6, True), layer.w2.residual(6), layer.w2.residual(6) / 4
    hidden = layer.w13(x, norm_weight).requires_grad_()
    layer.w2(hidden).backward(grad)
    norm_weight = norm_weight.float()
    mlp = layer.module.requires_grad_()
    leaves = [leaf.requires_grad_() for leaf in (x, norm_weight, residual)]
    y = mlp(x.view(2, 3, 96), norm_weight=norm_weight, norm_eps=EPS, residual=residual.view(2, 3, 96))
    y.backward(grad.view(2, 3, 96))
    expected = expected_gradients(layer.w13, x, norm_weight.half(), hidden.grad)
    for leaf, estimate in zip((*leaves[:2], mlp.w13.bias), expected, strict=True):
        assert_estimate(leaf.grad, estimate)
    assert_estimate(mlp.w2.bias.grad, expected_gradients(layer.w2, hidden, None, grad)[2])
    assert torch.equal(residual.grad, grad)


@pytest.mark.parametrize("name", ["x", "norm_weight", "residual"])
def test_one_input_is_enough_to_need_a_gradient(name):
    first, second, modules = both_layers("cpu")
    for m in (0, 2):
        (x, norm_weight), residual = first.inputs(m, True), second.residual(m)
        arguments = {"x": x, "norm_weight": norm_weight, "residual": residual}
        leaf = arguments[name].requires_grad_()
        for module in modules:
            (grad,) = torch.autograd.grad(module(**arguments).sum(), leaf)
            assert grad.shape == leaf.shape and grad.any() == bool(m)
            with pytest.raises(RuntimeError, match="out= records no gradient"):
                module(**arguments, out=torch.empty_like(x))


def test_autocast(device):
    first, second, modules = both_layers(device)
    (x, norm_weight), residual = first.inputs(3, True), second.residual(3)
    grad = second.residual(3) / 8

    def results(module, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, norm_weight, residual)]
        with torch.autocast(device, F16, enabled=dtype != F16):
            y = module(leaves[0], norm_weight=leaves[1], residual=leaves[2])
        return y, *(each.half() for each in torch.autograd.grad(y, leaves, grad))

    for module in modules:
        assert all(map(torch.equal, results(module, torch.float32), results(module, F16)))
        with torch.autocast(device, bfloat16_if_any(device)):
            assert module(x.float(), residual=residual.float()).dtype == bfloat16_if_any(device)
            assert module(x, torch.empty_like(x), residual=residual).dtype == F16


def test_only_inputs_are_saved():
    layer = random_mlp("int4-g32", 96, 64, F16, "cpu")
    (x, norm_weight), saved = layer.w13.inputs(3, True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer.module(x.requires_grad_(), norm_weight=norm_weight, residual=x)
    inputs = [x, norm_weight, *layer.module.buffers()]
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in inputs}


def test_the_gradient_of_a_gradient():
    """Its five or so roundings to float16 each cost 2^-11 of a value."""
    product = random_product("int4-g32", 32, 64, F16, "cpu", "silu", bias=False)
    x, norm_weight = product.inputs(1, True)

    def second_gradient(function, x):
        (first,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(first[0, 0], x)[0].double()

    def reference(x):
        a, b = F.linear(F.rms_norm(x, (64,), norm_weight.double(), EPS), product.weights.values[0]).chunk(2, 1)
        return F.silu(a) * b

    x = F.rms_norm(x, (64,))
    expected = second_gradient(reference, x.double())
    assert (second_gradient(lambda x: product(x, norm_weight), x) - expected).abs().max() < 2**-8 * expected.abs().max()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_no_transform_drops_the_gradient(transform):
    layer = random_mlp("int4-g32", 96, 64, F16, "cpu")
    x, norm_weight = layer.w13.inputs(3, True)

    def call(x):
        return layer.module(x, norm_weight=norm_weight, residual=x)

    transformed = TRANSFORMS[transform](call, x)
    actual, expected = (torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (transformed, call))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("mode", UNSUPPORTED)
def test_other_modes_are_refused(mode):
    layer, product = random_linear("int4-g32", 64, 64, "cpu")
    x = product.inputs(2)[0]
    with pytest.raises(RuntimeError, match=REFUSAL):
        UNSUPPORTED[mode](lambda residual: layer(x, residual=residual), x.clone())


def test_quantized_inputs_have_no_gradient():
    layer, product = random_linear("int8-aint8", 64, 64, "cpu")
    codes, scales = layer.quantize_input(product.inputs(2)[0])
    with pytest.raises(RuntimeError, match="have no gradient"):
        layer(codes, None, scales.requires_grad_(), residual=product.residual(2)).sum().backward()
