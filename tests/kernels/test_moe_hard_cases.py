"""Shapes, ranges and routings that break MoE kernels. The largest run on a GPU only."""

import math
import weakref

import pytest
import torch

from humming import Activation, MoE, MoEConfig
from humming.experts import quantize_experts, repack_experts
from tests.kernels.test_moe_gemm import needs_memory
from tests.support.moe_reference import (
    Layer,
    assert_estimate,
    assert_moe,
    expected_moe,
    random_moe,
    random_routing,
    random_weights,
    read_back,
)
from tests.support.reference import DTYPES, families, random_layer


def repeated_moe(config, experts, hidden, intermediate, device, distinct=3):
    """Many experts that repeat a few, and a Layer of those few: the reference takes ids modulo their number."""
    few = random_moe(config, distinct, hidden, intermediate, torch.float16, device)
    index = torch.arange(experts, device=device) % distinct
    tensors = {}
    for name, tensor in few.tensors.items():
        tensors[name] = (
            tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.element_size() == 1 else tensor[index]
        )
    return Layer(MoE.from_quantized(tensors, config, dtype=torch.float16), *few[1:])


def assert_repeated(layer, x, weights, ids, rows=slice(None)):
    expected = expected_moe(layer, x[rows], weights[rows], ids[rows] % len(layer.w2.values))
    for layer.module.plan in {0, *families(x.device)}:
        assert_estimate(layer.module(x, weights, ids)[rows], expected)


@pytest.mark.parametrize(
    ("config", "experts", "top_k", "hidden", "intermediate", "tokens"),
    [
        (MoEConfig("mxfp4", activation="swigluoai"), 32, 4, 2880, 2880, (1, 300)),
        (MoEConfig("mxfp4-afp8"), 32, 4, 2880, 2880, (1, 300)),
        (MoEConfig("int4-g32", activation="relu2_no_mul"), 8, 2, 2688, 1856, (1, 8192)),
        (MoEConfig("int4-g128"), 64, 8, 2560, 512, (1,)),
    ],
)
def test_shapes_of_real_models(gpu, config, experts, top_k, hidden, intermediate, tokens):
    layer = repeated_moe(config, experts, hidden, intermediate, gpu)
    for m in tokens:
        assert_repeated(layer, layer.inputs(m), *random_routing(m, experts, top_k, gpu), slice(0, m, 1 + m // 400))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_different_zero_point_in_each_group(device, dtype):
    layer = random_moe("int4-g32-zp", 4, 512, 256, dtype, device)
    assert_moe(layer, layer.inputs(11), *random_routing(11, 4, 2, device))


def test_blocks_that_straddle_gate_and_up_are_refused(device):
    tensors = random_moe("fp8-block", 2, 128, 192, torch.float16, device).tensors
    with pytest.raises(
        ValueError, match=r"\[2, 4, 1\] \(fp8-block on 192 x 128 for each of gate and up\), got \[2, 3, 1\]"
    ):
        MoE.from_quantized(tensors | {"w13.weight_scale": tensors["w13.weight_scale"][:, :3]}, "fp8-block")


def test_half_of_a_straddling_group_table_is_refused(device):
    tensors = random_moe("int4-g128", 2, 128, 320, torch.float16, device).tensors
    with pytest.raises(ValueError, match="w2: weight_scale .*int4-g128 on 128 x 320"):
        MoE.from_quantized(tensors | {"w2.weight_scale": tensors["w2.weight_scale"][:, :, :2]}, "int4-g128")


def one_hot_moe(activation, device, gain=1):
    """gate = x[0], up = x[1] and y[0] = gain * f(gate, up)."""
    w13 = torch.eye(2, device=device)[None].half()
    w2 = torch.tensor([[[gain], [0]]], device=device).half()
    return MoE.from_float(w13, w2, "int2", activation)


def first_outputs(moe, x, weight):
    device = moe.w2.weight.device
    arguments = torch.tensor([x]).half(), torch.tensor([[weight]]), torch.tensor([[0]])
    return {moe(*(t.to(device) for t in arguments))[0, 0].item() for moe.plan in families(device)}


def test_the_clamps_act_before_the_product(device):
    """10 s(10) * -10 = -99.995, which float16 rounds to -100."""
    assert first_outputs(one_hot_moe(Activation("clamped_silu", limit=10), device), [50, -50], 1.0) == {-100}


def test_the_router_weight_comes_before_the_rounding(device):
    """The down projection gives 2^20, past the range of float16."""
    assert first_outputs(one_hot_moe("identity", device, gain=256), [64, 64], 2.0**-10) == {1024}


@pytest.mark.parametrize("name", ["int4-g32", "int8-aint8", "fp8-block-afp8-ag128"])
def test_rows_of_nan_spoil_no_other_and_zeros_give_the_bias(device, name):
    layer = random_moe(name, 2, 128, 128, torch.float16, device, bias=True)
    x = layer.inputs(8)
    (weights, ids) = random_routing(8, 2, 2, device)
    x[4] = 0
    x[5] = math.nan
    x[6] = math.inf
    x[7] = -math.inf
    expected = expected_moe(layer, x[:5], weights[:5], ids[:5])
    for layer.module.plan in families(device):
        y = layer.module(x, weights, ids)
        assert_estimate(y[:5], expected)
        assert not y[5:].isfinite().any()


@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8-atensor"])
def test_no_tokens(device, name):
    layer = random_moe(name, 2, 128, 64, torch.float16, device)
    x = layer.inputs(0)
    routing = random_routing(0, 2, 2, device)
    assert layer.module(x, *routing).shape == layer.module(x, *routing, out=x.clone()).shape == (0, 128)


def test_no_tokens_inside_a_graph(gpu):
    dense, _ = random_layer("int4-g128", 1408, 2048, torch.float16, gpu)
    moe = random_moe("int4-g128", 2, 128, 64, torch.float16, gpu)
    routing = random_routing(0, 2, 2, gpu)
    x = torch.empty(0, 2048, device=gpu).half()
    rows = moe.inputs(0)
    replays = torch.zeros(1, device=gpu)
    assert x.data_ptr() == 0
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = dense(x), moe.module(rows, *routing)
        replays += 1
    graph.replay()
    assert [y.shape for y in results] == [(0, 1408), (0, 128)] and replays.item() == 1


def test_every_token_on_the_last_expert(device):
    layer = repeated_moe("int4-g128", 64, 256, 128, device, distinct=5)
    assert_repeated(layer, layer.inputs(512), *random_routing(512, 64, 1, device, "one_expert"))


def fill_free_memory_with_nan(device):
    """The allocator hands these blocks out again as scratch memory. Bytes of 255 are NaN in every float type."""
    if device == "cuda":
        torch.cuda.empty_cache()
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in [2**19] * 32 + [2**26]]
        del blocks


@pytest.mark.parametrize("tokens", [16, 300])
@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8-atensor", "fp8-block-afp8-ag128"])
def test_slots_of_other_ranks_add_nothing(device, name, tokens):
    layer = random_moe(name, 8, 256, 160, torch.float16, device, bias=True)
    x = layer.inputs(tokens)
    (weights, ids) = random_routing(tokens, 32, 4, device)
    expert_map = torch.full((32,), -1, dtype=torch.int32, device=device)
    expert_map[8:16] = torch.arange(8, dtype=torch.int32, device=device)
    ids[0], ids[1], ids[2, 1] = -1, 31, -1
    x[:2] = 0
    weights[(ids < 8) | (ids >= 16)] = math.nan
    for routing in (ids, torch.full_like(ids, -1)):
        expected = expected_moe(layer, x, weights, routing, expert_map)
        for layer.module.plan in families(device):
            fill_free_memory_with_nan(device)
            y = layer.module(x, weights, routing, expert_map, out=torch.full_like(x, math.nan))
            assert_estimate(y, expected)
            assert not y[:2].any()


@pytest.mark.parametrize("tokens", [8, 300])
def test_ids_out_of_range_are_skipped(device, tokens):
    layer = random_moe("int4-g128", 8, 128, 128, torch.float16, device)
    x = layer.inputs(tokens)
    (weights, ids) = random_routing(tokens, 8, 2, device)
    ids[:4, 0] = torch.tensor([8, 2**30, -2, -(2**31)])
    wide = ids.long()
    wide[4:7, 1] = torch.tensor([2**32, 2**32 + 3, -(2**63)])
    expert_map = torch.tensor([7, 8, 2**31 - 1, -5, 2**32 + 1, 0, 3], device=device)
    for routing in ((ids,), (wide,), (wide, expert_map), (ids, expert_map[:4].int())):
        assert_moe(layer, x, weights, *routing)


def test_the_same_inputs_give_the_same_bits(device):
    w13, w2 = (torch.randn(288, *shape, device=device).half() / 8 for shape in ((128, 128), (128, 64)))
    layer = read_back(MoE.from_float(w13, w2, "nvfp4"))
    arguments = layer.inputs(250), *random_routing(250, 288, 8, device)
    assert_moe(layer, *arguments)
    for layer.module.plan in {0, *families(device)}:
        first = layer.module(*arguments)
        assert all(torch.equal(layer.module(*arguments), first) for _ in range(10))


def test_streams_share_nothing(gpu):
    layer = random_moe("int4-g128", 8, 512, 256, torch.float16, gpu)
    calls = [(layer.inputs(m), *random_routing(m, 8, 2, gpu)) for m in (1, 700)]
    expected = [layer.module(*call) for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    results = []
    torch.cuda.synchronize()
    for _ in range(100):
        for call, stream, first in zip(calls, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((layer.module(*call), first))
    torch.cuda.synchronize()
    assert all(torch.equal(y, first) for y, first in results)


def peak_bytes(function):
    """Beyond what was allocated before, and beyond what the result keeps."""
    torch.cuda.reset_peak_memory_stats()
    result = function()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), result


def test_scratch_memory_does_not_grow_with_the_experts(gpu):
    tokens, top_k, hidden, intermediate = 1024, 2, 256, 128
    layer = repeated_moe("int4-g128", 512, hidden, intermediate, gpu)
    arguments = layer.inputs(tokens), *random_routing(tokens, 512, top_k, gpu)
    scratch, _ = peak_bytes(lambda: layer.module(*arguments))
    assert scratch <= 8 * tokens * top_k * (hidden + intermediate)


def test_the_source_can_be_freed_after_packing(device):
    tensors = random_weights("mxfp4", 3, 128, 256, torch.float16, device, bias=True, gated=True).tensors
    sources = [weakref.ref(tensor.untyped_storage()) for tensor in tensors.values()]
    _, packed = repack_experts(tensors, "mxfp4", 256, torch.float16, gated=True)
    assert all(source() is not None for source in sources)
    del tensors
    assert [source() for source in sources] == [None] * 3 and len(packed) == 3


def test_packing_needs_room_for_a_few_experts(gpu):
    needs_memory(4)
    n, k = 2048, 4096
    one = random_weights("mxfp4", 1, n, k, torch.float16, gpu, gated=True)
    tensors = {name: tensor.repeat(256, 1, 1) for name, tensor in one.tensors.items()}
    extra, (_, packed) = peak_bytes(lambda: repack_experts(tensors, "mxfp4", k, torch.float16, gated=True))
    assert extra <= 10 * packed["weight"][0].nbytes
    assert torch.equal(packed["weight"][255], packed["weight"][0])

    floats = one.values.half().expand(32, -1, -1)
    extra, _ = peak_bytes(lambda: quantize_experts(floats, "mxfp4", gated=True))
    assert extra <= 16 * 4 * n * k  # rounding keeps a few float32 copies of two experts
