"""Small cases that between them launch every kind of kernel. scripts/sanitize.py runs them under compute-sanitizer."""

from dataclasses import replace

import pytest
import torch

from humming import Linear, marlin
from humming.planner import Plan, legal_launches
from tests.kernels.test_fused import both_products, check, forced_plans
from tests.kernels.test_plans import run_forced, sample_by
from tests.support.moe_reference import (
    FORMS,
    assert_moe,
    assert_moe_gemm,
    gemm_routing,
    random_moe,
    random_routing,
    random_weights,
)
from tests.support.reference import assert_layer, assert_product, assert_weight, random_layer, to_stream

A16 = ["int4-g128", "int5-g32-zp"]
A8 = ["fp8-afp8", "int4-g128-aint8-ag128", "int3-g32-zp-aint8"]


def check_dense(device, name, m, n=200, band=2):
    """Runs each tile alone, with sliced-K, with split-K in a cluster, and with multicast."""
    k = 640
    layer, weight = random_layer(name, n, k, torch.float16, device, bias=True)
    x = torch.randn(m, k, device=device).half()

    def kind(launch):
        return launch.kernel, launch.plan.k_groups > 1, launch.plan.split > 1, launch.plan.multicast

    launches = [each for each in legal_launches(name, m, n, k, dtype=torch.float16) if m > 8 or each.plan.tokens <= 16]
    for launch in sample_by(launches, kind, name):
        run_forced(layer, launch, x, weight, band)


@pytest.mark.parametrize("m", [1, 3, 150])
@pytest.mark.parametrize("name", A16)
def test_dense_halves(gpu, name, m):
    check_dense(gpu, name, m)


def test_dense_halves_with_an_outlier(gpu):
    layer, weight = random_layer("int5-g32-zp", 200, 640, torch.float16, gpu)
    x = torch.randn(1, 640, device=gpu).half() / 64
    x[0, 300] = 30000
    for launch in legal_launches("int5-g32-zp", 1, 200, 640, dtype=torch.float16, plan=Plan(family="gemv"))[:2]:
        run_forced(layer, launch, x, weight)


@pytest.mark.parametrize("m", [3, 150])
@pytest.mark.parametrize("name", A8)
def test_dense_bytes(gpu, name, m):
    check_dense(gpu, name, m)


def test_dense_bytes_into_an_aligned_output(gpu):
    check_dense(gpu, "fp8-block-afp8-ag128", 300, n=448, band=8)


@pytest.mark.parametrize(("name", "fast"), [("int4-g128", False), ("int8-aint8", False), ("int4-g32-afp8", True)])
def test_dense_stream_k(gpu, name, fast):
    m, n, k = 300, 512, 2048
    layer, weight = random_layer(name, n, k, torch.float16, gpu)
    x = torch.randn(m, k, device=gpu).half()
    launches = legal_launches(name, m, n, k, dtype=torch.float16, plan=Plan(split=1, fast_accumulation=fast))
    wide = [each for each in launches if each.plan.tokens > 128 and each.plan.row_groups == 2]
    for launch in sample_by(wide, lambda each: (each.kernel, each.plan.stream_k > 1), name):
        run_forced(layer, launch, x, weight, band=8)


def check_fused(device, name, m, n=201, k=640, band=2, **choice):
    """A norm with a residual in place, and a norm with a gate. Each family gets each way to cut the work."""

    def kind(launch):
        plan = launch.plan
        return plan.family, plan.tokens > 128, plan.k_groups > 1, plan.split > 1, plan.multicast, plan.stream_k > 1

    for product in both_products(name, n, k, torch.float16, device):
        check(product, m, [0, *forced_plans(product, m, key=kind, **choice)], [True], band)


@pytest.mark.parametrize(("name", "m"), [("int4-g128", 1), ("int3-g32-zp", 3), ("int4-g128", 150)])
def test_dense_halves_fused(gpu, name, m):
    check_fused(gpu, name, m, keep=lambda plan: m > 8 or plan.tokens <= 16)


@pytest.mark.parametrize(("name", "m"), [("fp8-afp8", 3), ("int8-aint8", 150), ("fp8-afp8-ag128", 300)])
def test_dense_bytes_fused(gpu, name, m):
    n, band = (448, 8) if m == 300 else (201, 2)
    check_fused(gpu, name, m, n, band=band, keep=lambda plan: m > 8 or plan.tokens <= 16)


def test_dense_stream_k_fused(gpu):
    check_fused(gpu, "int4-g128", 300, 512, 2048, 8, keep=lambda plan: plan.stream_k > 1 and plan.row_groups == 2)


@pytest.mark.parametrize(("name", "k"), [("int4-g32", 77), ("int4-g32-h16", 208), ("int4-g32-aint8-atensor", 203)])
def test_passes_that_normalize(gpu, name, k):
    for product in both_products(name, 70, k, torch.float16, gpu, act_order=True):
        for m in (2, 19):
            check(product, m, norms=[True])


@pytest.mark.parametrize("name", A16 + A8)
def test_expert_tiles(gpu, name):
    layer = random_moe(name, 8, 256, 128, torch.float16, gpu, bias=True)
    launches = sample_by(legal_launches(name, 200, 256, 256, dtype=torch.float16, experts=8), lambda x: x.kernel, name)
    plans = [replace(launch.plan, weight_stages=0, x_stages=0).code for launch in launches]
    for tokens in (1, 100):  # only the second is sorted
        assert_moe(layer, layer.inputs(tokens), *random_routing(tokens, 8, 2, gpu, "skewed"), plans=plans)


@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8", "int4-g128-aint8-ag128"])
def test_the_gate_between_two_expert_products(gpu, name):
    x = torch.randn(5, 2, 384, device=gpu).half()
    code = random_layer(name, 64, 384, torch.float16, gpu)[0].layer_config.format_code
    split, interleaved = (
        torch.ops.humming.quantize_activations(rows.flatten(1), code, None, None, 1, gating)[0]
        for gating, rows in ((1, x), (2, x.mT))
    )
    assert torch.equal(split, interleaved)


def test_expert_gemv(gpu):
    layer = random_moe("int4-g128", 8, 640, 128, torch.float16, gpu, bias=True)
    for tokens in (1, 3):
        assert_moe(layer, layer.inputs(tokens), *random_routing(tokens, 8, 2, gpu), plans=[Plan(family="gemv").code])


@pytest.mark.parametrize("form", FORMS)
def test_expert_routings(gpu, form):
    """Under column orders, routes are marked and their rows staged."""
    for name in ("int4-g32", "int4-g32-aint8-atensor"):
        weights = random_weights(name, 3, 72, 160, torch.float16, gpu, act_order=True)
        assert_moe_gemm(weights, *gemm_routing(form, [5, 0, 40], gpu, top_k=2))


@pytest.mark.parametrize(
    ("name", "k"),
    [("int3-g32-zp", 77), ("nvfp4-h16", 208), ("mxfp4-afp8", 256), ("int4-g32-fzp-aint8-astatic-azp", 203)],
)
def test_passes_that_pack_unpack_and_stage(gpu, name, k):
    g_idx = torch.randperm(k) // 32 if name.startswith("int") else None
    layer, weight = random_layer(name, 70, k, torch.float16, gpu, g_idx=g_idx)
    again = Linear.from_quantized(layer.state_dict(), name, k, torch.float16)
    assert_weight(again.dequantize(), weight)
    halves = torch.ops.humming.dequantize(
        again.weight, again.weight_scale, again.layer_config.format_code, 70, k, False
    )
    assert torch.equal(halves, again.dequantize().half())
    assert_layer(again, torch.randn(19, k + 1, device=gpu).half()[:, 1:], weight)


def marlin_weight(bits, group_size, zero_point, n, k, device, groups=None):
    """B, scales and zero points as Marlin's callers make them, and the float64 weight."""
    groups = torch.arange(k, device=device) // group_size if groups is None else groups
    codes = torch.randint(2**bits, (n, k), device=device)
    count = k // group_size
    scales = ((torch.rand(count, n, device=device) + 1) * 2.0**-bits).half()
    zeros = torch.randint(2**bits, (count, n), device=device) if zero_point else torch.full_like(scales, 2**bits // 2)
    return (
        marlin.gptq_marlin_repack(to_stream(codes, bits).T.contiguous(), k, n, bits),
        marlin.marlin_permute_scales(scales, k, n, group_size),
        marlin.marlin_zero_points(zeros, count, n, bits) if zero_point else None,
        (codes - zeros.double().T[:, groups]) * scales.double().T[:, groups],
    )


@pytest.mark.parametrize(("bits", "group_size", "zero_point"), [(4, 128, False), (4, 128, True), (8, 32, False)])
def test_marlin_linear(device, bits, group_size, zero_point):
    """The calls take no plan, so the shapes lead the planner from a split to wide tiles."""
    for m, n, k in [(1, 128, 2048), (40, 192, 512), *[(300, 2048, 384), (1100, 4096, 256)] * (device == "cuda")]:
        packed, scales, zeros, weight = marlin_weight(bits, group_size, zero_point, n, k, device)
        x = torch.randn(m, k, device=device).half()
        y = marlin.gptq_marlin_gemm_v1(x, packed, scales, zeros, None, None, None, bits, m, n, k, True, zero_point)
        assert_product(y, x, weight)


@pytest.mark.parametrize("m", [2, 70])
def test_marlin_shard_of_uneven_groups(device, m):
    n, k = 128, 512
    groups = torch.randint(4, (k,), device=device).sort().values.int()
    perm = torch.randperm(k, device=device).int()
    packed, scales, _, weight = marlin_weight(4, 128, False, n, k, device, groups)
    x = torch.randn(m, k, device=device).half()
    y = marlin.gptq_marlin_gemm_v1(x, packed, scales, None, groups, perm, None, 4, m, n, k, False)
    assert_product(y, x[:, perm], weight)


@pytest.mark.parametrize(("group_size", "block_size"), [(128, 8), (128, 64), (32, 16), (32, 48)])
def test_marlin_mixture(device, group_size, block_size):
    n, k, top_k = 192, 384, 2
    packed, scales, _, weights = zip(
        *(marlin_weight(4, group_size, False, n, k, device) for _ in range(3)), strict=True
    )
    keywords, owners = gemm_routing("indexed", [3, 0, 2 * block_size + 1], device, block_size, top_k)
    x = torch.randn(len(owners) // top_k, k, device=device).half()
    routing = list(keywords.values())[:3]
    y = marlin.moe_wna16_marlin_gemm(
        *(x, None, torch.stack(packed), None, torch.stack(scales), None, None, None, *routing),
        *(torch.ones(len(x), top_k, device=device), block_size, top_k, False, marlin.scalar_types.uint4b8),
        *(len(x), n, k, False, True, False),
    )
    for expert, weight in enumerate(weights):
        routes = (owners == expert).nonzero().flatten()
        assert_product(y[routes], x[routes // top_k], weight)
