"""Random `MoE` layers with a router and a shared expert, and their float64 results."""

from dataclasses import replace
from unittest.mock import patch

import torch

from humming import Router
from tests.support import moe_reference
from tests.support.fused_reference import EPS, normalized_inputs, random_inputs, random_mlp, random_residual
from tests.support.moe_reference import (
    STATIC_KEYS,
    Estimate,
    random_moe,
)
from tests.support.router_reference import (
    assert_route,
    random_rule,
)

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = SIZES = 6, 160, 128, 2


def as_router(rule):
    settings = {name: getattr(rule, name) for name in ("bias", "renormalize", "scale", "selection_bias")}
    settings |= {name: getattr(rule, name) for name in ("groups", "top_groups", "shared_gate")}
    return Router(rule.weight, rule.top_k, scoring=["softmax", "sigmoid"][rule.scoring], **settings)


def expected_layer(layer, x, topk_weights, topk_ids, norm_weight=None, residual=None):
    """`expected_moe` after a norm, plus the Estimate of a residual."""

    def inputs(rows, weights):
        return normalized_inputs(rows, norm_weight.detach(), EPS, weights)

    with patch.object(moe_reference, "exact_inputs", moe_reference.exact_inputs if norm_weight is None else inputs):
        y = moe_reference.expected_moe(layer, x, topk_weights, topk_ids)
    if residual is None:
        return y
    return y._replace(slack=y.slack + residual.bound).plus(residual.value).rounded(layer.w2.dtype)


def with_parts(layer, mlp):
    """The reference for the experts of `layer`, followed by the parts of `mlp`."""
    size, gated = layer.w2.values.shape[2], layer.config.activation.gated
    count = mlp.w2.shape[1] // size

    def rows(tensor):
        return tensor[0].unflatten(0, (1 + gated, count, size)).transpose(0, 1).flatten(1, 2)

    def columns(tensor):
        return torch.stack(tensor[0].chunk(count, 1))

    def bias_once(bias):
        return torch.nn.functional.pad(bias, (0, 0, 0, count - 1))

    def extended(own, other, cut, cut_bias):
        tensors = {name: own.tensors[name] for name in STATIC_KEYS if name in own.tensors}
        if "bias" in own.tensors:
            bias = other.tensors.get("bias", own.tensors["bias"].new_zeros(other.values.shape[:2]))
            tensors["bias"] = torch.cat([own.tensors["bias"], cut_bias(bias)])
        reach = None if own.reach is None else torch.cat([own.reach, cut(other.reach)])
        return replace(own, tensors=tensors, values=torch.cat([own.values, cut(other.values)]), reach=reach)

    w13, w2 = extended(layer.w13, mlp.w13.weights, rows, rows), extended(layer.w2, mlp.w2.weights, columns, bias_once)
    return layer._replace(w13=w13, w2=w2)


class Case:
    """A routed layer. `shared` is None, or the shared expert's format and intermediate size."""

    def __init__(
        self, device, dtype=torch.float16, config="int4-g32", shared=None, gate=False, bias=False, sizes=SIZES, **rule
    ):
        self.device, self.dtype = device, dtype
        experts, hidden, intermediate, top_k = sizes
        self.experts = self.layer = random_moe(config, experts, hidden, intermediate, dtype, device, bias=bias)
        self.mlp = shared and random_mlp(shared[0], hidden, shared[1], dtype, device, seed=5, bias=bias)
        self.rule = random_rule(experts, hidden, top_k, dtype, device, bias, shared_gate=gate, **rule)
        self.module = self.layer.module.with_router(as_router(self.rule), shared and self.mlp.module)
        self.rule.shared_slots = self.module.shared_slots or int(gate)
        if self.module.shared_slots:
            self.layer = with_parts(self.layer, self.mlp)

    def inputs(self, tokens=9, norm=False, residual=False):
        hidden = self.module.hidden_size
        x, norm_weight = random_inputs(tokens, hidden, self.dtype, self.device, norm)
        keywords = {"norm_weight": norm_weight, "norm_eps": EPS} if norm else {}
        return x, keywords | (
            {"residual": random_residual(tokens, hidden, self.dtype, self.device)} if residual else {}
        )

    def expected(self, x, norm_weight=None, norm_eps=EPS, residual=None):
        """Each step is checked on the very output of the one before. The MLP by itself has tests of its own."""
        weights, ids, normalized = assert_route(replace(self.rule, norm_weight=norm_weight), x)
        x = x if norm_weight is None else normalized
        extra = Estimate.exact(torch.zeros_like(x) if residual is None else residual)
        if (shared := self.module.shared_expert) is not None:
            term = Estimate.exact(shared(x)).rounded(self.dtype)
            if self.rule.shared_gate:  # the gate is rounded, and then the product
                term = term.times(weights[:, -1]).rounded(self.dtype).rounded(self.dtype)
            extra = term.plus(extra.value).rounded(self.dtype)
        return expected_layer(self.layer, x, weights, ids, residual=extra)
