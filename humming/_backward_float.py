"""The derivatives of what lies between the products. Torch's autograd computes them in float32."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from humming.activation import Activation


class Arguments:
    """Keeps the arguments of an operator's call for its backward pass, by name."""

    def __init__(self, operator: Any, unused: Sequence[str] = ()) -> None:
        """Those that are `unused` are not kept, so they may be freed or overwritten."""
        self.defaults = {formal.name: formal.default_value for formal in operator._schema.arguments}
        self.unused = dict.fromkeys(unused)

    def save(self, ctx: Any, inputs: Sequence[Any], **outputs: Tensor) -> None:
        given = dict(zip(self.defaults, inputs, strict=False))  # the dispatcher leaves out trailing defaults
        named = self.defaults | given | self.unused | outputs
        ctx.tensor_names = [name for name, value in named.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(named.pop(name) for name in ctx.tensor_names))
        ctx.constants = named

    def load(self, ctx: Any) -> tuple[SimpleNamespace, list[str]]:
        """What was saved, and the names of the arguments that need a gradient."""
        call = SimpleNamespace(**ctx.constants, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
        return call, [name for name, is_needed in zip(self.defaults, ctx.needs_input_grad, strict=False) if is_needed]

    def in_order(self, ctx: Any, grads: dict[str, Tensor]) -> tuple[Tensor | None, ...]:
        places = zip(self.defaults, ctx.needs_input_grad, strict=False)
        return tuple(grads.get(name) if is_needed else None for name, is_needed in places)


def vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The function's float32 value, and the gradients in the types of `inputs`. They can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    wide = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*wide)
    grads = torch.autograd.grad(output, wide, grad.float(), create_graph=create_graph)
    return output.detach(), [each.to(tensor.dtype) for each, tensor in zip(grads, inputs, strict=True)]


def activation_vjp(activation: Activation, sums: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The function's value, and the gradient of `sums`, in which gate and up columns alternate."""
    value, grads = vjp(activation, sums.unflatten(-1, (grad.shape[-1], 1 + activation.gated)).unbind(-1), grad)
    return value, torch.stack(grads, -1).flatten(-2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As the kernels have it: computed in float32, and rounded once to the type of x."""
    wide = x.float()  # torch 2.11 cannot trace its own rms_norm with a dynamic size.
    return (wide * weight.float() * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def norm_gradients(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> list[Tensor]:
    """Those of x and of the norm's weight."""
    return vjp(lambda x, weight: rms_norm(x, weight, eps), (x, weight), grad)[1]
