"""Marlin's layout on a GPU: every kernel and kind of plan, graphs, memory, and weights that were only just written."""

import pytest
import torch

from humming import marlin
from humming.planner import legal_launches
from tests.kernels.test_plans import sample_by
from tests.support.marlin_reference import (
    BF16,
    F16,
    FORMATS,
    TYPE_IDS,
    assert_one_hot,
    columns_for,
    random_experts,
    random_weight,
    route_weights,
    with_dtypes,
)
from tests.support.moe_reference import gemm_routing

ops = torch.ops.humming
UNEVEN = ["int4-g32-shard", "int8-g32-shard"]


def weight_and_launches(name, m, n, k, dtype, device, bias=False):
    is_uneven = name in UNEVEN
    name = name.removesuffix("-shard")
    weight = random_weight(name, n, k, dtype, device, bias=bias, order="shard" if is_uneven else None)
    config, layout = (name[:4], "marlin-uneven") if is_uneven else (name, "marlin")
    launches = legal_launches(config, m, n, k, dtype=dtype, layout=layout)
    assert launches
    return weight, launches


def run_forced(launch, rows, n, like, run, check):
    """The output lies between guard bands, which must keep their NaN."""
    buffer = like.new_full((rows + 2, n + 4), torch.nan)
    y = buffer[1:-1, 2:-2]
    run(y, launch.plan.code)
    try:
        check(y)
        y.fill_(torch.nan)
        assert buffer.isnan().all(), "wrote outside the output"
    except AssertionError as error:
        raise AssertionError(f"{launch.plan} at M={rows}: {error}") from None


def run_dense(weight, launch, a, check):
    def run(y, plan):
        ops.marlin_linear_out(y, *weight.arguments(a), plan)

    run_forced(launch, len(a), weight.sizes[0], a, run, check)


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS + UNEVEN))
def test_every_kernel_returns_the_weight_for_one_hot_inputs(gpu, name, dtype):
    k = columns_for(name.removesuffix("-shard"), 320)
    weight, launches = weight_and_launches(name, k, 320, k, dtype, gpu)
    a = torch.eye(k, dtype=dtype, device=gpu)
    for launch in sample_by(launches, lambda launch: (launch.kernel, launch.plan.row_groups), name):
        run_dense(weight, launch, a, lambda y: assert_one_hot(y, weight))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(1, 64, 64, id="half-a-step"),
        pytest.param(13, 320, 2880, id="ragged"),
        pytest.param(70, 576, 1024, id="staged"),
        pytest.param(257, 192, 5248, id="pipelines-wrap"),
        pytest.param(1100, 9024, 256, id="many-tiles-a-block"),
    ],
)
@pytest.mark.parametrize(
    "name", ["int4-g128", "int4", "int4-g32-zp", "int8-g64", "int8-g32-fzp", "fp8", "nvfp4", "mxfp4", UNEVEN[0]]
)
def test_plans_at_the_corners_of_the_pipeline(gpu, name, m, n, k):
    dtype = BF16 if name == "mxfp4" or m in (13, 257) else F16
    k = columns_for(name, k) if name in ("int4-g128", "int8-g64") else k
    weight, launches = weight_and_launches(name, m, n, k, dtype, gpu, bias=True)
    a = torch.randn(m, k, device=gpu).to(dtype)

    def kind(launch):
        return launch.kernel, launch.plan.k_groups > 1, launch.plan.split > 1, launch.plan.multicast

    for launch in sample_by(launches, kind, f"{name} {m}"):
        run_dense(weight, launch, a, lambda y: weight.check(y, a))


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_every_expert_kernel_at_every_width(gpu, name, dtype):
    counts = [1, 0, 9, 20, 47, 63, 95, 127, 333]
    n = 192
    k = columns_for(name, 448)
    weight = random_experts(name, len(counts), n, k, dtype, gpu, bias=True)
    routing, owners = gemm_routing("indexed", counts, gpu, 160, top_k=2)
    a = torch.randn(len(owners) // 2, k, device=gpu).to(dtype)
    weights = route_weights(len(owners), gpu)
    *indexes, block_size, top_k = routing.values()

    def run(y, plan):
        rest = block_size, top_k, weight.b_q_type, n, k, weight.is_zp_float, plan
        ops.marlin_experts(y, a, *weight.passed, *indexes, weights, *rest)

    launches = legal_launches(name, 1000, n, k, dtype=dtype, experts=4, layout="marlin")
    assert launches
    for launch in sample_by(launches, lambda launch: launch.kernel, name):
        run_forced(launch, len(owners), n, a, run, lambda y: weight.check_experts(y, a, owners, weights))


@pytest.mark.parametrize("order", [None, "full", "shard"])
def test_a_graph_sees_new_inputs_and_weights(gpu, order):
    old, new = (random_weight("int4-g64", 256, 512, F16, gpu, seed, True, order) for seed in (0, 1))
    experts = random_experts("int4-g64", 3, 128, 512, F16, gpu, bias=True)
    routing, owners = gemm_routing("indexed", [5, 0, 19], gpu, 8)
    a, out = (torch.zeros(len(owners), width, dtype=F16, device=gpu) for width in (512, 128))

    def run():
        marlin.moe_wna16_marlin_gemm(*experts.expert_arguments(a, out, routing))
        return old(a)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run()
    a.normal_(), out.fill_(torch.nan)
    for name in ("b_q_weight", "b_bias", "b_scales", *["g_idx", "perm"] * bool(order)):
        getattr(old, name).copy_(getattr(new, name))
    graph.replay()
    new.check(y, a)
    experts.check_experts(out, a, owners)


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("written", ["codes", "scales", "bias"])
def test_tensors_that_the_previous_kernel_wrote_are_seen(gpu, written, m):
    """A long GEMM of ours writes the weight, since its PDL trigger lets the next kernel start before it ends."""
    weight = random_weight("int4-g128", 256, 1024, F16, gpu, bias=True)
    a = torch.randn(m, 1024, device=gpu).half()
    target = {"codes": weight.b_q_weight.view(F16), "scales": weight.b_scales, "bias": weight.b_bias[None]}[written]
    writer = random_weight("int4-g128", target.shape[1], 8192, F16, gpu)
    sources = (torch.randn(4, len(target), 8192, device=gpu) / 256).half()

    def run(between):
        results = []
        for source in sources:
            writer(source, target)
            between()
            results.append(weight(a))
        return torch.stack(results)

    expected = run(torch.cuda.synchronize)
    assert expected.isfinite().all() and not torch.equal(expected[0], expected[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


def peak_bytes(run):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    assert torch.cuda.memory_allocated() == before, "the call kept memory"
    return torch.cuda.max_memory_allocated() - before


def test_no_call_copies_the_weight(gpu):
    """Beside the output there may be a float32 workspace for 8-way split-K. The weight has 32 MiB."""
    m, n, k = 16, 4096, 16384
    b = torch.zeros(k // 16, 2 * n, dtype=torch.int32, device=gpu)
    s, a = (torch.ones(shape, dtype=F16, device=gpu) for shape in ((k // 128, n), (m, k)))
    routing, owners = gemm_routing("indexed", [m - 3], gpu, 16)
    *indexes, block_size, top_k = routing.values()
    sizes = (TYPE_IDS["int4"], m, n, k)
    limit = m * n * (2 + 8 * 4) + 2**16
    assert len(owners) == m
    assert peak_bytes(lambda: marlin.marlin_gemm(a, None, b, None, s, None, None, None, *sizes)) <= limit
    experts = a, None, b[None], None, s[None], None, None, None, *indexes, None, block_size, top_k, False, *sizes
    assert peak_bytes(lambda: marlin.moe_wna16_marlin_gemm(*experts, False, True, False)) <= limit
    words = b.view(k // 8, n)
    assert peak_bytes(lambda: marlin.gptq_marlin_repack(words, k, n, 4)) <= 4 * b.numel() + 2**26
