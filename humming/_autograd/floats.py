"""The derivatives of what lies between the products. Torch's autograd computes them in float32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from humming.activation import Activation


def vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The function's float32 value, and the gradients in the types of `inputs`. They can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    wide = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*wide)
    grads = torch.autograd.grad(output, wide, grad.float(), create_graph=create_graph)
    return output.detach(), [each.to(tensor.dtype) for each, tensor in zip(grads, inputs, strict=True)]


def activation_vjp(activation: Activation, product: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The function's value, and the gradient of `product`, in which gate and up columns alternate."""
    value, grads = vjp(activation, product.unflatten(-1, (grad.shape[-1], 1 + activation.gated)).unbind(-1), grad)
    return value, torch.stack(grads, -1).flatten(-2)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As the kernels have it: computed in float32, and rounded once to the type of x."""
    wide = x.float()  # torch 2.11 cannot trace its own rms_norm with a dynamic size.
    return (wide * weight.float() * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def norm_gradients(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> list[Tensor]:
    """Those of x and of the norm's weight."""
    return vjp(lambda x, weight: rms_norm(x, weight, eps), (x, weight), grad)[1]
