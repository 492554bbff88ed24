"""What torch wants from Python for the expert operators: fake kernels, and a refusal of gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from humming._ops import check_fake_x

fused_moe = torch.ops.humming.fused_moe.default
fused_moe_no_grad = torch.ops.humming.fused_moe.no_grad
fused_moe_out = torch.ops.humming.fused_moe_out.default
moe_gemm = torch.ops.humming.moe_gemm.default


@torch.library.register_fake(fused_moe)
@torch.library.register_fake(fused_moe_no_grad)
def _fused_moe_fake(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor,
    w2_bias: Tensor | None,
    w13_format: int,
    w2_format: int,
    hidden: int,
    *others: Any,
) -> Tensor:
    return x.new_empty(x.shape, dtype=check_fake_x(x, w13, w13_format, hidden))


@torch.library.register_fake(fused_moe_out)
def _fused_moe_out_fake(out: Tensor, *arguments: Any) -> None:
    _fused_moe_fake(*arguments)


@torch.library.register_fake(moe_gemm)
def _moe_gemm_fake(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    format: int,
    n: int,
    k: int,
    *_: Any,
) -> None:
    check_fake_x(x, weight, format, k)


def _refuse_backward(ctx: Any, grad: Tensor) -> None:
    raise RuntimeError("fused_moe has no gradient; detach x and topk_weights, or run it under torch.no_grad()")


def _write_without_gradient(operator: Any, out: Tensor, *arguments: Any) -> None:
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (out, *arguments)):
        raise RuntimeError(f"{operator.name()} records no gradient, but an argument requires one; use torch.no_grad()")
    with torch._C._AutoDispatchBelowAutograd():
        operator(out, *arguments)
    torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old contents


# A model that is only being run, without no_grad, still works: the error comes when a gradient is asked for.
torch.library.register_autograd(fused_moe, _refuse_backward)

_registrations = torch.library.Library("humming", "IMPL")
_registrations.impl(fused_moe_no_grad, torch.library.fallthrough_kernel, "Autograd")
for _operator in (fused_moe_out, moe_gemm):
    _registrations.impl(_operator, partial(_write_without_gradient, _operator), "Autograd")
