"""Random fused products and MLPs, their float64 results, and the error that the number formats allow them."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch

import humming
from humming.experts import repack_experts
from tests.support.moe_reference import (
    STATIC_KEYS,
    Estimate,
    Weights,
    activate,
    assert_estimate,
    exact_inputs,
    multiply,
    random_weights,
    uncertain_inputs,
    with_bias,
)
from tests.support.reference import fp8_sum_error, operand_rounding_error

IDENTITY = humming.Activation("identity", gated=False)
EPS = 0.01  # large enough to show beside the smallest rows of `random_inputs`


def dense_tensors(weights):
    return {name: tensor if name in STATIC_KEYS else tensor[0] for name, tensor in weights.tensors.items()}


def random_inputs(m, k, dtype, device, norm=False):
    """x and any norm weight, which give sums of a few units. Before a norm, rows have very different sizes."""
    x, size = torch.randn(m, k, device=device), min(12 / k**0.5, 2)
    if not norm:
        return (x * size).to(dtype), None
    x *= torch.exp2(8 * torch.rand(m, 1, device=device) - 4)
    signs = torch.randn(k, device=device).sign()
    return x.to(dtype), (size * (0.5 + torch.rand(k, device=device)) * signs).to(dtype)


def random_residual(m, n, dtype, device):
    return (4 * torch.randn(m, n, device=device)).to(dtype)


def normalized_inputs(x, norm_weight, eps, weights):
    """What tensor cores get of rms_norm(x) * norm_weight, which is computed in float32.

    No thread adds more than k / 32 squares in turn, and the root halves their error. 16 more roundings cover the sum
    over threads, the approximate division and root, and two products. 16-bit activations may then be rounded.
    """
    x = x.double()
    value = x * norm_weight.double() * (x.square().mean(1, keepdim=True) + eps).rsqrt()
    estimate = Estimate.exact(value)._replace(slack=(x.shape[1] / 64 + 16) * 2.0**-24 * value.abs())
    return uncertain_inputs(estimate, replace(weights, dtype=torch.float32) if weights.config.activation else weights)


def fast_accumulation_error(x, weights):
    """As in `assert_output`."""
    weight = weights.values[0]
    error = fp8_sum_error(x, weight, interval=128 * math.ceil(x.shape[1] / 128))
    if weights.config.weight.is_floating_point_type:
        return error
    shape = {"out_features": len(weight), "in_features": x.shape[1]}
    layer = SimpleNamespace(config=weights.config, state_dict=dense_tensors(weights).copy, **shape)
    return error * (1 + 2.0**-4) + operand_rounding_error(layer, x, weight)


def expected_fused(weights, x, activation=IDENTITY, norm_weight=None, eps=EPS, residual=None, fast=False):
    """The Estimate of residual + f(linear(rms_norm(x) * norm_weight) + bias) for x [M, K], with one last rounding."""
    x = x.detach()
    inputs = (
        exact_inputs(x, weights) if norm_weight is None else normalized_inputs(x, norm_weight.detach(), eps, weights)
    )
    owners = torch.zeros(len(x), dtype=torch.long, device=x.device)
    y = multiply(inputs, weights, owners)
    if fast and x.is_cuda:
        y = y._replace(slack=y.slack + fast_accumulation_error(inputs.value, weights))
    y = with_bias(y, weights, owners)
    y = y if activation == IDENTITY else activate(activation, y)
    return (y if residual is None else y.plus(residual.detach().double())).rounded(weights.dtype)


class Product(NamedTuple):
    """A packed weight with its function, for calls of the operators. `quant` is the format that the planner sees."""

    weights: Weights
    activation: humming.Activation
    quant: humming.QuantConfig
    format_code: int
    packed: dict

    @property
    def shape(self):
        return tuple(self.weights.values.shape[1:])

    @property
    def outputs(self):
        return self.shape[0] >> self.activation.gated

    def inputs(self, m, norm=False):
        return random_inputs(m, self.shape[1], self.weights.dtype, self.weights.values.device, norm)

    def residual(self, m):
        return random_residual(m, self.outputs, self.weights.dtype, self.weights.values.device)

    def arguments(self, x, norm_weight=None, residual=None, plan=0, eps=EPS, x_scale=None):
        packed = self.packed
        return (
            *(x, packed["weight"], packed["weight_scale"], packed.get("bias"), self.format_code, *self.shape, plan),
            *(packed.get("input_scale") if x_scale is None else x_scale, packed.get("input_zero_point")),
            *(norm_weight, eps, residual, *self.activation.arguments),
        )

    def __call__(self, *arguments, out=None, **keywords):
        if out is None:
            return torch.ops.humming.fused_gemm(*self.arguments(*arguments, **keywords))
        torch.ops.humming.fused_gemm_out(out, *self.arguments(*arguments, **keywords))
        return out

    def expected(self, x, norm_weight=None, residual=None, eps=EPS, fast=False):
        return expected_fused(self.weights, x, self.activation, norm_weight, eps, residual, fast)


def as_product(weights, activation=IDENTITY):
    n, k = weights.values.shape[1:]
    if not activation.gated:
        config, packed = humming.transform.repack(dense_tensors(weights), weights.config, n, k, weights.dtype)
        return Product(weights, activation, config.quant, config.format_code, packed)
    config, packed = repack_experts(weights.tensors, weights.config, k, weights.dtype, gated=True)
    packed = dense_tensors(SimpleNamespace(tensors=packed))
    return Product(weights, activation, config.expert(0).quant, config.format_code, packed)


def random_product(config, outputs, k, dtype, device, activation=IDENTITY, seed=0, bias=True, act_order=False):
    """A gated product has two rows for each output."""
    activation = humming.Activation.parse(activation)
    gated = activation.gated
    return as_product(
        random_weights(config, 1, outputs << gated, k, dtype, device, seed, bias, act_order, gated), activation
    )


class Layer(NamedTuple):
    """An MLP, and all that the reference knows of it."""

    module: humming.MLP
    w13: Product
    w2: Product

    @property
    def tensors(self):
        parts = {"w13": self.w13.weights, "w2": self.w2.weights}
        return {f"{name}.{key}": value for name, part in parts.items() for key, value in dense_tensors(part).items()}


def random_mlp(config, hidden, intermediate, dtype, device, seed=0, bias=False, act_order=False):
    config = config if isinstance(config, humming.MoEConfig) else humming.MoEConfig(config)
    w13 = random_product(config.w13, intermediate, hidden, dtype, device, config.activation, 2 * seed, bias, act_order)
    w2 = random_product(config.w2, hidden, intermediate, dtype, device, IDENTITY, 2 * seed + 1, bias, act_order)
    layer = Layer(None, w13, w2)
    return layer._replace(module=humming.MLP.from_quantized(layer.tensors, config, dtype=dtype))


def assert_mlp(y, layer, x, norm_weight=None, residual=None, eps=EPS, plan=0):
    """Checks each product by itself, the second on the very output of the first. That keeps the bounds tight."""
    fast = layer.module.fast_accumulation
    hidden = layer.w13(x.detach(), None if norm_weight is None else norm_weight.detach(), plan=plan, eps=eps)
    assert_estimate(hidden, layer.w13.expected(x, norm_weight, eps=eps, fast=fast))
    assert y.dtype == x.dtype and y.device == x.device
    assert_estimate(y, layer.w2.expected(hidden, residual=residual, fast=fast))
