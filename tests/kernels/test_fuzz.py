"""Random formats, shapes, strides, routings and forced plans, against float64.

A seed makes one layer and calls it ten times. HUMMING_FUZZ_CASES sets the number of calls, and HUMMING_FUZZ_SEED the
first seed. `fused_gemm` gets as many calls again, and so do 4-bit activations. Inputs and outputs lie in
buffers of NaN, and so does scratch memory on a GPU.
"""

import math
import os
import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from humming import MoEConfig, QuantConfig
from humming.experts import repack_experts
from humming.moe import moe_gemm
from humming.planner import Plan, legal_launches
from tests.kernels.test_moe import ACTIVATIONS
from tests.kernels.test_plans import BYTE_FORMATS, FORMATS
from tests.support.fused_reference import IDENTITY, random_product
from tests.support.moe_reference import (
    FORMS,
    ROUTINGS,
    assert_estimate,
    expected_moe,
    gemm_problem,
    gemm_routing,
    random_moe,
    random_routing,
    random_weights,
)
from tests.support.reference import (
    INPUT_DTYPES,
    assert_output,
    bfloat16_if_any,
    choose_config,
    missing_type,
    random_layer,
)

CALLS = 10  # of a seed
FIRST_SEED = int(os.environ.get("HUMMING_FUZZ_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + math.ceil(int(os.environ.get("HUMMING_FUZZ_CASES", 400)) / CALLS))
SHARDS = min(len(SEEDS), 8 if len(SEEDS) < 100 else 64)
GUARD = 256  # elements before and after a tensor


@cache
def own_stream():
    return torch.cuda.Stream(priority=-1)  # streams come from pools, and no other test uses this one


def with_poisoned_scratch(call, device):
    """torch keeps memory apart by stream. This stream has only these blocks, whose bytes of 255 are NaN in any type."""
    if device == "cpu":
        return call()
    own_stream().wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(own_stream()):
            blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in [2**20] * 6 + [2**27]]
            del blocks
            return call()
    finally:
        torch.cuda.current_stream().wait_stream(own_stream())


class Guarded:
    """A matrix with random strides, in a buffer whose bits are all ones."""

    def __init__(self, rng, rows, columns, dtype, device):
        aligned = -(-columns // 16) * 16 + 16 * rng.randrange(3)
        offset, strides = rng.choice(
            [
                *[(0, (columns, 1))] * 3,
                *[(0, (aligned, 1))] * 3,
                (rng.randrange(16), (columns + rng.randrange(9), 1)),
                (1, (aligned, 1)),
                (0, (1, rows + rng.randrange(3))),
                (0, (2 * columns, 2)),
            ]
        )
        size = 2 * GUARD + offset + rows * strides[0] + columns * strides[1]
        self.buffer = torch.full((size,), -1, dtype=torch.int8 if dtype.itemsize == 1 else torch.int16, device=device)
        self.bits = self.buffer.as_strided((rows, columns), strides, GUARD + offset)
        self.tensor = self.bits.view(dtype)

    def assert_nothing_written_but(self, rows):
        self.bits[rows] = -1
        assert (self.buffer == -1).all(), "wrote outside the output"


class Draw(random.Random):
    """The choices of one seed. `story` has those that a failure should show."""

    def begin(self, device):
        self.device = device
        self.story = {}
        self.counts = Counter()
        self.dtype = self.choice([torch.float16, bfloat16_if_any(device)])
        self.layer_seed = self.randrange(2**16)
        torch.manual_seed(self.layer_seed)
        return self

    def chance(self, probability):
        return self.random() < probability

    def size(self, most):
        """Of any order of magnitude, and often at the edge of a tile. The CPU gets small ones."""
        most = most if self.device == "cuda" else min(most, 300)
        size = round(most ** self.random() if self.chance(0.5) else 1 + (most - 1) * self.random() ** 2)
        unit = self.choice([1, 1, 8, 64, 128])
        return max(1, -(-size // unit) * unit + self.choice([0, 0, 0, 0, 1, -1]))

    def columns(self, most, config):
        k = self.size(most)
        return k + -k % (config.hadamard_block_size or 1)

    def config(self):
        while True:
            if self.chance(0.5):
                config = QuantConfig.parse(self.choice(FORMATS[:8] + BYTE_FORMATS if self.chance(0.6) else FORMATS))
            else:
                config = choose_config(self.choice, [None] * 3 + list(INPUT_DTYPES), [None] * 9 + [2, 16, 128])
            if not missing_type(self.dtype, self.device, config):
                return config

    def act_order(self, *configs):
        has_input_groups = any(each.activation_group_size or each.fp4_activation for each in configs)
        return self.chance(0.15) and all(each.group_size for each in configs) and not has_input_groups

    def plan(self, config, m, n, k, experts=0):
        """Mostly a legal plan, with every kernel as likely as any other; else the planner's own choice."""
        if self.chance(0.15):
            return Plan(batch_invariant=self.chance(0.5) and config.activation_scale_type != "tensor")
        cuts = {"k_groups": self.choice([1, 1, 1, 2, 3, 4]), "split": self.choice([1, 1, 1, 1, 2, 3, 4, 5, 7, 8])}
        stages = self.choice([0, 0, 2, 3])
        requests = [Plan(residency=self.choice([1, 1, 2, 3]), weight_stages=stages, x_stages=stages, **cuts)]
        gpu = None if self.device == "cuda" else "H200"
        for request in requests * (not experts) + [Plan(k_groups=1, split=1, residency=0 if experts else 1)]:
            found = legal_launches(config, max(m, 1), n, k, dtype=self.dtype, gpu=gpu, experts=experts, plan=request)
            if found:
                break
        kernel = self.choice(sorted({launch.kernel for launch in found}))
        plan = self.choice([launch.plan for launch in found if launch.kernel == kernel])
        return replace(plan, weight_stages=request.weight_stages, x_stages=request.x_stages)

    def call(self, function, x, rows, n, plan):
        """Runs `function(x, out, plan)` on a copy of x, and returns the Guarded output."""
        source, out = Guarded(self, *x.shape, x.dtype, x.device), Guarded(self, rows, n, self.dtype, x.device)
        source.bits.copy_(x.view(source.bits.dtype))
        self.story.update(x=(x.dtype, *x.shape), strides=(source.bits.stride(), out.bits.stride()), plan=repr(plan))
        try:
            with_poisoned_scratch(partial(function, source.tensor, out.tensor, plan.code), self.device)
            self.counts["random cases under a forced plan"] += bool(plan.family) and self.device == "cuda"
        except ValueError as error:
            # Plans are listed for a typical weight. This one, or the other projection, may need more room.
            if not plan.family or "no legal plan agrees" not in str(error):
                raise
            with_poisoned_scratch(partial(function, source.tensor, out.tensor, 0), self.device)
        self.counts[f"random cases on {self.device}"] += 1
        return out


class Fp4Draw(Draw):
    def config(self):
        return choose_config(self.choice, ["fp4"], [None] * 4 + [2, 16, 128])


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


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    "draw_type, kinds",
    [
        pytest.param(Draw, [dense, dense, expert_product, fused_layer], id="plain"),
        pytest.param(Draw, [fused_product], id="fused"),
        pytest.param(Fp4Draw, [dense, expert_product, fused_layer, fused_product], id="fp4"),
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
    with_poisoned_scratch(lambda: torch.zeros(size, dtype=torch.uint8, device=gpu), gpu)
    assert with_poisoned_scratch(lambda: (torch.empty(size, dtype=torch.uint8, device=gpu) == 255).all().item(), gpu)


@pytest.mark.parametrize("seed", range(10))
def test_guard_bands_notice_a_stray_write(seed):
    out = Guarded(random.Random(seed), 3, 5, torch.float16, "cpu")
    assert out.tensor.isnan().all()
    out.tensor.zero_()
    out.assert_nothing_written_but(slice(None))
    out.buffer[out.bits.storage_offset() - 1] = 0
    with pytest.raises(AssertionError, match="outside the output"):
        out.assert_nothing_written_but(slice(None))
