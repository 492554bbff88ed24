"""The backward pass of `route`. The choice of experts counts as a constant, and their weights are computed again."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from humming import _ops
from humming._autograd.arguments import Arguments
from humming._autograd.floats import norm_gradients, vjp

_ARGUMENTS = Arguments(_ops.route, unused=["selection_bias"])
_RENORMALIZING_EPSILON = 1e-20  # as in csrc/moe/router.h


def save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    _ARGUMENTS.save(ctx, inputs, topk_ids=outputs[1], normalized=outputs[2])


def backward(ctx: Any, grad_weights: Tensor, _: Tensor, grad_normalized: Tensor) -> tuple[Tensor | None, ...]:
    call = _ARGUMENTS.load(ctx)[0]
    if torch.is_grad_enabled():
        raise RuntimeError("route has no gradient of its gradient; call backward without create_graph=True")
    operands = {"x": call.x if call.norm_weight is None else call.normalized, "weight": call.weight, "bias": call.bias}
    operands = {name: tensor for name, tensor in operands.items() if tensor is not None}

    def weights(x: Tensor, *parameters: Tensor) -> Tensor:
        return _topk_weights(call, F.linear(x, *parameters) if parameters else x)

    with torch._C._DisableAutocast():
        grads = dict(zip(operands, vjp(weights, list(operands.values()), grad_weights)[1], strict=True))
        if call.norm_weight is not None:
            grad = grads["x"].float() + grad_normalized
            grads["x"], grads["norm_weight"] = norm_gradients(call.x, call.norm_weight, call.norm_eps, grad)
    return _ARGUMENTS.in_order(ctx, grads)


def _topk_weights(call: SimpleNamespace, logits: Tensor) -> Tensor:
    """A token has no id twice, so the backward pass of `gather` adds nothing up, and repeats its bits."""
    routed = logits[..., : logits.shape[-1] - int(call.shared_gate)]
    scores = routed.sigmoid() if call.scoring else routed.softmax(-1)
    chosen = scores.gather(-1, call.topk_ids[..., : call.top_k].long())
    if call.renormalize:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + _RENORMALIZING_EPSILON)
    shared = logits[..., -1:].sigmoid() if call.shared_gate else logits.new_ones(1)
    return torch.cat([chosen * call.scale, shared.expand(*chosen.shape[:-1], call.shared_slots)], -1)
