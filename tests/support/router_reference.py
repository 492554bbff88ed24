"""Random routers, their rule in float64, and the error that float32 allows it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support.fused_reference import EPS
from tests.support.moe_reference import Estimate, assert_estimate


@dataclass
class Rule:
    """The arguments of the operator `route` that follow x, in their order."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    top_k: int
    scoring: int = 0
    renormalize: bool = True
    scale: float = 1.0
    selection_bias: torch.Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    shared_slots: int = 0
    shared_gate: bool = False
    norm_weight: torch.Tensor | None = None
    norm_eps: float = EPS

    def __call__(self, x):
        return torch.ops.humming.route(x, *vars(self).values())


def random_rule(experts, hidden, top_k, dtype, device, bias=False, selection_bias=False, norm=False, **others):
    """Normal inputs give logits of a few units. With a `hidden` of None there is no weight."""
    rule = Rule(None, None, top_k, **others)
    logits = experts + rule.shared_gate
    if hidden:
        rule.weight = (torch.randn(logits, hidden) * 2 / hidden**0.5).to(device, dtype)
        rule.bias = torch.randn(logits).to(device) if bias else None
        rule.norm_weight = ((0.5 + torch.rand(hidden)) * torch.randn(hidden).sign()).to(device, dtype) if norm else None
    if selection_bias:
        rule.selection_bias = (torch.randn(experts) * (0.2 if rule.scoring else 1 / experts)).to(device)
    return rule


def normalized_by(rule, x):
    return x * rule.norm_weight.double() * (x.square().mean(-1, keepdim=True) + rule.norm_eps).rsqrt()


def logits_of(rule, x):
    """From the float64 operand of the product. No sum adds more than hidden / 16 + 20 terms in turn."""
    if rule.weight is None:
        return Estimate.exact(x)
    weight = rule.weight.double()
    slack = (x.shape[-1] / 16 + 20) * 2.0**-23 * F.linear(x.abs(), weight.abs())
    logits = Estimate.exact(F.linear(x, weight))._replace(slack=slack)
    return logits if rule.bias is None else logits.plus(rule.bias.double())


def scores_of(scoring, logits):
    """An exponential loses last places in proportion to its argument, and a sum one for each term."""
    value, error = logits.value, logits.bound
    if scoring:
        scores, argument, terms = value.sigmoid(), value, 2
    else:
        scores, argument, terms = value.softmax(-1), value - value.amax(-1, keepdim=True), value.shape[-1]
        error = error + error.amax(-1, keepdim=True)
    relative = error.expm1() + (terms + 16 + 4 * argument.abs().clamp_max(128)) * 2.0**-24
    return Estimate.exact(scores)._replace(slack=scores * relative + 2.0**-126)


def split_logits(rule, logits):
    """Those of the experts, and that of the shared gate."""
    experts = logits.value.shape[-1] - rule.shared_gate
    return (Estimate(*(field[..., part] for field in logits)) for part in (slice(experts), slice(experts, None)))


def ranks_of(rule, logits):
    logits, _ = split_logits(rule, logits)
    return logits if rule.selection_bias is None else scores_of(rule.scoring, logits).plus(rule.selection_bias.double())


def group_ranks_of(rule, ranks):
    best = ranks.unflatten(-1, (rule.groups, -1)).sort(descending=True).values
    return best[..., 0] if rule.selection_bias is None else best[..., 0] + best[..., 1]


def expected_ids(rule, x):
    """For ranks that are equal or far apart. torch's sort, too, takes a NaN as the highest and two zeros as equal."""
    ranks = ranks_of(rule, logits_of(rule, x.double().cpu())).value
    groups = group_ranks_of(rule, ranks).sort(descending=True, stable=True).indices[:, : rule.top_groups]
    size = ranks.shape[1] // rule.groups
    candidates = (groups.sort().values[:, :, None] * size + torch.arange(size)).flatten(1)
    order = ranks.gather(1, candidates).sort(descending=True, stable=True).indices
    return candidates.gather(1, order[:, : rule.top_k]).int()


def assert_choice(rule, ranks, ids):
    """The ids are those of some ranks that lie within the bounds."""
    low, high = ranks.value - ranks.bound, ranks.value + ranks.bound
    assert ((ids >= 0) & (ids < low.shape[1])).all(), "an id names no expert"
    chosen = torch.zeros_like(low, dtype=torch.bool).scatter_(1, ids, True)
    assert (chosen.sum(1) == rule.top_k).all(), "an expert was chosen twice"
    ceiling = high.gather(1, ids).cummin(1).values
    assert (low.gather(1, ids) <= ceiling).all(), "the experts are not in the order of falling rank"

    group_low, group_high = (group_ranks_of(rule, end) for end in (low, high))
    surely_above = (group_low[:, None, :] > group_high[:, :, None]).sum(2)
    maybe_above = (group_high[:, None, :] >= group_low[:, :, None]).sum(2) - 1
    used = chosen.unflatten(1, (rule.groups, -1)).any(2)
    assert (used.sum(1) <= rule.top_groups).all() and (surely_above[used] < rule.top_groups).all(), "a wrong group"
    allowed = (used | (maybe_above < rule.top_groups)).repeat_interleave(low.shape[1] // rule.groups, 1)
    assert not (allowed & ~chosen & (low > ceiling[:, -1:])).any(), "a better expert was passed over"


def expected_weights(rule, logits, ids):
    """The Estimate for all slots, given the ids of the first top_k. Autograd can follow its value."""
    logits, gate = split_logits(rule, logits)
    value, _, error = (field.gather(-1, ids) for field in scores_of(rule.scoring, logits))
    if rule.renormalize:
        total, total_error = value.sum(-1, keepdim=True) + 1e-20, error.sum(-1, keepdim=True)
        value, error = value / total, (error + value / total * total_error) / (total - total_error)
    error = error + (rule.top_k + 8) * 2.0**-24 * value
    shared = scores_of(1, gate) if rule.shared_gate else Estimate.exact(torch.ones_like(value[..., :1]))
    routed = value * rule.scale, torch.zeros_like(value), error * abs(rule.scale)
    shape = (*value.shape[:-1], rule.shared_slots)
    return Estimate(*(torch.cat([a, b.expand(shape)], -1) for a, b in zip(routed, shared, strict=True)))


def assert_route(rule, x, result=None):
    """Checks every element of the three results for x [tokens, columns], and returns them."""
    result = weights, ids, normalized = result or rule(x)
    assert (weights.dtype, ids.dtype, normalized.dtype) == (torch.float32, torch.int32, x.dtype)
    assert weights.shape == ids.shape == (len(x), rule.top_k + rule.shared_slots)
    x = x.detach().double()
    if rule.norm_weight is None:
        assert normalized.shape == (0,)
    else:  # as in `normalized_inputs`. The product is then checked on the very values that were stored.
        value = normalized_by(rule, x)
        slack = (x.shape[1] / 64 + 16) * 2.0**-24 * value.abs()
        assert_estimate(normalized, Estimate.exact(value)._replace(slack=slack).rounded(normalized.dtype))
        x = normalized.detach().double()
    logits = logits_of(rule, x)
    routed, shared = ids.long().split([rule.top_k, rule.shared_slots], 1)
    assert_choice(rule, ranks_of(rule, logits), routed)
    experts = logits.value.shape[1] - rule.shared_gate
    assert (shared == experts + torch.arange(rule.shared_slots, device=x.device)).all()
    assert_estimate(weights, expected_weights(rule, logits, routed))
    return result
