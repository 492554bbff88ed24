"""A shortcut for the usual call in training: an eager `gemm` that needs no cast, and only the gradient of x.

A LoRA step is often bound by the host. The operator's kernels for autocast and autograd run in Python, and this goes
round both.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.autograd import forward_ad

from humming._autograd.products import times_weight
from humming._ops import gemm_no_grad

_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)


def suits_eager_gemm(x: Tensor, bias: Tensor | None, input_scale: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether `EagerGemm` does what the operator would, in a layer of this type. Nothing may be tracing the call."""
    if torch.compiler.is_dynamo_compiling() or type(x) is not Tensor or x.dtype is not dtype or input_scale is not None:
        return False
    if bias is not None and (bias.requires_grad or bias.dtype is not dtype):
        return False
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) is not dtype:
        return False
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return not (has_mode or is_transformed or torch._C._is_tracing())


class EagerGemm(torch.autograd.Function):
    """`others` are the arguments of `gemm` that follow x. In one tuple, autograd does not look at each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, others: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(*others[:2])
        ctx.sizes = others[3:6]
        with _ExcludeDispatchKeyGuard(_AUTOCAST):
            return gemm_no_grad(x, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return times_weight(grad, *ctx.saved_tensors, *ctx.sizes), None
