"""Random formats, shapes, strides, routings and forced plans, against float64.

A seed makes one layer and calls it ten times. HUMMING_FUZZ_CASES sets the number of calls, and HUMMING_FUZZ_SEED the
first seed. Each of the four groups of cases gets that many calls. Inputs and outputs lie in buffers of NaN, and so does
scratch memory on a GPU.
"""

import math
import os
import random
from collections import Counter
from functools import partial

import pytest
import torch

from humming import MoEConfig, QuantConfig
from humming.experts import repack_experts
from humming.moe import moe_gemm
from humming.planner import Plan
from tests.kernels import test_band_route
from tests.kernels.test_moe import ACTIVATIONS
from tests.kernels.test_plans import FAST_FORMATS
from tests.support.fused_reference import EPS, IDENTITY, random_inputs, random_product, random_residual
from tests.support.fuzz import AnyDraw, Draw, Fp4Draw, Guarded, with_poisoned_scratch
from tests.support.moe_reference import (
    FORMS,
    ROUTINGS,
    Estimate,
    assert_estimate,
    expected_moe,
    gemm_problem,
    gemm_routing,
    random_moe,
    random_routing,
    random_weights,
)
from tests.support.reference import (
    arch_of,
    assert_output,
    random_layer,
)
from tests.support.routed_reference import Case, expected_layer

ops = torch.ops.humming

CALLS = 10  # of a seed
FIRST_SEED = int(os.environ.get("HUMMING_FUZZ_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(int(os.environ.get("HUMMING_FUZZ_CASES", 400)) / CALLS))
SHARDS = min(len(SEEDS), 8 if len(SEEDS) < 100 else 64)


def dense(draw):
    config = draw.config()
    device = draw.device
    n, k = draw.size(2500), draw.columns(4096, config)
    g_idx = torch.randperm(k) // config.group_size if draw.act_order(config) else None
    draw.story.update(config=str(config), n=n, k=k, act_order=g_idx is not None)
    layer, weight = random_layer(
        config, n, k, draw.dtype, device, draw.layer_seed, draw.chance(0.5), g_idx, fold=draw.chance(0.9)
    )

    def run(scale, x, out, plan):
        layer.plan = plan
        layer(x, out, scale)

    for _ in range(CALLS):
        x = torch.randn(draw.size(1200), k, device=device).to(draw.dtype)
        given, scale = layer.quantize_input(x) if draw.chance(0.2) else (x, None)
        out = draw.call(partial(run, scale), given, len(x), n, draw.plan(config, len(x), n, k))
        assert_output(out.tensor, layer, x, weight)
        out.assert_nothing_written_but(slice(None))


def fused_product(draw):
    config = draw.config()
    activation = draw.choice([IDENTITY, IDENTITY, "silu", draw.choice(ACTIVATIONS)])
    rows, columns = (300, 20000) if draw.chance(0.15) else (2500, 4096)
    n, k = draw.size(rows), draw.columns(columns, config)
    act_order = draw.act_order(config)
    draw.story.update(config=str(config), activation=activation, outputs=n, k=k, act_order=act_order)
    product = random_product(
        config, n, k, draw.dtype, draw.device, activation, draw.layer_seed, draw.chance(0.5), act_order
    )

    def run(norm_weight, residual, in_place, x, out, plan):
        if residual is not None:
            residual = (out if in_place else Guarded(draw, *out.shape, out.dtype, out.device).tensor).copy_(residual)
        product(x, norm_weight, residual, plan, out=out)

    for _ in range(CALLS // 2):
        m = draw.randint(1, 4) if draw.chance(0.4) else draw.size(700)
        x, norm_weight = product.inputs(m, draw.chance(0.6))
        residual = product.residual(m) if product.activation == IDENTITY and draw.chance(0.8) else None
        expected = product.expected(x, norm_weight, residual)
        for in_place in (False, True):
            draw.story.update(norm=norm_weight is not None, residual=residual is not None, in_place=in_place)
            plan = draw.plan(product.quant, m, *product.shape)
            out = draw.call(partial(run, norm_weight, residual, in_place), x, m, n, plan)
            assert_estimate(out.tensor, expected)
            out.assert_nothing_written_but(slice(None))


def expert_product(draw):
    config = draw.config()
    device = draw.device
    experts = draw.randint(1, 6)
    n = draw.size(700)
    k = draw.columns(700, config)
    act_order = draw.act_order(config)
    draw.story.update(config=str(config), experts=experts, n=n, k=k, act_order=act_order)
    weights = random_weights(config, experts, n, k, draw.dtype, device, draw.layer_seed, draw.chance(0.5), act_order)
    layer_config, packed = repack_experts(weights.tensors, config, k, draw.dtype)

    def run(keywords, x, out, plan):
        moe_gemm(layer_config, x, out, **packed | keywords, plan=plan)

    for _ in range(2):
        form = draw.choice(FORMS)
        counts = [draw.size(300) * draw.chance(0.8) for _ in range(experts)]
        block_size = draw.choice([8, 16, 32, 48, 64, 128])
        top_k = draw.randint(1, 4)
        draw.story.update(form=form, counts=counts, block_size=block_size, top_k=top_k)
        keywords, owners = gemm_routing(
            form, counts, device, block_size, top_k, draw.choice([torch.int32, torch.int64])
        )
        route_weights = torch.randn(len(owners), device=device) if draw.chance(0.5) else None
        quantized = config.activation is not None and draw.chance(0.3)
        x, scale, expected = gemm_problem(weights, owners, keywords.get("top_k", 1), route_weights, quantized)
        routes = (owners >= 0).nonzero().flatten()
        for _ in range(CALLS // 2):
            more = {"route_weights": route_weights, "expected_routes": draw.choice([0, 1, sum(counts)])}
            plan = draw.plan(config, more["expected_routes"] or len(owners), n, k, experts)
            out = draw.call(partial(run, keywords | scale | more), x, len(owners), n, plan)
            assert_estimate(out.tensor[routes], expected)
            out.assert_nothing_written_but(routes)


def fused_layer(draw):
    w13 = draw.config()
    device = draw.device
    experts = draw.randint(1, 6)
    w2 = w13 if draw.chance(0.8) else draw.config()
    config = MoEConfig(w13, w2, "silu" if draw.chance(0.5) else draw.choice(ACTIVATIONS), draw.chance(0.2))
    hidden = draw.columns(700, w13)
    intermediate = draw.columns(400, w2)
    act_order = draw.act_order(w13, w2)
    draw.story.update(w13=str(w13), w2=str(w2), sizes=(experts, hidden, intermediate), act_order=act_order)
    layer = random_moe(
        config, experts, hidden, intermediate, draw.dtype, device, draw.layer_seed, draw.chance(0.5), act_order
    )

    def run(routing, x, out, plan):
        layer.module.plan = plan
        layer.module(x, *routing, out=out)

    for _ in range(2):
        tokens = draw.size(400)
        top_k = draw.randint(1, 5)
        kind = draw.choice(ROUTINGS)
        everyone = experts * draw.choice([1, 1, 2, 30])  # with many, a few tokens are not sorted
        draw.story.update(top_k=top_k, routing=kind, experts_of_all_ranks=everyone)
        weights, ids = random_routing(tokens, everyone, top_k, device, kind)
        expert_map = None
        if everyone > experts:
            expert_map = (torch.randperm(everyone) % (experts + 1) - 1).to(device, torch.int32)
        routing = weights, ids.long() if draw.chance(0.3) else ids, expert_map
        x = layer.inputs(tokens)
        expected = expected_moe(layer, x, *routing)
        for _ in range(CALLS // 2):
            plan = draw.plan(
                w2 if w2.activation_scale_type == "tensor" else w13, tokens * top_k, intermediate, hidden, experts
            )
            out = draw.call(partial(run, routing), x, tokens, hidden, plan)
            assert_estimate(out.tensor, expected)
            out.assert_nothing_written_but(slice(None))


def whole_layer(draw):
    """Experts with a residual, on a normalized x or on one that comes quantized."""
    config = draw.config()
    device = draw.device
    experts = draw.randint(1, 6)
    hidden = draw.columns(700, config)
    intermediate = draw.columns(400, config)
    draw.story.update(config=str(config), sizes=(experts, hidden, intermediate))
    layer = random_moe(config, experts, hidden, intermediate, draw.dtype, device, draw.layer_seed, draw.chance(0.5))
    w13 = layer.module.w13

    def run(routing, keywords, residual, in_place, x, out, plan):
        layer.module.plan = plan
        residual = (out if in_place else Guarded(draw, *out.shape, out.dtype, device).tensor).copy_(residual)
        layer.module(x, *routing, out=out, residual=residual, **keywords)

    for _ in range(CALLS // 2):
        tokens = draw.size(400)
        top_k = draw.randint(1, 5)
        routing = random_routing(tokens, experts, top_k, device)
        comes_quantized = config.activation is not None and draw.chance(0.5)
        x, norm_weight = random_inputs(tokens, hidden, draw.dtype, device, norm=not comes_quantized)
        residual = random_residual(tokens, hidden, draw.dtype, device)
        expected = expected_layer(layer, x, *routing, norm_weight, Estimate.exact(residual))
        keywords = {"norm_weight": norm_weight, "norm_eps": EPS}
        if comes_quantized:
            x, scale = ops.quantize_activations(x, w13.layer_config.format_code, w13.input_scale, w13.input_zero_point)
            keywords = {"input_scale": scale if scale.numel() else None}
        for in_place in (False, True):
            draw.story.update(top_k=top_k, in_place=in_place)
            plan = draw.plan(config, tokens * top_k, intermediate, hidden, experts)
            out = draw.call(partial(run, routing, keywords, residual, in_place), x, tokens, hidden, plan)
            assert_estimate(out.tensor, expected)
            out.assert_nothing_written_but(slice(None))


def routed_layer(draw):
    """A shared expert whose size is a multiple of the experts' may run in their launches."""
    config = draw.config()
    groups = draw.randint(1, 3)
    experts = groups * draw.randint(2, 4)
    hidden = draw.columns(700, config)
    intermediate = draw.choice([128, draw.columns(400, config)])
    sizes = experts, hidden, intermediate, draw.randint(1, experts // groups)
    shared_size = draw.choice([0, intermediate, 2 * intermediate, draw.columns(400, config)])
    rule = {"scoring": draw.randrange(2), "renormalize": draw.chance(0.5), "scale": draw.choice([1, 2.5])}
    rule |= {"selection_bias": draw.chance(0.5), "groups": groups, "top_groups": draw.randint(1, groups)}
    rule |= {"gate": shared_size > 0 and draw.chance(0.5), "bias": draw.chance(0.5)}
    draw.story.update(config=str(config), sizes=sizes, shared_size=shared_size, **rule)
    case = Case(draw.device, draw.dtype, config, (config, shared_size) if shared_size else None, sizes=sizes, **rule)

    def run(keywords, x, out, plan):
        case.module.plan = plan
        case.module(x, out=out, **keywords)

    for _ in range(CALLS):
        tokens = draw.size(400)
        x, keywords = case.inputs(tokens, norm=draw.chance(0.5), residual=draw.chance(0.5))
        draw.story.update(keywords=list(keywords))
        out = draw.call(partial(run, keywords), x, tokens, hidden, Plan())
        assert_estimate(out.tensor, case.expected(x, **keywords))
        out.assert_nothing_written_but(slice(None))


def product_in_another_mode(draw):
    """A fused product by bands, or with fast accumulation. Each has an error bound of its own."""
    if arch_of(draw.device) < 80:  # Turing has neither.
        return
    fast = draw.chance(0.5) and arch_of(draw.device) >= 89
    config = QuantConfig.parse(draw.choice(FAST_FORMATS)) if fast else draw.config()
    activation = draw.choice([IDENTITY, IDENTITY, "silu", draw.choice(ACTIVATIONS)])
    n = draw.size(2500)
    k = draw.columns(4096, config)
    draw.story.update(config=str(config), activation=activation, outputs=n, k=k)
    product = random_product(config, n, k, draw.dtype, draw.device, activation, draw.layer_seed, draw.chance(0.5))

    def run(norm_weight, residual, x, out, plan):
        product(x, norm_weight, None if residual is None else out.copy_(residual), plan, out=out)

    for _ in range(CALLS):
        m = draw.size(1200)
        x, norm_weight = product.inputs(m, draw.chance(0.3))
        residual = product.residual(m) if product.activation == IDENTITY and draw.chance(0.5) else None
        if fast:
            plan = draw.fast_plan(product.quant, m, *product.shape)
            expected = product.expected(x, norm_weight, residual, fast=True)
        else:
            plan = Plan(family="bands", log2_band_bytes=draw.choice([0, 18, 20]))
            expected = test_band_route.expected(product, x, norm_weight, residual)
        out = draw.call(partial(run, norm_weight, residual), x, m, n, plan)
        assert_estimate(out.tensor, expected)
        out.assert_nothing_written_but(slice(None))


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    "draw_type, kinds",
    [
        pytest.param(Draw, [dense, dense, expert_product, fused_layer], id="plain"),
        pytest.param(Draw, [fused_product], id="fused"),
        pytest.param(Fp4Draw, [dense, expert_product, fused_layer, fused_product], id="fp4"),
        pytest.param(AnyDraw, [whole_layer, routed_layer, product_in_another_mode], id="others"),
    ],
)
def test_random_cases(device, draw_type, kinds, shard, record_property):
    counts = Counter()
    for seed in SEEDS[shard::SHARDS]:
        draw = draw_type(seed).begin(device)
        kind = draw.choice(kinds)
        try:
            kind(draw)
        except Exception as error:
            again = f"HUMMING_FUZZ_SEED={seed} HUMMING_FUZZ_CASES={CALLS} on {device}"
            raise AssertionError(f"{again}: {error}\n{kind.__name__}, {draw.dtype}, {draw.story}") from error
        counts += draw.counts
    for name, count in counts.items():
        record_property(name, count)


@pytest.mark.parametrize("size", [100, 2**20, 2**25])
def test_scratch_memory_is_poisoned(gpu, size):
    # The second tensor lives on, so the first leaves a gap of zeros before it.
    kept = with_poisoned_scratch(lambda: [torch.zeros(size, dtype=torch.uint8, device=gpu) for _ in range(2)][1], gpu)
    assert with_poisoned_scratch(lambda: (torch.empty_like(kept) == 255).all().item(), gpu)


@pytest.mark.parametrize("seed", range(10))
def test_guard_bands_notice_a_stray_write(seed):
    out = Guarded(random.Random(seed), 3, 5, torch.float16, "cpu")
    assert out.tensor.isnan().all()
    out.tensor.zero_()
    out.assert_nothing_written_but(slice(None))
    out.buffer[out.bits.storage_offset() - 1] = 0
    with pytest.raises(AssertionError, match="outside the output"):
        out.assert_nothing_written_but(slice(None))
