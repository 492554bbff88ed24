"""The gradient of `fused_gemm`. The forward pass saves only inputs, and the backward pass computes the rest again."""

from typing import Any

import torch
from torch import Tensor

from humming import _ops
from humming._autograd import _quantizer_backward, register_backward, register_write
from humming._backward_float import activation_vjp, norm_gradients
from humming._backward_gemm import times_weight
from humming.activation import Activation

_X, _BIAS, _X_SCALE, _NORM_WEIGHT, _RESIDUAL = 0, 3, 8, 10, 12  # places among the operator's arguments
_IDENTITY = Activation("identity", gated=False)
_FLOAT32_COLUMNS = 4096  # So many outputs of a function are differentiated at once, which bounds the temporaries.


def _function_gradient(activation: Activation, sums: Tensor, grad: Tensor) -> Tensor:
    bands = zip(sums.split(_FLOAT32_COLUMNS << activation.gated, -1), grad.split(_FLOAT32_COLUMNS, -1), strict=True)
    return torch.cat([activation_vjp(activation, *band)[1] for band in bands], -1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, bias, *ctx.sizes, ctx.plan, x_scale, x_zero_point, norm_weight, ctx.eps = inputs[
        :_RESIDUAL
    ]
    ctx.activation = Activation.from_arguments(*inputs[_RESIDUAL + 1 :])
    ctx.was_quantized = x.dtype != output.dtype
    # What is not saved may be freed or overwritten.
    has_function = ctx.activation != _IDENTITY
    for_function = (bias, x_scale, x_zero_point) if has_function else (None, None, None)
    needs_x = has_function or norm_weight is not None
    ctx.save_for_backward(x if needs_x else None, weight, weight_scale, norm_weight, *for_function)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen. Quantizing x counts as the identity."""
    needed = ctx.needs_input_grad
    if needed[_X_SCALE] or (ctx.was_quantized and needed[_X]):
        _quantizer_backward(ctx)
    x, weight, weight_scale, norm_weight, bias, *scales = ctx.saved_tensors
    grads = {_RESIDUAL: grad}
    if ctx.activation != _IDENTITY:
        sums = _ops.fused_gemm(x, weight, weight_scale, bias, *ctx.sizes, ctx.plan, *scales, norm_weight, ctx.eps, None)
        grad = _function_gradient(ctx.activation, sums, grad)
    if needed[_BIAS]:
        grads[_BIAS] = grad.reshape(-1, grad.shape[-1]).sum(0)
    if needed[_X] or needed[_NORM_WEIGHT]:
        grads[_X] = times_weight(grad, weight, weight_scale, *ctx.sizes)
        if norm_weight is not None:
            grads[_X], grads[_NORM_WEIGHT] = norm_gradients(x, norm_weight, ctx.eps, grads[_X])
    return tuple(grads[place] if is_needed else None for place, is_needed in enumerate(needed))


register_backward(_ops.fused_gemm, _backward, _save, no_grad=_ops.fused_gemm_no_grad)
register_write(_ops.fused_gemm_out)
