"""The GEMM with a norm before it, and an activation function or a residual after it, as a function."""

import torch
from torch import Tensor, float32, is_grad_enabled

from humming._autocast import narrowed
from humming._autograd import may_be_differentiated, write
from humming._ops import fused_gemm, fused_gemm_no_grad, fused_gemm_out
from humming.config import LayerConfig


def check_fused(dtype: torch.dtype, out: object, norm_weight: object, norm_eps: object, residual: object) -> None:
    """Checks the Python types. The operators check the rest."""
    for name, tensor in (("out", out), ("norm_weight", norm_weight), ("residual", residual)):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be None or a {dtype} tensor, got {type(tensor).__name__}")
    if not isinstance(norm_eps, (float, int)):
        raise TypeError(f"norm_eps must be a number, got {norm_eps!r}")


def fused_linear(
    config: LayerConfig,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    plan: int = 0,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | None = None,
    function: tuple[int, bool, float, float, float] | tuple[()] = (),
) -> Tensor:
    """Computes residual + f(rms_norm(x) * norm_weight W^T + bias). `function` is the `Activation.arguments` of f.

    The other arguments are those of `linear`. `out` may be `residual`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a {config.dtype} tensor of shape [..., {config.shape_k}], got {type(x).__name__}")
    check_fused(config.dtype, out, norm_weight, norm_eps, residual)
    if norm_weight is not None and norm_weight.dtype is float32:  # as in a float32 model
        norm_weight = narrowed(norm_weight, config.dtype, out)

    needs_grad = is_grad_enabled() and any(
        [getattr(tensor, "requires_grad", False) for tensor in (x, bias, input_scale, norm_weight, residual, out)]
    )
    code, n, k = config.format_code, config.shape_n, config.shape_k
    product = (x, weight, weight_scale, bias, code, n, k, plan, input_scale, input_zero_point)
    arguments = (*product, norm_weight, norm_eps, residual, *function)
    if out is None:
        return (fused_gemm if needs_grad or may_be_differentiated() else fused_gemm_no_grad)(*arguments)
    if needs_grad:
        raise RuntimeError(
            "out= records no gradient, but x, bias, norm_weight, residual or out requires one; "
            "omit out, or use torch.no_grad()"
        )
    write(fused_gemm_out, (out, *arguments))
    return out
