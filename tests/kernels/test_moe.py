"""The fused layer against a float64 loop over experts, element by element, in each kernel family of the device."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import Activation, MoE, MoEConfig, QuantConfig
from tests.support.moe_reference import (
    ROUTINGS,
    assert_estimate,
    assert_moe,
    exact_inputs,
    expected_moe,
    multiply,
    random_moe,
    random_routing,
    read_back,
)
from tests.support.reference import DTYPES, assert_weight, configs, families, has_fp8, skip_if_unsupported

FORMATS = ["int2-g64", "int3-g128", "int4-g128", "int4-g32-zp", "int5-g64-fzp", "int8", "int8-tensor", "nvfp4"]
FORMATS += ["mxfp4", "mxfp6", "fp8", "fp8-block", "int4-g32-scale2:channel", "int4-g128-h32"]
FORMATS_A8 = ["int8-aint8", "int8-aint8-astatic-azp", "int4-g128-aint8", "int3-g32-zp-aint8-ag64", "int2-g64-afp8"]
FORMATS_A8 += ["fp8-afp8", "fp8-tensor-afp8-astatic", "fp8-afp8-atensor", "fp8-block-afp8-ag128", "int4-g128-afp8"]
FORMATS_A8 += ["mxfp4-afp8", "nvfp4-afp8-ag32-apow2", "fp8-afloat8e5m2", "int4-g128-aint8-h32"]
ACTIVATIONS = [
    *(
        Activation(name, gated=gated)
        for name in ("identity", "silu", "gelu", "gelu_tanh", "relu2")
        for gated in (True, False)
    ),
    Activation.parse("swigluoai"),
    Activation("clamped_silu", limit=2.5),
    Activation("clamped_silu", limit=3, alpha=0.5, beta=-2),
    Activation.parse("swiglustep"),
    Activation("situ", alpha=2),
    Activation("situ", alpha=4, beta=1.5),
]


def check(layer, tokens, top_k, kind="uniform", plans=None):
    x = layer.inputs(tokens)
    assert_moe(layer, x, *random_routing(tokens, layer.module.num_experts, top_k, x.device, kind), plans=plans)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS + FORMATS_A8)
def test_every_format(device, dtype, name):
    """Sizes fill no tile. Skewed, the experts have from one token to over two hundred."""
    layer = random_moe(name, 7, 288, 160, dtype, device, bias=True)
    for actual, weights in zip(layer.module.dequantize(), (layer.w13, layer.w2), strict=True):
        assert_weight(actual, weights.values)
    check(layer, 1, 3)
    check(layer, 230, 2, "skewed")


@pytest.mark.parametrize("name", FORMATS_A8)
def test_each_projection_alone_under_8_bits(device, name):
    """Through both projections, codes that may round either way loosen the bound. An identity keeps it tight."""
    config = QuantConfig.parse(name)
    experts = 3
    size = 256
    skip_if_unsupported(torch.float16, device, config)
    top = 127 if "aint8" in name else 448
    static = {"input_scale": (3 / top, 5 / top)} if config.activation_scale_type == "static" else {}
    static |= {"input_zero_point": (7, -20)} if config.activation_zero_point else {}
    config = replace(config, zero_point=False)
    identity = torch.eye(size, device=device).half().expand(experts, -1, -1)
    weight = (torch.randn(experts, 2 * size, size, device=device) / 8).half()
    check(read_back(MoE.from_float(weight, identity, config, **static)), 100, 1, "skewed")

    static = {name: (None, values[1]) for name, values in static.items()}
    layer = read_back(
        MoE.from_float(identity, weight[:, :size], MoEConfig("int2", config, "identity_no_mul"), **static)
    )
    assert torch.equal(layer.w13.values, identity.double())
    x = layer.inputs(100)
    (weights, ids) = random_routing(100, experts, 1, device, "skewed")
    expected = multiply(exact_inputs(x, layer.w2), layer.w2, ids.flatten()).times(weights.flatten()).rounded(x.dtype)
    for layer.module.plan in families(device):
        assert_estimate(layer.module(x, weights, ids), expected)


@pytest.mark.parametrize(
    ("w13", "w2"),
    [
        ("int2-g64", "int4-g32-zp"),
        ("mxfp4", "int8-aint8"),
        ("fp8-block-afp8-ag128", "nvfp4"),
        ("int8-aint8", "fp8-afp8"),
    ],
)
def test_projections_of_different_formats(device, w13, w2):
    layer = random_moe(MoEConfig(w13, w2), 4, 256, 128, torch.float16, device)
    check(layer, 2, 2)
    check(layer, 70, 2)


@pytest.mark.parametrize("act_order", [True, "uneven"])
@pytest.mark.parametrize("name", ["int4-g32", "int3-g64-zp", "int4-g32-aint8"])
def test_each_expert_has_its_own_column_order(device, name, act_order):
    layer = random_moe(name, 4, 320, 192, torch.float16, device, act_order=act_order)
    assert layer.module.w13.layer_config.reordered and layer.module.w2.layer_config.reordered
    check(layer, 1, 2)
    check(layer, 90, 2, "skewed")


@pytest.mark.parametrize("ordered", ["w13", "w2"])
@pytest.mark.parametrize("name", ["int4-g128", "int4-g128-afp8"])
def test_one_projection_alone_has_a_column_order(device, name, ordered):
    """A projection with a single group needs no order."""
    sizes = (320, 128) if ordered == "w13" else (128, 320)
    layer = random_moe(name, 4, *sizes, torch.float16, device, act_order=True)
    assert [key for key in ("w13", "w2") if getattr(layer.module, key).layer_config.reordered] == [ordered]
    check(layer, 1, 2)
    check(layer, 300, 2, "skewed")


def test_fp8_with_column_orders(device):
    check(random_moe("int4-g32-afp8", 4, 256, 128, torch.float16, device, act_order=True), 40, 2)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (2, 2), (8, 2), (33, 5), (128, 8), (512, 10)])
def test_any_number_of_experts_and_any_routing(device, experts, top_k):
    w13, w2 = (torch.randn(experts, *shape, device=device).half() / 8 for shape in ((128, 128), (128, 64)))
    layer = read_back(MoE.from_float(w13, w2, "int4-g64"))
    for tokens in (1, 5):
        check(layer, tokens, top_k)
    for kind in ROUTINGS:
        check(layer, 50, top_k, kind)


@pytest.mark.parametrize("name", ["int4-g128", "fp8-block-afp8-ag128"])
def test_every_width_of_token_tile(device, name):
    """One call, in which each expert has another number of tokens; and calls in which all have the same."""
    counts = [1, 7, 8, 9, 16, 17, 31, 33, 48, 64, 65, 97, 128, 130, 200, 257, 400]
    layer = random_moe(name, len(counts), 256, 128, torch.float16, device)
    owners = [torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))]
    owners += [torch.arange(3).repeat(count) for count in (3, 12, 24, 50, 100, 300)]
    for ids in owners:
        ids = ids[torch.randperm(len(ids)), None].to(device)
        assert_moe(layer, layer.inputs(len(ids)), torch.rand(ids.shape, device=device), ids)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(device, activation):
    """Then with one-hot weights, which show the function itself, far into its clamps and tails."""
    check(random_moe(MoEConfig("int4-g32", activation=activation), 3, 128, 96, torch.float16, device, bias=True), 20, 2)

    size = 64 << activation.gated
    w13 = torch.eye(size, device=device)[None].half()
    w2 = torch.eye(size, 64, device=device)[None].half()
    layer = read_back(MoE.from_float(w13, w2, "int2", activation))
    x = (torch.randn(64, size, device=device) * torch.logspace(-1, 1, 64, device=device)[:, None]).half()
    routing = torch.ones(64, 1, device=device), torch.zeros(64, 1, dtype=torch.int32, device=device)
    assert_moe(layer, x, *routing)


@pytest.mark.parametrize("name", ["int4-g32", "int8-aint8"])
def test_router_weight_on_the_input(device, name):
    layer = random_moe(MoEConfig(name, weight_on_input=True), 4, 128, 64, torch.float16, device, bias=True)
    check(layer, 1, 1)
    check(layer, 40, 2)


def test_a_scale_per_tensor_covers_only_rows_in_use(device):
    layer = random_moe("int8-aint8-atensor", 4, 128, 64, torch.float16, device)
    x = layer.inputs(20)
    (weights, ids) = random_routing(20, 4, 2, device)
    x[3] = math.nan
    ids[3] = -1
    assert_moe(layer, x, weights, ids)


@pytest.mark.parametrize("name", ["int8-aint8", "fp8-block-afp8-ag128", "fp8-afp8-atensor"])
def test_inputs_that_are_already_quantized(device, name):
    layer = random_moe(name, 4, 256, 128, torch.float16, device)
    x = layer.inputs(30)
    routing = random_routing(30, 4, 2, device)
    codes, scales = torch.ops.humming.quantize_activations(x, layer.module.w13.layer_config.format_code)
    assert_estimate(layer.module(codes, *routing, input_scale=scales), expected_moe(layer, x, *routing))


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    formats=st.tuples(*[configs((None, None, "int8", "float8e4m3"))] * 2),
    activation=st.sampled_from(ACTIVATIONS),
    options=st.tuples(st.booleans(), st.booleans()),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 300), st.integers(1, 200)),
    routing=st.tuples(st.integers(0, 70), st.integers(1, 4), st.sampled_from(ROUTINGS)),
    seed=st.integers(0, 2**16),
)
def test_any_format_shape_and_routing(device, dtype, formats, activation, options, sizes, routing, seed):
    on_input, bias = options
    if not has_fp8(device):
        formats = [config.without_activation() for config in formats]
    layer = random_moe(MoEConfig(*formats, activation, on_input), *sizes, dtype, device, seed, bias)
    for actual, weights in zip(layer.module.dequantize(), (layer.w13, layer.w2), strict=True):
        assert_weight(actual, weights.values)
    check(layer, *routing)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8", "fp8-block-afp8-ag128"])
@pytest.mark.parametrize("fault", ["gate_and_up", "one_row", "one_weight"])
def test_the_bound_notices_a_fault(dtype, name, fault):
    layer = random_moe(name, 4, 256, 128, dtype, "cpu")
    x = layer.inputs(32)
    (weights, ids) = random_routing(32, 4, 2, "cpu")
    y = layer.module(x, weights, ids)
    if fault == "gate_and_up":
        layer.w13.values[2] = layer.w13.values[2].roll(128, 0)
    elif fault == "one_row":
        layer.w13.values[2, 5] = layer.w13.values[2, 6]
    else:
        weights[7] *= 1.1
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_estimate(y, expected_moe(layer, x, weights, ids))


# ---- Parallelism ----


def assert_sums_to(parts, expected):
    """The references, to which each rank has been held, add up."""
    total = sum(part.value for part in parts)
    assert torch.allclose(total, expected.value, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_expert_parallel_ranks_sum_to_the_whole(device, integers):
    whole = random_moe("int4-g64-zp", 12, 128, 64, torch.float16, device, bias=True)
    x = whole.inputs(40)
    (weights, ids) = random_routing(40, 12, 4, device)
    parts = []
    for local in torch.randperm(12, device=device).split([1, 4, 7]):
        expert_map = torch.full((12,), -1, dtype=integers, device=device)
        expert_map[local] = torch.arange(len(local), dtype=integers, device=device)
        rank = read_back(MoE.from_quantized({name: t[local] for name, t in whole.tensors.items()}, whole.config))
        assert_moe(rank, x, weights, ids.to(integers), expert_map)
        parts.append(expected_moe(rank, x, weights, ids, expert_map))
    assert_sums_to(parts, expected_moe(whole, x, weights, ids))


@pytest.mark.parametrize(
    ("name", "intermediate", "ranks", "act_order"),
    [
        ("int4-g128", 512, 2, False),
        ("int4-g128", 640, 2, False),  # a group straddles the ranks
        ("fp8-block", 1536, 8, False),  # and so do blocks, along both of their sides
        ("int3-g32-zp", 200, 4, False),
        ("nvfp4", 96, 2, False),
        ("int4-g32", 256, 4, True),
    ],
)
def test_shards_of_the_intermediate_size_sum_to_the_whole(device, name, intermediate, ranks, act_order):
    whole = random_moe(name, 3, 128, intermediate, torch.float16, device, bias=True, act_order=act_order)
    x = whole.inputs(9)
    routing = random_routing(9, 3, 2, device)
    whole = read_back(whole.module)
    shards = [read_back(whole.module.shard(rank, ranks)) for rank in range(ranks)]
    for shard in shards:
        assert shard.module.intermediate_size == intermediate // ranks
        assert_moe(shard, x, *routing)
    assert_sums_to([expected_moe(shard, x, *routing) for shard in shards], expected_moe(whole, x, *routing))


@pytest.mark.parametrize("name", ["fp8-block-afp8-ag128", "mxfp4-afp8", "int4-g128-aint8-astatic-h64"])
def test_shards_under_8_bits_keep_every_weight(device, name):
    whole = random_moe(name, 2, 128, 384, torch.float16, device).module
    w13, w2 = whole.dequantize()
    for rank in range(2):
        shard = read_back(whole.shard(rank, 2))
        part = slice(192 * rank, 192 * rank + 192)
        assert torch.equal(shard.w13.values.float(), w13.unflatten(1, (2, -1))[:, :, part].flatten(1, 2))
        assert torch.equal(shard.w2.values.float(), w2[:, :, part])
        check(shard, 9, 2)
