"""Shapes, ranges and layouts that break kernels of this kind."""

import math
import os
from dataclasses import replace

import pytest
import torch

from humming import Linear, QuantConfig, _ops
from tests.support import writers
from tests.support.reference import (
    DTYPES,
    arch_of,
    assert_layer,
    assert_weight,
    families,
    random_layer,
    random_tensors,
    skip_if_unsupported,
    to_stream,
)


def constant_layer(name, code, k, scales, dtype, device, **tensors):
    """Every code is the same, and row i has `scales[i]` in every group."""
    config = QuantConfig.parse(name)
    skip_if_unsupported(dtype, device)
    weight = to_stream(torch.full((len(scales), k), code), config.weight.num_bits)
    scale = scales[:, None].expand(-1, k // config.group_size)
    return Linear.from_quantized({"weight": weight, "weight_scale": scale, **tensors}, config, k, dtype, device)


def assert_rows_equal(layer, x, expected):
    for layer.plan in families(x.device):
        assert layer(x).tolist() == [expected] * len(x)


@pytest.mark.parametrize(
    ("name", "tokens", "n", "k"),
    [
        ("int4-g64-zp", (1, 33), 2048, 10944),
        ("int8", (7,), 512, 7392),
        ("int4-g128", (5,), 32, 2048),
        ("int4-g128", (5,), 8, 2048),
        ("fp8", (17,), 4304, 1152),
        ("fp8", (17,), 1152, 4304),
    ],
)
def test_shapes_of_real_models(device, name, tokens, n, k):
    layer, weight = random_layer(name, n, k, torch.float16, device)
    for m in tokens:
        assert_layer(layer, torch.randn(m, k, device=device).half(), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4-g32", "int4-g32-zp"])
def test_act_order_whole_and_in_shards(device, dtype, name):
    tensors, weight = random_tensors(name, 256, 1024, dtype, device, g_idx=torch.randperm(1024) // 32)
    x = torch.randn(3, 1024, device=device).to(dtype)
    whole = Linear.from_quantized(tensors, name)
    assert whole.layer_config.reordered and whole.weight.shape[1] == 1024 // 128
    assert_layer(whole, x, weight)

    pieces = (tensors["weight"], tensors["g_idx"], x, weight)
    for codes, g_idx, x_shard, weight_shard in zip(*(piece.chunk(4, -1) for piece in pieces), strict=True):
        shard = Linear.from_quantized({**tensors, "weight": codes, "g_idx": g_idx}, name)
        assert_weight(shard.dequantize(), weight_shard)
        assert_layer(shard, x_shard, weight_shard)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("place", [0, 0.5, 1], ids=["lowest", "middle", "highest"])
def test_codes_at_their_zero_point_give_exactly_zero(device, dtype, bits, place):
    code = math.ceil(place * (2**bits - 1))
    zero = to_stream(torch.full((2, 64), code), bits).T
    layer = constant_layer(f"int{bits}-g128-zp", code, 256, torch.rand(64), dtype, device, zero_point=zero)
    assert_rows_equal(layer, torch.randn(3, 256, device=device).to(dtype), [0] * 64)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("wraps", [False, True], ids=["middle", "zero"])
def test_stored_zero_points_of_gptq(tmp_path, device, bits, layout, wraps):
    """The first layout stores one less: 7 for the 8 of int4, and 15 for a true 0."""
    zero = 0 if wraps else 2 ** (bits - 1)
    weight = writers.random_weight(bits)
    config, tensors = writers.gptq(replace(weight, codes=torch.full_like(weight.codes, zero)), layout)
    tensors["qzeros"] = to_stream(torch.full(weight.zeros.T.shape, (zero - (layout == "gptq")) % 2**bits), bits)
    layer = Linear.from_checkpoint(writers.write_layer(tmp_path, config, tensors), writers.MODULE, device=device)
    assert_rows_equal(layer, torch.randn(3, layer.in_features, device=device).half(), [0] * layer.out_features)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_halves_keep_their_own_global_scale(device, dtype):
    tensors, weight = random_tensors("nvfp4", 96, 256, dtype, device)
    second = torch.tensor([0.001, 0.0021], device=device).repeat_interleave(48)
    layer = Linear.from_quantized({**tensors, "weight_scale_2": second}, "nvfp4", dtype=dtype)
    weight *= second.double()[:, None] / tensors["weight_scale_2"].double()
    assert_weight(layer.dequantize(), weight)
    assert_layer(layer, torch.randn(5, 256, device=device).to(dtype), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["fp8", "fp8-block"])
def test_zero_activations_give_the_bias_in_order(device, dtype, name):
    tensors, _ = random_tensors(name, 192, 256, dtype, device)
    layer = Linear.from_quantized({**tensors, "bias": torch.arange(192).to(dtype)}, name)
    assert_rows_equal(layer, torch.zeros(9, 256, device=device, dtype=dtype), list(range(192)))


def test_nvfp4_at_the_top_of_its_range_does_not_overflow_fp16(device):
    scales = torch.full((64,), 448.0).to(torch.float8_e4m3fn)
    second = torch.tensor(2.0**-12)
    layer = constant_layer("nvfp4", 0b0111, 4096, scales, torch.float16, device, weight_scale_2=second)
    assert_rows_equal(layer, torch.ones(1, 4096, device=device).half(), [2688] * 64)


def test_nvfp4_keeps_its_smallest_and_largest_scales(device):
    scales = torch.tensor([2.0**-9, 448]).to(torch.float8_e4m3fn)
    layer = constant_layer("nvfp4", 0b0010, 256, scales, torch.bfloat16, device, weight_scale_2=torch.ones(1))
    assert_rows_equal(layer, torch.ones(1, 256, device=device).bfloat16(), [0.5, 114688])


def test_mxfp4_scales_below_the_range_of_fp16(device):
    layer = constant_layer("mxfp4", 0b0110, 256, torch.full((64,), 127 - 27).byte(), torch.float16, device)
    assert_rows_equal(layer, torch.full((1, 256), 1024, device=device).half(), [2.0**-7] * 64)


def test_partial_sums_may_pass_the_range_of_fp16(device):
    layer = constant_layer("int4-g128", 9, 8192, torch.ones(64).half(), torch.float16, device)
    x = torch.tensor([[32, -32]], device=device).half().repeat_interleave(4096, 1)
    assert_rows_equal(layer, x, [0] * 64)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("k", [256, 200, 77])
def test_a_bad_row_spoils_no_other(device, value, k):
    layer, _ = random_layer("int4-g32-zp", 72, k, torch.float16, device)
    clean = torch.randn(8, k, device=device).half()
    clean[5:] = 0
    spoiled = clean.clone()
    spoiled[5:] = value
    for layer.plan in families(device):
        assert torch.equal(layer(spoiled)[:5], layer(clean)[:5])
        assert not layer(spoiled)[5:].isfinite().any()


def test_no_tokens(device):
    layer, _ = random_layer("int4-g128", 1408, 2048, torch.float16, device, bias=True)
    for batch in ((0,), (2, 0), (0, 3)):
        assert layer(torch.empty(*batch, 2048, device=device).half()).shape == (*batch, 1408)


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("layout", ["wider", "transposed", "unaligned", "every_other", "broadcast", "batch", "vector"])
def test_activation_layouts(device, m, layout):
    layer, weight = random_layer("int4-g128", 136, 512, torch.float16, device, bias=True)
    data = torch.randn(m * 5120, device=device).half()
    x = {
        "wider": data[: m * 576].view(m, 576)[:, :512],
        "transposed": data[: m * 512].view(512, m).T,
        "unaligned": data[1 : 1 + m * 512].view(m, 512),
        "every_other": data[: m * 1024].view(m, 1024)[:, ::2],
        "broadcast": data[:512].expand(m, 512),
        "batch": data[:5120].view(5, 2, 512).transpose(0, 1),
        "vector": data[:512],
    }[layout]
    assert_layer(layer, x, weight)


def test_two_streams_at_once(gpu):
    layer, weight = random_layer("int4-g128", 4096, 4096, torch.float16, gpu)
    inputs = [torch.randn(m, 4096, device=gpu).half() for m in (1, 4096)]
    for x in inputs:
        assert_layer(layer, x, weight)
    expected = [layer(x) for x in inputs]
    changed = torch.zeros(2, dtype=torch.bool, device=gpu)
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(1000):
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                changed[index].logical_or_((layer(inputs[index]) != expected[index]).any())
    torch.cuda.synchronize()
    assert changed.tolist() == [False, False]


def test_a_large_batch_keeps_up_with_dequantizing_first(gpu):
    """Times at the power limit vary by a tenth, so each is the least of several."""
    if "PYTEST_XDIST_WORKER" in os.environ or arch_of(gpu) != 90:
        pytest.skip("needs a Hopper GPU to itself")
    m, n, k = 16384, 4096, 11008
    layer = Linear.from_float(torch.randn(n, k, device=gpu).bfloat16(), "int4-g128")
    x = torch.randn(m, k, device=gpu).bfloat16()
    packed = (layer.weight, layer.weight_scale)

    def milliseconds(call):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(5):
            call(x)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def dequantizing(x):
        return x @ _ops.dequantize(*packed, layer.layer_config.format_code, n, k, False).T

    ours, theirs = map(min, zip(*((milliseconds(layer), milliseconds(dequantizing)) for _ in range(6)), strict=True))
    assert ours <= 1.1 * theirs
