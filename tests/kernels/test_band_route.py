"""The route of Blackwell's data center GPUs, which multiplies decoded bands with torch. A plan forces it anywhere."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import humming
from humming import _ops, _planner
from humming.planner import GPUS, Gpu, Plan, format_code
from tests.modules.test_activation import FUNCTIONS
from tests.support.fused_reference import EPS, IDENTITY, normalized_inputs, random_product
from tests.support.moe_reference import activate, assert_estimate, exact_inputs, multiply, with_bias
from tests.support.reference import (
    DTYPES,
    FP4_FORMATS,
    arch_of,
    assert_product,
    configs,
    random_layer,
    random_tensors,
)

F16, BF16 = torch.float16, torch.bfloat16
ACTIVATIONS = (None, None, "int8", "float8e4m3", "float8e5m2", "fp4")
BANDS = Plan(family="bands")
SMALL_BANDS = replace(BANDS, log2_band_bytes=12)  # 64 rows at a time, and 16 tokens


@pytest.fixture
def device(device):
    if arch_of(device) < 80:
        pytest.skip("bands need compute capability 8.0")
    return device


def expected(product, x, norm_weight, residual):
    """As `expected_fused`. Under 8-bit activations, an operand that is no bare code is rounded to bfloat16."""
    weights, config = product.weights, product.weights.config
    inputs = exact_inputs(x, weights) if norm_weight is None else normalized_inputs(x, norm_weight, EPS, weights)
    owners = torch.zeros(len(x), dtype=torch.long, device=x.device)
    y = multiply(inputs, weights, owners)
    if config.activation:
        roundings = bool(config.group_size or config.float_zero_point) + bool(config.activation_group_size)
        roundings *= not config.fp4_activation
        sizes = (inputs.value.abs() + inputs.bound).square() @ weights.values[0].square().T
        y = y._replace(spread=torch.hypot(y.spread, sizes.sqrt() * ((1 + 2.0**-8) ** roundings - 1)))
        if x.is_cuda:  # 16-bit tensor cores truncate their accumulator, as in `assert_product`
            y = y._replace(
                slack=y.slack + x.shape[1] / 16 * 2.0**-23 * (inputs.value.abs() @ weights.values[0].abs().T)
            )
    y = with_bias(y, weights, owners)
    y = y if product.activation == IDENTITY else activate(product.activation, y)
    return (y if residual is None else y.plus(residual.double())).rounded(weights.dtype)


def check(product, m, plan=SMALL_BANDS, norm=False, residual=None, margin=8):
    """`residual` is None, "apart" or "in place". The input and the output lie between margins of NaN."""
    values, norm_weight = product.inputs(m, norm)
    x = values.new_full((m, values.shape[1] + 2 * margin), torch.nan)[:, margin:-margin].copy_(values)
    buffer = x.new_full((m + 2, product.outputs + 2 * margin), torch.nan)
    y = buffer[1:-1, margin:-margin]
    added = product.residual(m) if residual else None
    product(x, norm_weight, y.copy_(added) if residual == "in place" else added, plan.code, out=y)
    assert_estimate(y, expected(product, values, norm_weight, added))
    assert buffer.isnan().sum() == buffer.numel() - y.numel(), "wrote outside the output"


def torch_products(function):
    """The names of torch's products that a call reaches."""
    with torch.autograd.profiler_legacy.profile() as profile:
        function()
    products = ("aten::linear", "aten::mm", "aten::_scaled_mm")
    return [event.name for event in profile.function_events if event.name in products]


# ---- The product ----


@settings(max_examples=60)
@given(
    config=configs(ACTIVATIONS, (None, None, 16)),
    dtype=st.sampled_from([F16, BF16]),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 150), st.integers(1, 300)),
    flags=st.tuples(*[st.booleans()] * 3),
    ending=st.sampled_from([None, "apart", "in place", "silu"]),
    margin=st.sampled_from([8, 3]),
)
def test_any_format_shape_and_fusion(device, config, dtype, sizes, flags, ending, margin):
    (m, n, k), (bias, act_order, norm) = sizes, flags
    k = -(-k // 16) * 16 if config.hadamard_block_size else k
    act_order = act_order and bool(config.group_size) and not config.hadamard_block_size
    act_order = act_order and not config.activation_group_size and not config.fp4_activation
    function, residual = (ending, None) if ending == "silu" else (IDENTITY, ending)
    product = random_product(config, n, k, dtype, device, function, bias=bias, act_order=act_order)
    check(product, m, norm=norm, residual=residual, margin=margin)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    [
        "int4-g128",
        "nvfp4",
        "mxfp4",
        "fp8",
        "fp8-afp8",
        "int8-aint8",
        "fp8-block-afp8-ag128",
        "mxfp4-afp8",
        *FP4_FORMATS,
    ],
)
def test_the_main_formats(device, name, dtype):
    check(random_product(name, 200, 384, dtype, device), 37)
    check(random_product(name, 136, 384, dtype, device, "silu"), 130, BANDS, norm=True)


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_every_function(device, function):
    check(random_product("int4-g128", 70, 128, BF16, device, function), 20)


@pytest.mark.parametrize("name", ["int8-aint8", "fp8-afp8", "fp8-block-afp8-ag128", "nvfp4-anvfp4"])
def test_activations_that_come_quantized(device, name):
    product = random_product(name, 70, 256, F16, device)
    x, _ = product.inputs(20)
    codes, scales = _ops.quantize_activations(x, product.format_code)
    assert_estimate(product(codes, plan=SMALL_BANDS.code, x_scale=scales), expected(product, x, None, None))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 16), (17, 72, 144), (33, 200, 1040), (300, 130, 4096)])
@pytest.mark.parametrize("name", ["fp8-afp8", "fp8-tensor-afp8-atensor"])
def test_fp8_without_groups_is_multiplied_in_fp8(device, name, m, n, k):
    product = random_product(name, n, k, BF16, device, bias=True)
    check(product, m, residual="in place")
    check(product, m, BANDS, norm=True)
    x, _ = product.inputs(m)
    assert torch_products(lambda: product(x, plan=BANDS.code)) == ["aten::_scaled_mm" if x.is_cuda else "aten::mm"]


@pytest.mark.parametrize(("k", "offset", "stride"), [(128, 16, 160), (128, 8, 160), (128, 0, 136), (120, 0, 128)])
def test_fp8_rows_in_any_alignment(device, k, offset, stride):
    product = random_product("fp8-afp8", 70, k, F16, device)
    x, _ = product.inputs(20)
    codes, scales = _ops.quantize_activations(x, product.format_code)
    nans = torch.full((20, stride), 0x7F, dtype=torch.uint8, device=device).view(codes.dtype)
    codes = nans[:, offset : offset + k].copy_(codes)
    assert_estimate(product(codes, plan=SMALL_BANDS.code, x_scale=scales), expected(product, x, None, None))


@pytest.mark.parametrize(
    ("bias", "residual", "products"),
    [
        (True, None, "aten::linear"),
        (False, "apart", "aten::linear"),
        (False, "in place", "aten::linear"),
        (True, "apart", "aten::mm"),
    ],
)
def test_torch_stores_large_bfloat16_outputs_itself(device, bias, residual, products):
    product = random_product("nvfp4", 1024 if residual else 2048, 16, BF16, device, bias=bias)
    plan = replace(BANDS, log2_band_bytes=18)  # 1024 rows
    check(product, 2048, plan, residual=residual)
    x, added = product.inputs(2048)[0], product.residual(2048) if residual else None
    assert torch_products(lambda: product(x, None, added, plan.code))[0] == products


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("fp8-block-afp8-ag128", "aten::linear"),
        ("mxfp4-afp8-ag32", "aten::linear"),
        ("int4-g32-zp-aint8-ag32", "aten::linear"),
        ("int4-g32-scale2:channel-aint8-ag32", "aten::mm"),
        ("int4-g32-afp8", "aten::mm"),
        ("fp8-afp8-ag128", "aten::mm"),
    ],
)
def test_torch_stores_8_bit_products_that_have_only_group_scales(device, name, products):
    product = random_product(name, 1024, 128, BF16, device)
    check(product, 2048, BANDS)
    x, _ = product.inputs(2048)
    assert torch_products(lambda: product(x, plan=BANDS.code))[0] == products


@pytest.mark.parametrize("name", ["int4-g32", "int8", "nvfp4", "fp8", "float8e5m2-g32", "int4-g32-fzp"])
@pytest.mark.parametrize(("weight_power", "x_power"), [(-24, 12), (20, -12)])
def test_weights_that_float16_cannot_hold(device, name, weight_power, x_power):
    tensors, weight = random_tensors(f"{name}-scale2:channel", 70, 128, F16, device)
    tensors["weight_scale_2"] *= 2.0**weight_power
    layer = humming.Linear.from_quantized(tensors, f"{name}-scale2:channel", 128, F16)
    layer.plan = BANDS.code
    x = (torch.randn(5, 128, device=device) * 2.0**x_power).half()
    assert_product(layer(x), x, weight * 2.0**weight_power, weight_roundings=1 + ("fzp" in name))


def test_a_layer_is_cut_as_its_plan_says(device):
    layer, weight = random_layer("int4-g128", 130, 128, F16, device)
    x = torch.randn(2, 10, 128, device=device).half()
    assert torch_products(lambda: layer(x)) == []
    layer.plan = SMALL_BANDS.code
    assert torch_products(lambda: layer(x)) == ["aten::mm"] * 3 * 2
    with torch.inference_mode(), torch.autocast(torch.device(device).type, F16):
        y = layer(x)
    assert_product(y, x, weight)


@pytest.mark.parametrize(("name", "function"), [("int4-g128", IDENTITY), ("fp8-afp8", "silu")])
def test_in_a_graph(gpu, name, function):
    if arch_of(gpu) < 80:
        pytest.skip("bands need compute capability 8.0")
    product = random_product(name, 2048, 256, BF16, gpu, function)
    x, _ = product.inputs(1024)
    product(x, plan=BANDS.code)  # torch makes its handle for cuBLAS
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = product(x, plan=BANDS.code)
    for _ in range(2):
        x.copy_(product.inputs(1024)[0])
        graph.replay()
        assert_estimate(y, expected(product, x, None, None))


# ---- The choice ----


@pytest.mark.parametrize("other", [{"batch_invariant": True}, {"split": 2}], ids=str)
def test_bands_that_cannot_be_had_are_refused(device, other):
    product = random_product("int4", 8, 32, F16, device)
    with pytest.raises(ValueError, match=f"bands are only for .* got Plan.*{next(iter(other))}"):
        product(product.inputs(2)[0], plan=replace(BANDS, **other).code)


@pytest.mark.parametrize(
    ("profile", "m", "size", "experts", "uses_bands"),
    [
        ("B200", 256, 4096, 0, False),
        ("B200", 257, 4096, 0, True),
        ("B200", 257, 512, 0, False),
        ("B200", 4096, 4096, 8, False),
        (Gpu(110, 20, 228), 512, 4096, 0, False),
        (Gpu(110, 20, 228), 513, 4096, 0, True),
        ("H200", 4096, 4096, 0, False),
        ("RTX 5090", 4096, 4096, 0, False),
    ],
)
def test_explain_tells_the_route(profile, m, size, experts, uses_bands):
    explanation = humming.explain("int4-g128", m, size, size, gpu=profile, experts=experts)
    assert explanation.band_rows == size * uses_bands
    assert ("runs: bands of 4096 rows" in str(explanation)) == uses_bands


@pytest.mark.parametrize("plan", [Plan(batch_invariant=True), Plan(family="mma.sync"), Plan(tokens=128)], ids=str)
def test_a_plan_for_kernels_keeps_them(plan):
    code = format_code("int4-g128", BF16, 4096, 4096)
    assert _planner.bands(code, 4096, 4096, 4096, 0, GPUS["B200"], plan.code) is None


@given(m=st.integers(1, 2**30), n=st.integers(1, 2**24), k=st.integers(1, 2**24), log2_bytes=st.integers(0, 31))
def test_scratch_is_bounded(m, n, k, log2_bytes):
    plan = replace(BANDS, log2_band_bytes=log2_bytes)
    rows, tokens = _planner.bands(format_code("int4", BF16, n, k), m, n, k, 0, GPUS["B200"], plan.code)
    assert rows % 64 == 0 and 64 <= rows < n + 64 and 1 <= tokens <= m
    assert rows == 64 or 2 * rows * k <= 2 ** (log2_bytes or 27)
    assert tokens == 1 or 4 * rows * tokens <= 2 ** (log2_bytes or 27)
