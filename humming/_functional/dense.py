"""The dense GEMM as a function. Decoding is bound by host time, so every line here costs for each layer and token."""

from torch import Tensor, is_grad_enabled

from humming._autograd import may_be_differentiated, write
from humming._autograd.eager import EagerGemm, suits_eager_gemm
from humming._ops import gemm, gemm_no_grad, gemm_out
from humming.config import LayerConfig


def linear(
    config: LayerConfig,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    plan: int = 0,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
) -> Tensor:
    """Computes x W^T + bias, from [..., K] to [..., N], with the packed tensors of `transform.repack`.

    `input_scale` is the static scale for a 16-bit x, or the scales of an x that already has 8 bits.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a {config.dtype} tensor of shape [..., {config.shape_k}], got {type(x).__name__}")
    needs_grad = is_grad_enabled() and (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (isinstance(input_scale, Tensor) and input_scale.requires_grad)
    )
    code, n, k = config.format_code, config.shape_n, config.shape_k
    if out is None:
        if needs_grad and suits_eager_gemm(x, bias, input_scale, config.dtype):
            return EagerGemm.apply(x, (weight, weight_scale, bias, code, n, k, plan, None, input_zero_point))
        operator = gemm if needs_grad or may_be_differentiated() else gemm_no_grad
        return operator(x, weight, weight_scale, bias, code, n, k, plan, input_scale, input_zero_point)

    if not isinstance(out, Tensor):
        raise TypeError(f"out must be None or a {config.dtype} tensor, got {type(out).__name__}")
    if needs_grad or (out.requires_grad and is_grad_enabled()):
        raise RuntimeError(
            "out= records no gradient, but x, bias or out requires one; omit out, or use torch.no_grad()"
        )
    write(gemm_out, (out, x, weight, weight_scale, bias, code, n, k, plan, input_scale, input_zero_point))
    return out
