"""A weight that is decoded to 16 bits has the bits of the float32 one, rounded. Other tests check that one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import _ops
from tests.support.reference import DTYPES, INTEGERS, MINIFLOATS, configs, needs_bfloat16, random_layer, random_tensors

F16, BF16 = torch.float16, torch.bfloat16
ACTIVATIONS = (None, None, "int8", "float8e4m3", "float8e5m2", "fp4")


def assert_decoded_like_float32(layer):
    config = layer.layer_config
    packed = layer.weight, layer.weight_scale, config.format_code, config.shape_n, config.shape_k
    halves, rounded = _ops.dequantize(*packed, False), _ops.dequantize(*packed).to(config.dtype)
    torch.testing.assert_close(halves, rounded, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", INTEGERS + MINIFLOATS)
def test_every_type(device, name):
    for dtype in [BF16] if needs_bfloat16(name) else [F16, BF16]:
        assert_decoded_like_float32(random_layer(f"{name}-g32", 70, 264, dtype, device)[0])


@settings(max_examples=60)
@given(config=configs(ACTIVATIONS), dtype=st.sampled_from([F16, BF16]), n=st.integers(1, 140), runs=st.integers(1, 40))
def test_any_format(device, config, dtype, n, runs):
    assert_decoded_like_float32(random_layer(config, n, 8 * runs, dtype, device)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    ["nvfp4", "mxfp4", "mxfp4-afp8", "int4-g128-afp8", "int4-g128-aint8", "int8-aint8", "fp8-block-afp8-ag128", "fp8"],
)
def test_every_coding(device, name, dtype):
    assert_decoded_like_float32(random_layer(name, 130, 392, dtype, device)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["fp8", "float8e5m2", "nvfp4", "mxfp4", "int4-g16", "int4-g16-scale:float32-aint8"])
def test_any_bits_of_codes_and_scales_decode_alike(device, name, dtype):
    """The operator packs what a layer would refuse: codes and scales that are huge, subnormal or not finite."""
    n, k = 512, 32
    tensors, _ = random_tensors(name, n, k, dtype, device)
    codes, scales = (tensors[key].contiguous().view(torch.uint8).random_(256) for key in ("weight", "weight_scale"))
    if tensors["weight_scale"].element_size() > 1:
        scales = scales.view(tensors["weight_scale"].dtype)
    description = random_layer(name, n, k, dtype, device)[0].layer_config.format_code, n, k
    packed = _ops.repack(codes.view(torch.int32), scales, None, tensors.get("weight_scale_2"), None, *description)
    halves, rounded = _ops.dequantize(*packed, *description, False), _ops.dequantize(*packed, *description).to(dtype)
    torch.testing.assert_close(halves, rounded, rtol=0, atol=0, equal_nan=True)


def test_more_row_blocks_than_a_grid_is_high(gpu):
    assert_decoded_like_float32(random_layer("int1", 2**22 + 1, 8, F16, gpu)[0])


@pytest.mark.parametrize("band", [(-1, 1), (0, 0), (1, 2), (2**62, 2**62)], ids=str)
def test_a_band_outside_the_weight_is_refused(device, band):
    layer, _ = random_layer("int4", 8, 256, F16, device)
    with pytest.raises(ValueError, match=f"some of the weight's 2 k-blocks, got {band[1]} from {band[0]}"):
        _ops.dequantize_band(
            layer.weight[None], layer.weight_scale[None], layer.layer_config.format_code, 8, 256, *band
        )


@pytest.mark.parametrize("g_idx", [None, torch.arange(256) % 8], ids=["plain", "reordered"])
def test_the_fake_band_is_like_the_real_one(device, g_idx):
    layer, _ = random_layer("int4-g32", 8, 256, F16, device, g_idx=g_idx)
    arguments = layer.weight[None], layer.weight_scale[None], layer.layer_config.format_code, 8, 256, 1, 1
    torch.library.opcheck(_ops.dequantize_band, arguments, test_utils=("test_schema", "test_faketensor"))
