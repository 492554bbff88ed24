"""One expert GEMM, in its three forms, between guard bands."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming.experts import quantize_experts, repack_experts
from humming.moe import moe_gemm
from tests.kernels.test_moe import FORMATS, FORMATS_A8
from tests.support.moe_reference import FORMS, assert_moe_gemm, gemm_routing, random_weights
from tests.support.reference import DTYPES, assert_product, bfloat16_if_any, configs, families, has_fp8

COUNTS = [1, 0, 17, 130, 8, 0, 49, 300]


@pytest.mark.parametrize("name", FORMATS + FORMATS_A8)
def test_every_format_in_every_form(device, name):
    dtype = torch.float16 if len(name) % 2 else bfloat16_if_any(device)
    weights = random_weights(name, 4, 72, 288, dtype, device, bias=True)
    for form in FORMS:
        keywords, owners = gemm_routing(form, [3, 70, 0, 18], device, top_k=2)
        for quantized in {False, bool(weights.config.activation)}:
            assert_moe_gemm(weights, keywords, owners, torch.randn(len(owners), device=device), quantized)


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("block_size", [1, 8, 16, 32, 48, 64, 128, 144, 160])
def test_indexed_with_every_block_size(device, block_size, top_k):
    for name in ("int4-g128", "int8-aint8"):
        weights = random_weights(name, len(COUNTS), 136, 256, torch.float16, device)
        assert_moe_gemm(weights, *gemm_routing("indexed", COUNTS, device, block_size, top_k))


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
@pytest.mark.parametrize("form", ["contiguous", "masked"])
def test_grouped_with_any_estimate_of_the_routes(device, form, integers):
    weights = random_weights("int4-g128", len(COUNTS), 136, 256, torch.float16, device)
    keywords, owners = gemm_routing(form, COUNTS, device, integers=integers)
    for expected_routes in (0, 1, sum(COUNTS), 2**40):
        assert_moe_gemm(weights, keywords | {"expected_routes": expected_routes}, owners)


@pytest.mark.parametrize("form", FORMS)
def test_column_orders_and_no_routes(device, form):
    weights = random_weights("int4-g32-zp", 3, 64, 160, torch.float16, device, act_order="uneven")
    for counts in ([5, 40, 1], [0, 0, 0]):
        assert_moe_gemm(weights, *gemm_routing(form, counts, device, top_k=2))


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    config=configs((None, None, "int8", "float8e4m3")),
    shape=st.tuples(st.integers(1, 200), st.integers(1, 400)),
    counts=st.lists(st.integers(0, 70), min_size=1, max_size=5),
    routing=st.tuples(st.sampled_from(FORMS), st.sampled_from([8, 16, 48, 64]), st.integers(1, 4)),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 2**16),
)
def test_any_format_shape_and_routing(device, dtype, config, shape, counts, routing, options, seed):
    (form, block_size, top_k), (bias, weighted, quantized) = routing, options
    if not has_fp8(device):
        config = config.without_activation()
    weights = random_weights(config, len(counts), *shape, dtype, device, seed, bias)
    keywords, owners = gemm_routing(form, counts, device, block_size, top_k)
    route_weights = torch.randn(len(owners), device=device) if weighted else None
    assert_moe_gemm(weights, keywords, owners, route_weights, quantized and config.activation is not None)


def test_routing_that_is_out_of_range_is_skipped_or_clamped(device):
    weights = random_weights("int4-g32", 3, 64, 128, torch.float16, device)

    def run(owners, dtype=torch.int32, **keywords):
        tensors = {name: torch.tensor(v, dtype=dtype, device=device) for name, v in keywords.items() if type(v) is list}
        assert_moe_gemm(weights, keywords | tensors, torch.tensor(owners, device=device))

    run([0, 0, 1, 2, 2, 2], expert_offsets=[-5, 2, 3, 2**31 - 1])
    run([0, 0, 1, 1, 1, 1], torch.int64, expert_offsets=[-(2**40), 2, 2**32 + 3, 2**62])
    run([-1, -1, -1, -1, -1, -1], expert_offsets=[6, 4, 2, 0])
    run([0, 0, -1, -1, 2, -1], expert_counts=[2**31 - 1, -7, 1])
    run([0, 0, -1, -1, 2, 2], torch.int64, expert_counts=[2**32, 1 - 2**32, 3])

    routes = [0, -1, 6, 2**31 - 1, -(2**31), 3, 7, 9, *[1] * 8, *[2] * 8, 4, *[6] * 7]
    indexed = {"sorted_ids": routes, "expert_ids": [2, 3, -(2**31), 1], "block_size": 8}
    run([2, -1, -1, 2, 1, -1], **indexed, num_tokens_padded=[2**31 - 1])
    run([2, -1, -1, -1, -1, -1], **indexed, num_tokens_padded=[5])
    run([-1] * 6, **indexed, num_tokens_padded=[-8])


def test_any_strides_and_leading_dimensions(device):
    weights = random_weights("int4-g32", 3, 72, 96, torch.float16, device)
    config, packed = repack_experts(weights.tensors, "int4-g32", 96, torch.float16)
    x = torch.randn(96, 5, 3, device=device).half().permute(2, 1, 0)
    out = torch.full((72, 3, 5), 77.0, device=device).half().permute(1, 2, 0)
    counts = torch.tensor([5, 9, 0, 9, 2], device=device)[::2]
    assert moe_gemm(config, x, out, **packed, expert_counts=counts) is out
    for expert, count in enumerate(counts.tolist()):
        assert_product(out[expert, :count], x[expert, :count], weights.values[expert])
        assert (out[expert, count:] == 77).all()
    moe_gemm(config, x[:, :0], out[:, :0], **packed, expert_counts=counts)


def test_a_graph_replays_with_new_counts(gpu):
    weights = random_weights("int4-g128", 4, 128, 256, torch.float16, gpu)
    config, packed = repack_experts(weights.tensors, "int4-g128", 256, torch.float16)
    x = torch.randn(4, 100, 256, device=gpu).half()
    counts = torch.zeros(4, dtype=torch.int32, device=gpu)
    out = x.new_zeros(4, 100, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        moe_gemm(config, x, out, **packed, expert_counts=counts, expected_routes=8)
    for new in ([1, 0, 100, 9], [70, 3, 0, 0]):
        counts.copy_(torch.tensor(new))
        out.fill_(77)
        graph.replay()
        for expert, count in enumerate(new):
            assert_product(out[expert, :count], x[expert, :count], weights.values[expert])
            assert (out[expert, count:] == 77).all()


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


def test_more_outputs_than_32_bits_count(gpu):
    needs_memory(10)
    tokens, n = 400000, 2816
    weights = random_weights("int4-g128", 4, n, 128, torch.float16, gpu)
    config, packed = repack_experts(weights.tensors, "int4-g128", 128, torch.float16)
    x = torch.randn(tokens, 128, device=gpu).half()
    out = torch.empty(tokens, 4, n, dtype=torch.float16, device=gpu)
    routes = torch.arange(4 * tokens, dtype=torch.int32, device=gpu).view(-1, 4).T.flatten()
    routing = {"sorted_ids": routes, "expert_ids": routes[::64] % 4, "num_tokens_padded": routes[-1:] + 1}
    rows = [0, 1, 2**31 // (4 * n) + 1, 2**32 // (4 * n) + 1, tokens - 2, tokens - 1]
    for plan in families(gpu):
        out[rows] = 0
        moe_gemm(config, x, out, **packed, **routing, block_size=64, top_k=4, plan=plan)
        for expert in range(4):
            assert_product(out[rows, expert], x[rows], weights.values[expert])


def test_more_weights_than_31_bits_count(gpu):
    needs_memory(4)
    n, k = 5120, 2048
    weights = random_weights("int4-g128", 1, n, k, torch.float16, gpu)
    scales = torch.zeros_like(weights.tensors["weight_scale"]).repeat(512, 1, 1)
    scales[511] = weights.tensors["weight_scale"][0]
    tensors = {"weight": weights.tensors["weight"].expand(512, -1, -1), "weight_scale": scales}
    config, packed = repack_experts(tensors, "int4-g128", k, torch.float16)
    x = torch.randn(4, k, device=gpu).half()
    offsets = torch.tensor([0] * 512 + [4], device=gpu)
    for plan in families(gpu):
        out = moe_gemm(config, x, x.new_zeros(4, n), **packed, expert_offsets=offsets, plan=plan)
        assert_product(out, x, weights.values[0])


# ---- Errors ----


def small_call(device):
    config, packed = quantize_experts(torch.randn(2, 8, 32, device=device).half(), "int4-g32")
    x = torch.randn(6, 32, device=device).half()
    return {"config": config, "x": x, "out": x.new_zeros(6, 8), **packed}


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


INDEXED = {
    "sorted_ids": integers(*range(8)),
    "expert_ids": integers(0),
    "num_tokens_padded": integers(8),
    "block_size": 8,
}
MASKED = {"expert_counts": integers(1, 2)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "one of three routings, got 0"),
        (INDEXED | MASKED, "one of three routings, got 2"),
        (INDEXED | {"expert_ids": None}, "got None for expert_ids"),
        (INDEXED | {"block_size": 0}, "block_size must be from 1 .* got 0"),
        (INDEXED | {"block_size": 2}, r"expert_ids must be a vector of 4 to .* got shape \[1\]"),
        (INDEXED | {"sorted_ids": torch.arange(8)}, "sorted_ids must have dtype int32, got int64"),
        (INDEXED | {"num_tokens_padded": integers(8, 8)}, r"num_tokens_padded must have shape \[1\], got \[2\]"),
        (INDEXED | {"top_k": 2}, r"out must have 12 rows of 8 .* got shape \[6, 8\]"),
        (INDEXED | {"top_k": 0}, "top_k must be at least 1.* top_k = 0"),
        (INDEXED | {"top_k": 2**62}, "rows of x times top_k at most 1073741824"),
        (MASKED | {"top_k": 2}, "top_k must be 1 with .* got 2"),
        (MASKED | {"expected_routes": -1}, "expected_routes must be 0 or more, got -1"),
        (MASKED | {"x": torch.zeros(5, 32).half(), "out": torch.zeros(5, 8).half()}, "each of 2 experts, got 5"),
        (MASKED | {"x": torch.zeros(6, 33).half()}, r"x must have shape \[..., 32\], got \[6, 33\]"),
        (MASKED | {"out": torch.zeros(6, 8)}, "out must have dtype float16, got float32"),
        (MASKED | {"bias": torch.zeros(8).half()}, r"bias must have shape \[2, 8\], got \[8\]"),
        (MASKED | {"route_weights": torch.zeros(5)}, r"route_weights must have 6 values.* got shape \[5\]"),
        (MASKED | {"input_scale": torch.ones(1)}, "x_scale must be None"),
        (MASKED | {"weight": torch.zeros(1, 1, 1152).int()}, r"weight must be a stack .* got shape \[1, 1, 1152\]"),
        (MASKED | {"weight_scale": torch.zeros(1, 256).int()}, r"weight_scale must have shape \[2, 256\]"),
        ({"expert_counts": integers(1, 2, 3)}, r"expert_counts must have shape \[2\], got \[3\]"),
        ({"expert_offsets": integers(1, 2)}, r"expert_offsets must have shape \[3\], got \[2\]"),
        ({"expert_offsets": torch.zeros(3)}, "expert_offsets must have dtype int32 or int64, got float32"),
    ],
)
def test_a_bad_argument_is_named(device, change, message):
    change = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in change.items()}
    with pytest.raises(ValueError, match=message):
        moe_gemm(**small_call(device) | change)


def test_out_must_have_memory_of_its_own_and_no_gradient_is_dropped(device):
    call = small_call(device) | {"expert_counts": integers(1, 2).to(device)}
    with pytest.raises(ValueError, match="out must not overlap x"):
        moe_gemm(**call | {"out": call["x"][:, :8]})
    with pytest.raises(ValueError, match="out must not overlap itself"):
        moe_gemm(**call | {"out": call["out"][:1].expand(6, 8)})
    call["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="moe_gemm records no gradient"):
        moe_gemm(**call)
    with torch.no_grad():
        assert moe_gemm(**call)[0].any()


def test_compiles(device):
    call = small_call(device) | {"expert_counts": integers(1, 2).to(device)}
    expected = moe_gemm(**call).clone()
    torch.compiler.reset()
    out = torch.compile(moe_gemm, fullgraph=True, backend="aot_eager")(**call | {"out": torch.zeros_like(expected)})
    assert torch.equal(out, expected) and expected.any()
    config = call["config"]
    arguments = (out, call["x"], call["weight"], call["weight_scale"], None, config.format_code, 8, 32)
    torch.library.opcheck(torch.ops.humming.moe_gemm.default, arguments, {"expert_counts": call["expert_counts"]})
