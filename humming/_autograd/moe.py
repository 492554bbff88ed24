"""The backward pass of `fused_moe`. It keeps only the call's inputs, and computes the first product again."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from humming import _ops
from humming._autograd.arguments import Arguments
from humming._autograd.floats import activation_vjp, norm_gradients, rms_norm
from humming._autograd.products import times_experts
from humming.activation import Activation
from humming.config import Format

_ARGUMENTS = Arguments(_ops.fused_moe, unused=["residual"])
_TRAINABLE = ("x", "topk_weights", "norm_weight", "residual")


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _ARGUMENTS.save(ctx, inputs)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    call, needed = _ARGUMENTS.load(ctx)
    if frozen := [name for name in needed if name not in _TRAINABLE]:
        raise RuntimeError(f"fused_moe has no gradient for {', '.join(frozen)}, only for {', '.join(_TRAINABLE)}")
    if needed == ["residual"]:
        return _ARGUMENTS.in_order(ctx, {"residual": grad})
    if call.x.dtype != grad.dtype:
        raise RuntimeError(
            f"fused_moe has no gradient with an x of {call.x.dtype}; give the layer a 16-bit x, which it quantizes "
            "with a straight-through gradient"
        )
    if torch.is_grad_enabled():
        raise RuntimeError("fused_moe has no gradient of its gradient; call backward without create_graph=True")

    if not call.topk_ids.numel():
        grads = {name: torch.zeros_like(getattr(call, name)) for name in needed if name != "residual"}
        return _ARGUMENTS.in_order(ctx, grads | {"residual": grad})

    with torch._C._DisableAutocast():
        x = call.x if call.norm_weight is None else rms_norm(call.x, call.norm_weight, call.norm_eps)
        needed += ["x"] * ("norm_weight" in needed)
        grads = _gradients(call, x.reshape(-1, call.hidden), grad.reshape(-1, call.hidden), needed)
        if call.norm_weight is not None and "x" in needed:
            grads["x"], grads["norm_weight"] = norm_gradients(call.x, call.norm_weight, call.norm_eps, grads["x"])
    return _ARGUMENTS.in_order(ctx, grads | {"residual": grad})


class _Routes:
    """The routes, sorted by expert. Those without a local expert come last, and their rows hold arbitrary values."""

    def __init__(self, topk_ids: Tensor, expert_map: Tensor | None, count: int) -> None:
        ids = topk_ids.flatten()
        if expert_map is not None:
            known = ids.clamp(0, len(expert_map) - 1)
            ids = torch.where(known == ids, expert_map[known], -1)
        self.absent = (ids < 0) | (ids >= count)
        experts, self.order = ids.masked_fill(self.absent, count).int().sort(stable=True)
        every = torch.arange(count + 1, dtype=torch.int32, device=ids.device)
        self.offsets = torch.searchsorted(experts, every, out_int32=True)
        self.experts = experts.clamp_max(count - 1)
        self.tokens = self.order // topk_ids.shape[-1]
        self.places = self.order.argsort()

    def unsorted(self, rows: Tensor) -> Tensor:
        """Sorted rows [R, ...] in the order of `topk_ids`, with zeros for the absent routes."""
        return rows.index_select(0, self.places).masked_fill_(self.absent[:, None], 0)


def _gradients(call: SimpleNamespace, x: Tensor, grad: Tensor, needed: list[str]) -> dict[str, Tensor]:
    """Products have 16-bit results, as in a float model. Everything between them is float32."""
    routes = _Routes(call.topk_ids, call.expert_map, len(call.w13))
    activation = Activation.from_arguments(call.function, call.gated, call.limit, call.alpha, call.beta)
    w13 = call.w13, call.w13_scale, call.w13_format, call.intermediate << call.gated, call.hidden
    w2 = call.w2, call.w2_scale, call.w2_format, call.hidden, call.intermediate
    weights = call.topk_weights.flatten()[routes.order].float()[:, None]

    def forward(x: Tensor, weight: tuple[Any, ...], bias: Tensor | None, scale: Any, zero_point: Any) -> Tensor:
        out = x.new_empty(len(x), weight[3])
        keywords = {"expert_offsets": routes.offsets, "x_scale": scale, "x_zero_point": zero_point}
        _ops.moe_gemm(out, x, *weight[:2], bias, *weight[2:], **keywords)
        return out

    bias = None if call.weight_on_input else call.w13_bias
    up = forward(x.index_select(0, routes.tokens), w13, bias, call.x_scale, call.x_zero_point)
    inputs = up * weights if call.weight_on_input else up
    if call.weight_on_input and call.w13_bias is not None:
        inputs += call.w13_bias[routes.experts]

    grad = grad.index_select(0, routes.tokens)
    grad_hidden = times_experts(grad, routes.experts, routes.offsets, *w2)
    hidden, grad_up = activation_vjp(activation, inputs, grad_hidden if call.weight_on_input else grad_hidden * weights)
    factors = hidden, grad_hidden  # their dot product is the gradient of a route's weight
    if call.weight_on_input:
        factors = (grad_up, up)
        grad_up = (grad_up * weights).to(grad.dtype)
    elif "topk_weights" in needed and (call.w2_bias is not None or Format.decode(call.w2_format).activation):
        down = forward(hidden.to(grad.dtype), w2, call.w2_bias, call.w2_input_scale, call.w2_input_zero_point)
        factors = down.float(), grad

    grads = {}
    if "topk_weights" in needed:
        sums = routes.unsorted((factors[0] * factors[1]).sum(1, keepdim=True))
        grads["topk_weights"] = sums.view(call.topk_weights.shape).to(call.topk_weights.dtype)
    del up, inputs, hidden, grad, grad_hidden, factors  # to make room for the next bands
    if "x" in needed:
        rows = routes.unsorted(times_experts(grad_up, routes.experts, routes.offsets, *w13))
        grads["x"] = rows.view(*call.topk_ids.shape, call.hidden).sum(-2)
    return grads
