import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import Linear, QuantConfig
from humming.quantize import dequantize
from humming.transform import repack, unpack
from tests.support.reference import DTYPES, assert_layer, assert_weight, configs, random_layer, random_tensors


def assert_round_trip(tensors, config, weight, dtype):
    layer_config, packed = repack(tensors, config, *weight.shape, dtype)
    restored = unpack(layer_config, packed)
    assert_weight(dequantize(restored, config, *weight.shape), weight)
    config_again, packed_again = repack(restored, config, *weight.shape, dtype)
    assert config_again == layer_config
    assert all(torch.equal(packed[name], packed_again[name]) for name in ("weight", "weight_scale"))
    return restored


@given(config=configs(), n=st.integers(1, 140), k=st.integers(1, 300))
def test_unpacking_and_packing_again_gives_the_same_bits(device, config, n, k):
    tensors, weight = random_tensors(config, n, k, torch.float16, device)
    assert assert_round_trip(tensors, config, weight, torch.float16).keys() == tensors.keys()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4-g128-zp", "int3-g32-fzp", "int7-zp", "mxfp4", "fp8-block", "int8-scale:fp32"])
def test_unpacking_returns_the_source(device, dtype, name):
    tensors, weight = random_tensors(name, 70, 328, dtype, device)
    torch.testing.assert_close(assert_round_trip(tensors, name, weight, dtype), tensors, rtol=0, atol=0)


@given(
    name=st.sampled_from(["int4-g128", "int3-g32-zp", "int2-g64-fzp", "int8-g48", "nvfp4", "mxfp4", "fp8-b16x64"]),
    counts=st.lists(st.sampled_from([0, 1, 15, 32, 33, 64, 128, 150]), min_size=1, max_size=6).filter(any),
    shuffle=st.booleans(),
)
def test_any_group_index(device, name, counts, shuffle):
    g_idx = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    k = len(g_idx)
    g_idx = g_idx[torch.randperm(k)] if shuffle else g_idx
    tensors, weight = random_tensors(name, 40, k, torch.float16, device, g_idx=g_idx, groups=len(counts))
    restored = assert_round_trip(tensors, name, weight, torch.float16)
    trivial = torch.arange(k) // QuantConfig.parse(name).group_size
    assert torch.equal(restored.get("g_idx", trivial).cpu().long(), g_idx)
    assert_layer(
        Linear.from_quantized(tensors, name, k, torch.float16), torch.randn(5, k, device=device).half(), weight
    )


@pytest.mark.parametrize("first_group", [0, 3])
def test_columns_already_in_order_are_not_reordered(device, first_group):
    g_idx = first_group + torch.arange(200) // 64
    layer, weight = random_layer("int4-g64", 8, 200, torch.float16, device, g_idx=g_idx, groups=first_group + 4)
    assert not layer.layer_config.reordered
    assert ("g_idx" in layer.state_dict()) == bool(first_group)
    assert_weight(layer.dequantize(), weight)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (8,), (8, 1)], ids=str)
@pytest.mark.parametrize("name", ["int8", "int8-tensor"])
def test_a_scales_shape_decides_between_tensor_and_channel(name, shape):
    tensors, _ = random_tensors(name, 8, 32, torch.float16, "cpu")
    scale = torch.rand(shape)
    layer = Linear.from_quantized({**tensors, "weight_scale": scale}, name)
    assert_weight(
        layer.dequantize(), (tensors["weight"].contiguous().view(torch.uint8).double() - 128) * scale.view(-1, 1)
    )


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("int4-g32", "weight", lambda t: t[:, :-1], r"weight must have shape \[16, 8\].* got \[16, 7\]"),
        ("int4-g32", "weight", lambda t: t.long(), "weight must be torch.int32, got torch.int64"),
        ("int4-g32", "weight_scale", lambda t: t.T, r"weight_scale must have shape \[16, 2\].* got \[2, 16\]"),
        ("int4-g32", "weight_scale", lambda t: t[:, :1], r"weight_scale must have shape \[16, 2\]"),
        ("int4-g32", "weight_scale", lambda t: t.to(torch.uint8), "weight_scale .* got torch.uint8"),
        ("int4-g32", "weight_scale", lambda t: None, "lacks 'weight_scale'"),
        ("int4-g32", "weight_scale", filled(math.nan), "weight_scale must be finite.* nan"),
        ("int4", "weight_scale", filled(math.inf), "weight_scale must be finite.* inf"),
        ("int4", "weight_scale", lambda t: t[:3], r"\[1\] \(per tensor\) or \[16\]"),
        ("mxfp4", "weight_scale", filled(255), "weight_scale must be finite"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8) | 0x7F, "weight_scale must be finite"),
        ("nvfp4", "weight_scale_2", lambda t: None, "lacks 'weight_scale_2'"),
        ("nvfp4", "weight_scale_2", lambda t: t.repeat(2), r"weight_scale_2 must have shape .* got \[2\]"),
        ("nvfp4", "weight_scale_2", filled(math.nan), "weight_scale_2 must be finite"),
        ("fp8", "weight", filled(0x7F00), r"finite float8e4m3 codes.* at \[0, 1\]"),
        ("float8e5m2", "weight", filled(0xFC), "finite float8e5m2 codes"),
        ("fp8", "zero_point", lambda _: torch.zeros(16, 1), "only integers have zero points"),
        ("int4-g32-zp", "zero_point", lambda t: None, "lacks 'zero_point'"),
        ("int4-g32-zp", "zero_point", lambda t: t[:1], r"zero_point must have shape \[2, 2\]"),
        ("int4-g32-fzp", "zero_point", filled(math.nan), "zero_point must be finite"),
        ("int4-g32", "g_idx", lambda _: torch.full((64,), 2), "g_idx must be from 0 to 1.* got 2"),
        ("int4-g32", "g_idx", lambda _: torch.full((64,), -1), "g_idx must be from 0 to 1.* got -1"),
        ("int4-g32", "g_idx", lambda _: torch.zeros(63).int(), r"g_idx must have shape \[64\]"),
        ("int4-g32", "bias", lambda _: torch.zeros(15), r"bias must have shape \[16\]"),
        ("int4-g32", "bias", lambda _: torch.full((16,), 1e6), "bias must be finite as torch.float16"),
        ("int4-g32", "scales", lambda _: torch.zeros(1), "unknown key 'scales'"),
    ],
)
def test_bad_tensors_are_named(device, name, key, change, message):
    tensors, _ = random_tensors(name, 16, 64, torch.float16, device)
    with pytest.raises((TypeError, ValueError), match=message):
        repack({**tensors, key: change(tensors.get(key))}, name, 16, 64, torch.float16)


@pytest.mark.parametrize("name", ["int4-g128", "int4-g128-zp", "int2-g64", "int3-g128", "fp8", "nvfp4", "mxfp4"])
def test_packed_size_is_near_the_checkpoints(device, name):
    """Sizes are proportional to N, and the tables of each row weigh most at the shortest benchmarked K."""
    layer = Linear.from_float(torch.randn(64, 4096, device=device).half(), name)
    config = layer.config
    group_bytes = (1 if config.scale_dtype else 2) + 0.5 * config.zero_point
    row_bytes = 4096 * config.weight.num_bits / 8 + 4096 // (config.group_size or 4096) * group_bytes
    assert row_bytes * 64 <= sum(buffer.nbytes for buffer in layer.buffers()) <= 1.04 * row_bytes * 64
