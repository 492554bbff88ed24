"""The router as a function, for any float types."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from humming import _ops
from humming._autocast import is_autocast
from humming._autograd import may_be_differentiated
from humming._autograd.floats import rms_norm
from humming.dtypes import ACTIVATION_DTYPES
from humming.standard import WIDE_FLOATS

SCORINGS = ("softmax", "sigmoid")  # in the order of Scoring


class Rule(NamedTuple):
    """The operator's arguments that turn logits into experts and their weights."""

    top_k: int
    scoring: int
    renormalize: bool
    scale: float
    selection_bias: Tensor | None
    groups: int
    top_groups: int
    shared_slots: int = 0
    shared_gate: bool = False


def route(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rule: Rule,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights and the ids of each token's experts, and x after the norm, if there is one.

    The operator multiplies only if x and the weight have one 16-bit type. Otherwise torch does, in float32, so that
    neither of them is rounded.
    """
    source = x
    if weight is not None and (weight.dtype is not x.dtype or x.dtype not in ACTIVATION_DTYPES):
        x = normalize(x, norm_weight, norm_eps)
        source = _float32_logits(x, weight, bias)
        weight = None
        bias = None
        norm_weight = None
    elif norm_weight is not None and norm_weight.dtype is torch.float32:
        norm_weight = norm_weight.to(x.dtype)
    needs_grad = is_grad_enabled() and any(
        [getattr(tensor, "requires_grad", False) for tensor in (source, weight, bias, norm_weight)]
    )
    operator = _ops.route if needs_grad or may_be_differentiated() else _ops.route_no_grad
    topk_weights, topk_ids, normalized = operator(source, weight, bias, *rule, norm_weight, norm_eps)
    return topk_weights, topk_ids, x if norm_weight is None else normalized


def normalize(x: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    """The input of a product that torch computes."""
    if x.dtype not in WIDE_FLOATS:
        raise TypeError(f"the input of a router or a shared expert must have 16 or 32 bits, got {x.dtype}")
    if norm_weight is None:
        return x
    if norm_weight.shape != x.shape[-1:]:  # Torch would broadcast it.
        raise ValueError(f"norm_weight must have shape {list(x.shape[-1:])}, got {list(norm_weight.shape)}")
    if not 0 <= norm_eps <= torch.finfo(torch.float32).max:
        raise ValueError(f"norm_eps must be 0 or more, and finite in float32, got {norm_eps}")
    return rms_norm(x, norm_weight, norm_eps)


def _float32_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_autocast(x):
        with torch.autocast(x.device.type, enabled=False):
            return _float32_logits(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())
