"""The backward pass of `gemm` and of `fused_gemm`, whose first arguments are those of `gemm`.

The weight is frozen, and quantizing x counts as the identity. The forward pass saves only inputs.
"""

from typing import Any

import torch
from torch import Tensor

from humming import _ops
from humming._autograd.floats import activation_vjp, norm_gradients
from humming._autograd.products import times_weight
from humming.activation import Activation

QUANTIZER_REFUSAL = (
    "quantize_activations, 8-bit activations and their scales have no gradient; "
    "give the layer a 16-bit x, which it quantizes with a straight-through gradient, or detach them"
)

_X, _BIAS, _PLAN, _X_SCALE, _NORM_WEIGHT, _RESIDUAL = 0, 3, 7, 8, 10, 12  # places among the operators' arguments
_IDENTITY = Activation("identity", gated=False)
_FLOAT32_COLUMNS = 4096  # So many outputs of a function are differentiated at once, which bounds the temporaries.


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """A plain product needs only its weight. What is not saved may be freed or overwritten."""
    x, weight, weight_scale, _, *ctx.sizes = inputs[:_PLAN]
    ctx.activation = _IDENTITY
    ctx.was_quantized = x.dtype != output.dtype
    ctx.save_for_backward(None, weight, weight_scale, None, None)


def save_fused(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """A norm also needs x, and a function needs all that computes the product again."""
    x, weight, weight_scale, bias, *ctx.sizes = inputs[:_PLAN]
    ctx.plan, x_scale, x_zero_point, norm_weight, ctx.eps = inputs[_PLAN:_RESIDUAL]
    ctx.activation = Activation.from_arguments(*inputs[_RESIDUAL + 1 :])
    ctx.was_quantized = x.dtype != output.dtype
    has_function = ctx.activation != _IDENTITY
    for_function = (bias, x_scale, x_zero_point) if has_function else (None, None, None)
    needs_x = has_function or norm_weight is not None
    ctx.save_for_backward(x if needs_x else None, weight, weight_scale, norm_weight, *for_function)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # The dispatcher leaves out the last arguments if they have their defaults.
    needed = {place for place, is_needed in enumerate(ctx.needs_input_grad) if is_needed}
    if _X_SCALE in needed or (ctx.was_quantized and _X in needed):
        raise RuntimeError(QUANTIZER_REFUSAL)
    x, weight, weight_scale, norm_weight, bias, *scales = ctx.saved_tensors
    grads = {_RESIDUAL: grad}
    if ctx.activation != _IDENTITY:
        arguments = (*ctx.sizes, ctx.plan, *scales, norm_weight, ctx.eps, None)
        grad = _function_gradient(ctx.activation, _ops.fused_gemm(x, weight, weight_scale, bias, *arguments), grad)
    if _BIAS in needed:
        grads[_BIAS] = grad.reshape(-1, grad.shape[-1]).sum(0)
    if _X in needed or _NORM_WEIGHT in needed:
        grads[_X] = times_weight(grad, weight, weight_scale, *ctx.sizes)
        if norm_weight is not None:
            grads[_X], grads[_NORM_WEIGHT] = norm_gradients(x, norm_weight, ctx.eps, grads[_X])
    return tuple(grads[place] if place in needed else None for place in range(len(ctx.needs_input_grad)))


def _function_gradient(activation: Activation, product: Tensor, grad: Tensor) -> Tensor:
    bands = zip(product.split(_FLOAT32_COLUMNS << activation.gated, -1), grad.split(_FLOAT32_COLUMNS, -1), strict=True)
    return torch.cat([activation_vjp(activation, *band)[1] for band in bands], -1)
