"""The compiled operators that read Marlin's layout, and the registration of Python functions beside them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from humming._autograd import refusing_gradient, register_backward, register_write
from humming._ops import fake_write, load_operator, register_fake

marlin_linear = load_operator("marlin_linear")
marlin_linear_no_grad = load_operator("marlin_linear", "no_grad")
marlin_linear_out = load_operator("marlin_linear_out")
marlin_experts = load_operator("marlin_experts")

Function = TypeVar("Function", bound=Callable[..., Tensor])

_library = torch.library.Library("humming", "FRAGMENT")


def operator(*, writes: str | None = None, fake: Callable[..., Tensor] | None = None) -> Callable[[Function], Function]:
    """Offers a function under `torch.ops.humming` too. A compiler traces through it, unless it has a fake kernel."""

    def register(function: Function) -> Function:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=[writes] if writes else []))
        _library.impl(name, function, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
        if fake:
            torch.library.register_fake(f"humming::{name}", fake, lib=_library)
        return function

    return register


@register_fake(marlin_linear)
@register_fake(marlin_linear_no_grad)
def _marlin_linear_fake(a: Tensor, b_q_weight: Tensor, *others: Any) -> Tensor:
    n, k = others[7:9]
    torch._check(a.dim() == 2 and a.shape[1] == k, lambda: f"a must have shape [size_m, {k}], got {list(a.shape)}")
    return a.new_empty(a.shape[0], n)


register_fake(marlin_linear_out, fake_write)
register_fake(marlin_experts, fake_write)

_backward = refusing_gradient(
    "Marlin's calls have no gradient; detach their arguments, or use humming.Linear.from_marlin"
)


class WithoutGradient(torch.autograd.Function):
    """Ties `out` to the tensors that it was computed from, so that asking for their gradients raises an error."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.mark_dirty(out)
        return out

    backward = staticmethod(_backward)  # type: ignore[assignment]


register_backward(marlin_linear, _backward, no_grad=marlin_linear_no_grad)
register_write(marlin_linear_out)
register_write(marlin_experts)
