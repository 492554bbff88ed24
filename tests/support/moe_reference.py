"""Random experts and routings, a float64 loop over experts, and the error that the number formats allow it.

Nothing here uses the library's own encoding, decoding, rounding or activation functions.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F

import humming
from humming.experts import repack_experts
from humming.moe import moe_gemm
from tests.support.reference import (
    assert_within,
    by_column,
    families,
    fp4_rows,
    fp4_values,
    fp8_sum_error,
    input_values,
    quantize_fp4,
    quantize_inputs,
    random_tensors,
    rotated,
    rounded_inputs,
    to_stream,
    zero_point_reach,
)

ROUTINGS = ["uniform", "skewed", "one_expert", "repeated", "mostly_absent"]
FORMS = ["indexed", "contiguous", "masked"]
STATIC_KEYS = ("input_scale", "input_zero_point")


# ---- Weights ----


@dataclass
class Weights:
    """One projection of every expert. `values` is float64 [E, N, K], with all gate rows first."""

    config: humming.QuantConfig
    dtype: torch.dtype
    tensors: dict
    values: torch.Tensor
    reach: torch.Tensor | None = None  # `zero_point_reach` for each expert, under 8-bit activations

    @property
    def static(self):
        return [self.tensors.get(name) for name in STATIC_KEYS]


def from_stream(words, bits, count):
    first_bit = torch.arange(count, device=words.device) * bits
    words = F.pad(words.long() % 2**32, (0, 1))
    window = words[:, first_bit // 32] + (words[:, first_bit // 32 + 1] % 2**8 << 32)
    return (window >> first_bit % 32) % 2**bits


def join_rows(parts, bits):
    """The standard tensors of gate and up as one weight. Each keeps its own blocks and per-tensor scales."""
    joined = {}
    for name, tensor in parts[0].items():
        if name in ("g_idx", *STATIC_KEYS):
            joined[name] = tensor
        elif name == "zero_point" and not tensor.is_floating_point():
            zeros = [from_stream(part[name].T, bits, len(part["weight"])) for part in parts]
            joined[name] = to_stream(torch.cat(zeros, 1), bits).T
        else:
            joined[name] = torch.cat([part[name] for part in parts])
    return joined


def random_weights(config, experts, n, k, dtype, device, seed=0, bias=False, act_order=False, gated=False):
    """With `act_order`, every expert has its own order; with "uneven", also groups of its own lengths."""
    config = humming.QuantConfig.parse(config)
    generator = torch.Generator().manual_seed(seed)
    groups = math.ceil(k / (config.group_size or k))
    tensors, values, reach = [], [], []
    for expert in range(experts):
        g_idx = None
        if act_order == "uneven":
            g_idx = torch.randint(groups - expert % groups, (k,), generator=generator)
        elif act_order:
            g_idx = torch.randperm(k, generator=generator) // config.group_size
        first_seed = (seed * 4096 + expert) * 2
        parts = [
            random_tensors(config, n >> gated, k, dtype, device, first_seed + part, g_idx) for part in range(1 + gated)
        ]
        tensors.append(join_rows([part[0] for part in parts], config.weight.num_bits))
        values.append(torch.cat([part[1] for part in parts]))
        for part, _ in parts if config.activation and config.zero_point else []:
            shape = {"out_features": n >> gated, "in_features": k}
            reach.append(zero_point_reach(SimpleNamespace(config=config, state_dict=part.copy, **shape)))
    tensors = {
        name: first if name in STATIC_KEYS else torch.stack([expert[name] for expert in tensors])
        for name, first in tensors[0].items()
    }
    if bias:
        tensors["bias"] = torch.randn(experts, n, generator=generator).to(device, dtype)
    return Weights(config, dtype, tensors, torch.stack(values), torch.cat(reach).view(-1, n, k) if reach else None)


class Layer(NamedTuple):
    """A module, and all that the reference knows of it."""

    module: humming.MoE
    config: humming.MoEConfig
    w13: Weights
    w2: Weights

    @property
    def tensors(self):
        return {f"{name}.{key}": value for name in ("w13", "w2") for key, value in getattr(self, name).tensors.items()}

    def inputs(self, tokens):
        """Activations that give gates of a few units, whatever the hidden size."""
        hidden = self.w13.values.shape[2]
        return (torch.randn(tokens, hidden, device=self.w13.values.device) * min(12 / hidden**0.5, 2)).to(
            self.w13.dtype
        )


def random_moe(config, experts, hidden, intermediate, dtype, device, seed=0, bias=False, act_order=False):
    config = config if isinstance(config, humming.MoEConfig) else humming.MoEConfig(config)
    gated = config.activation.gated
    w13 = random_weights(
        config.w13, experts, intermediate << gated, hidden, dtype, device, 2 * seed, bias, act_order, gated
    )
    w2 = random_weights(config.w2, experts, hidden, intermediate, dtype, device, 2 * seed + 1, bias, act_order)
    layer = Layer(None, config, w13, w2)
    return layer._replace(module=humming.MoE.from_quantized(layer.tensors, config, dtype=dtype))


# ---- Routing ----


def random_routing(tokens, experts, top_k, device, kind="uniform"):
    """Router weights of both signs, and int32 ids."""
    scores = torch.rand(tokens, experts)
    if kind == "skewed":  # each expert is chosen about a third as often as the one before it
        scores = -(-scores.log()).log() - 1.1 * torch.randperm(experts)
    ids = scores.topk(min(top_k, experts)).indices[:, torch.arange(top_k) % experts]
    if kind == "one_expert":
        ids.fill_(experts - 1)
    elif kind == "repeated":
        ids = ids[:, :1].repeat(1, top_k)
    elif kind == "mostly_absent":
        ids.masked_fill_(torch.rand(ids.shape) < 0.8, -1)
    weights = (0.25 + torch.rand(ids.shape)) * (torch.rand(ids.shape) - 0.2).sign()
    return weights.to(device), ids.to(device, torch.int32)


def gemm_routing(form, counts, device, block_size=16, top_k=1, integers=torch.int32):
    """Keywords of `moe_gemm` that give expert e `counts[e]` routes, and each route's expert: -1 where it has none."""
    experts = len(counts)
    counts = torch.tensor(counts)
    owners = torch.arange(experts).repeat_interleave(counts)
    if form == "contiguous":
        keywords = {"expert_offsets": (F.pad(counts.cumsum(0), (1, 0)) + 3).to(device, integers)}
        return keywords, F.pad(owners, (3, 5), value=-1).to(device)
    if form == "masked":
        used = torch.arange(int(counts.max()) + 3) < counts[:, None]
        owners = torch.where(used, torch.arange(experts)[:, None], -1).flatten()
        return {"expert_counts": counts.to(device, integers)}, owners.to(device)

    # Two more blocks name the absent routes: one under expert -1, and one past the used length.
    owners = F.pad(owners, (0, top_k + 2 + -(len(owners) + 2) % top_k), value=-1)
    owners = owners[torch.randperm(len(owners))]
    lists = [(expert, (owners == expert).nonzero().flatten()) for expert in (-1, *range(experts))]
    lists.append((0, lists[0][1]))
    padded = [F.pad(routes, (0, -len(routes) % block_size), value=len(owners)) for _, routes in lists]
    blocks = [
        torch.full((len(routes) // block_size,), expert) for (expert, _), routes in zip(lists, padded, strict=True)
    ]
    tensors = {
        "sorted_ids": torch.cat(padded),
        "expert_ids": torch.cat(blocks),
        "num_tokens_padded": torch.tensor([sum(map(len, padded[:-1]))]),
    }
    keywords = {name: tensor.to(device, torch.int32) for name, tensor in tensors.items()}
    return keywords | {"block_size": block_size, "top_k": top_k}, owners.to(device)


# ---- The reference ----


class Estimate(NamedTuple):
    """Float64 values, and what may separate a correct result from them.

    `spread` is the root of the summed squared bounds of errors that are independent. By Hoeffding's inequality their
    sum passes 8 times that with probability under 10^-13. `slack` bounds all other errors.
    """

    value: torch.Tensor
    spread: torch.Tensor
    slack: torch.Tensor

    @staticmethod
    def exact(values):
        values = values.double()
        return Estimate(values, torch.zeros_like(values), torch.zeros_like(values))

    @staticmethod
    def between(low, high):
        return Estimate((low + high) / 2, torch.zeros_like(low), (high - low) / 2)

    @property
    def bound(self):
        return 8 * self.spread + self.slack

    def rounding(self, dtype):
        info = torch.finfo(dtype)
        return info.eps / 2 * (self.value.abs() + self.bound + info.smallest_normal)

    def rounded(self, dtype):
        return self._replace(slack=self.slack + self.rounding(dtype))

    def times(self, factors):
        """By a float32 for each row."""
        factors = factors.double()[:, None]
        slack = self.slack + 2.0**-23 * self.value.abs()
        return Estimate(self.value * factors, self.spread * factors.abs(), slack * factors.abs())

    def plus(self, bias):
        return self._replace(value=self.value + bias, slack=self.slack + 2.0**-23 * (self.value.abs() + bias.abs()))


def rotate(x, size):
    matrix = x.value.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)

    def times(values, matrix):
        return (values.unflatten(1, (-1, size)) @ matrix).flatten(1)

    matrix /= size**0.5
    slack = x.slack + (math.log2(size) + 2) * 2.0**-24 * x.value.abs()
    return Estimate(times(x.value, matrix), times(x.spread**2, matrix**2).sqrt(), times(slack, matrix.abs()))


def exact_inputs(x, weights):
    """What tensor cores get of a 16-bit x."""
    config = weights.config
    if not config.activation:
        return Estimate.exact(rotated(x, config).to(x.dtype))
    return Estimate.exact(rounded_inputs(x, config, *weights.static))


def uncertain_fp4(x, config, static_scale):
    """`uncertain_inputs` for 4 bits, after the rotation. No group scale lies between two adjacent bytes."""
    small, large = ((x.value.abs() + sign * x.bound).clamp_min(0) for sign in (-1, 1))
    scales = [quantize_fp4(end, config, static_scale)[2] for end in (small, large)]
    low, high = quantize_fp4(small, config, scales[1])[1], quantize_fp4(large, config, scales[0])[1]
    apart = high - low > 1
    ends = []
    for own, other in ((low, high), (high, low)):
        nonzero = own.clamp_min(apart & (config.fp4_activation == "nvfp4"))
        for sign, scale in itertools.product((-1, 1), scales):
            codes = quantize_fp4(x.value + sign * x.bound, config, scale, nonzero)[0]
            for factors in itertools.product((own, torch.where(apart, other, own)), scales):
                ends.append(fp4_values(codes, *factors, config))
    return Estimate.between(torch.stack(ends).amin(0), torch.stack(ends).amax(0))


def uncertain_inputs(x, weights):
    """The same for an Estimate that is yet to be rounded to 16 bits.

    Rounding is monotonic, so a code lies between those at the ends of its value's and its scale's ranges.
    """
    config, dtype, (_, zero_point) = weights.config, weights.dtype, weights.static
    if config.activation and not x.spread.any():  # most of these roundings are certain, which keeps codes certain
        x = Estimate.between(*((x.value + sign * x.slack).to(dtype).double() for sign in (-1, 1)))
    else:
        x = x._replace(spread=torch.hypot(x.spread, x.rounding(dtype)))
    if config.hadamard_block_size:
        x = rotate(x, config.hadamard_block_size)
        if not config.activation:
            x = x._replace(spread=torch.hypot(x.spread, x.rounding(dtype)))
    if not config.activation:
        return x

    unrotated = replace(config, hadamard_block_size=None)
    if config.fp4_activation:
        return uncertain_fp4(x, unrotated, weights.static[0])
    given = replace(
        unrotated, activation_group_size=None, activation_scale_type="static", activation_power_of_two=False
    )
    magnitudes = [(x.value.abs() + sign * x.bound).clamp_min(0) for sign in (-1, 1)]
    scales = [
        by_column(quantize_inputs(end, unrotated, *weights.static)[1], config, end.shape[1]) for end in magnitudes
    ]
    ends = [
        input_values(quantize_inputs(x.value + sign * x.bound, given, scale, zero_point)[0], given, other, zero_point)
        for sign in (-1, 1)
        for scale in scales
        for other in ([scale] if config.activation_power_of_two else scales)  # nothing lies between two powers
    ]
    return Estimate.between(torch.stack(ends).amin(0), torch.stack(ends).amax(0))


def sum_error(x, weights, expert):
    """The error bound of one expert's GEMM with x [M, K], as in `assert_product` and `assert_quantized_product`."""
    config = weights.config
    weight = weights.values[expert]
    k = x.shape[1]
    if not config.activation:
        return (k / 16 + 4) * 2.0**-23 * F.linear(x.abs(), weight.abs())
    x_offset = math.prod(weights.static).abs() if config.activation_zero_point else 0
    reach = weights.reach[expert] if config.zero_point else 0
    error = (min(k, 128) + k / 8 + 8) * 2.0**-24 * F.linear(x.abs() + 2 * x_offset, weight.abs() + 2 * reach)
    if x.is_cuda and "float8" in str(config.activation):
        order = weights.tensors["g_idx"][expert].argsort(stable=True) if "g_idx" in weights.tensors else slice(None)
        for pair in [(x.abs(), reach)] * 2 if config.float_zero_point else [(x, weight)]:
            error += fp8_sum_error(*(values[:, order] for values in pair), math.gcd(config.group_size or 0, 32))
    return error


def multiply(x, weights, owners):
    """Row i of x times expert `owners[i]`, before the bias. Weights round as `assert_product` says.

    They have random signs, so errors of x also add up as independent ones.
    """
    config = weights.config
    u = torch.finfo(weights.dtype).eps / 2
    result = Estimate.exact(x.value.new_zeros(len(owners), weights.values.shape[1]))
    for expert in owners.unique().tolist():
        rows = (owners == expert).nonzero().flatten()
        weight = weights.values[expert].T
        value, spread, slack = (field[rows] for field in x)
        variance = spread**2 @ weight**2
        if not config.activation:
            weight_error = weight.abs() * ((1 + u) ** (1 + config.float_zero_point) - 1)
            if weights.dtype == torch.float16:
                weight_error += 2.0**-15 * weight.abs().amax(0)
            variance += value**2 @ weight_error**2
        slack = torch.minimum(slack @ weight.abs(), 8 * (slack**2 @ weight**2).sqrt()) + sum_error(
            value, weights, expert
        )
        for field, values in zip(result, (value @ weight, variance.sqrt(), slack), strict=True):
            field[rows] = values
    return result


def with_bias(y, weights, owners):
    return y.plus(weights.tensors["bias"][owners].double()) if "bias" in weights.tensors else y


def activation_value(activation, a, b):
    limit, alpha, beta = activation.limit, activation.alpha, activation.beta
    if activation.function == "clamped_silu":
        a = a.clamp_max(limit)
        return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + beta)
    if activation.function == "capped_silu":
        return F.silu(a).clamp_max(limit) * b.clamp(-limit, limit)
    if activation.function == "situ":
        return alpha * torch.tanh(a / alpha) * torch.sigmoid(a) * (beta * torch.tanh(b / beta) if beta else b)
    functions = {
        "identity": torch.clone,
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
        "relu2": lambda a: F.relu(a) ** 2,
    }
    return functions[activation.function](a) * b


@cache
def lowest_gate(activation):
    """SiLU and GELU are not monotonic. This is the gate at which they turn."""
    gates = torch.linspace(-8, 0, 2**16, dtype=torch.float64, device="cpu")
    return gates[activation_value(activation, gates, torch.ones_like(gates)).abs().argmax()].item()


def activate(activation, x):
    """Errors pass through by how far the function moves within their ranges.

    Evaluating it in float32 costs a few last places of the result, and of a * b where 1 + erf(a) cancels.
    """
    if not activation.gated:
        x = Estimate(*(torch.cat(pair, 1) for pair in zip(x, Estimate.exact(torch.ones_like(x.value)), strict=True)))
    a, b = x.value.chunk(2, 1)
    value = activation_value(activation, a, b)

    def change(error):
        da, db = error.chunk(2, 1)
        gates = torch.stack([a - da, a + da, (a - da).clamp_min(lowest_gate(activation)).minimum(a + da)])
        extremes = activation_value(activation, gates[:, None], torch.stack([b - db, b + db]))
        return (extremes - value).abs().amax((0, 1))

    evaluation = 2.0**-21 * (4 * value.abs() + a.abs() * (b.abs() + abs(activation.beta or 0)))
    spread = change(x.bound) / 8 if x.spread.any() else torch.zeros_like(value)
    return Estimate(value, spread, change(x.slack) + evaluation)


def expected_moe(layer, x, topk_weights, topk_ids, expert_map=None):
    """Takes [tokens, H] and [tokens, top_k]. A dynamic scale per tensor covers the rows that are in use."""
    ids = topk_ids.flatten().long()
    top_k = topk_ids.shape[1]
    if expert_map is not None:
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), expert_map[ids.clamp(0, len(expert_map) - 1)], -1)
    routes = ((ids >= 0) & (ids < len(layer.w2.values))).nonzero().flatten()
    owners = ids[routes].long()
    tokens = routes // top_k
    weights = topk_weights.flatten()[routes].float()
    on_input = layer.config.weight_on_input

    up = multiply(exact_inputs(x[tokens], layer.w13), layer.w13, owners)
    up = with_bias(up.times(weights) if on_input else up, layer.w13, owners)
    hidden = uncertain_inputs(activate(layer.config.activation, up), layer.w2)
    down = with_bias(multiply(hidden, layer.w2, owners), layer.w2, owners)
    terms = (down if on_input else down.times(weights)).rounded(layer.w2.dtype)

    # A token may have one expert twice, so its terms' errors are not independent.
    terms = terms._replace(slack=terms.slack + top_k * 2.0**-24 * (terms.value.abs() + terms.bound))
    total = Estimate(*(field.new_zeros(len(topk_ids), field.shape[1]).index_add_(0, tokens, field) for field in terms))
    return total.rounded(layer.w2.dtype)


def assert_estimate(y, expected):
    assert_within(y.detach(), expected.value, expected.bound)


def assert_moe(layer, x, topk_weights, topk_ids, expert_map=None, plans=None):
    """Runs the layer under each plan: by default the planner's own, and each kernel family of the device."""
    expected = expected_moe(layer, x, topk_weights, topk_ids, expert_map)
    for layer.module.plan in plans or {0, *families(x.device)}:
        y = layer.module(x, topk_weights, topk_ids, expert_map)
        assert y.dtype == x.dtype and y.device == x.device
        assert_estimate(y, expected)
    layer.module.plan = 0


def gemm_problem(weights, owners, top_k=1, route_weights=None, quantized=False):
    """x, any keyword for its scales, and the expected rows of the routes in use. Rows of x that are not hold NaN."""
    routes = (owners >= 0).nonzero().flatten()
    scale = {}
    x = torch.randn(len(owners) // top_k, weights.values.shape[2], device=owners.device).to(weights.dtype)
    unused = (owners.view(-1, top_k) < 0).all(1, keepdim=True)
    if quantized and weights.config.fp4_activation:
        inputs = exact_inputs(x[routes // top_k], weights)
        codes, scale_bytes, scales = quantize_fp4(x, weights.config, weights.static[0])
        x = fp4_rows(codes, scale_bytes, weights.config).masked_fill(unused, 255)
        if weights.config.fp4_activation == "nvfp4" and not weights.config.activation_scale_type:
            scale["input_scale"] = scales.masked_fill(unused, math.nan)
    elif quantized:
        x, scales = quantize_inputs(x, weights.config, *weights.static)
        inputs = Estimate.exact(input_values(x, weights.config, scales, weights.static[1])[routes // top_k])
        scale["input_scale"] = scales if weights.config.activation_scale_type else scales.masked_fill(unused, math.nan)
    else:
        x = x.masked_fill(unused, math.nan)
        inputs = exact_inputs(x[routes // top_k], weights)
    expected = with_bias(multiply(inputs, weights, owners[routes]), weights, owners[routes])
    expected = expected if route_weights is None else expected.times(route_weights[routes])
    return x, scale, expected.rounded(weights.dtype)


def assert_moe_gemm(weights, keywords, owners, route_weights=None, quantized=False, plans=None):
    """Runs a routing of `gemm_routing` between guard bands."""
    (_, n, k) = weights.values.shape
    device = owners.device
    routes = (owners >= 0).nonzero().flatten()
    config, packed = repack_experts(weights.tensors, weights.config, k, weights.dtype)
    x, scale, expected = gemm_problem(weights, owners, keywords.get("top_k", 1), route_weights, quantized)
    packed |= scale
    for plan in plans or {0, *families(device)}:
        band = torch.full((len(owners) + 4, n + 16), 77.0, dtype=weights.dtype, device=device)
        out = band[2:-2, 8:-8]
        moe_gemm(config, x, out, **packed, **keywords, route_weights=route_weights, plan=plan)
        assert_estimate(out[routes], expected)
        out[routes] = 77
        assert (band == 77).all(), "a row that no expert has, or a guard band, was written"


def read_back(module):
    """The Layer of any module, from the weights that it reports."""
    config = module.config
    weights = []
    for name, values in zip(("w13", "w2"), module.dequantize(), strict=True):
        weights.append(
            Weights(getattr(config, name), module.dtype, getattr(module, name).state_dict(), values.double())
        )
    return Layer(module, config, *weights)
