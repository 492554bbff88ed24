"""4-bit activations: the quantizer to the bit, and products at the ends of the number formats."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import humming
from humming import QuantConfig
from humming.config import Format, LayerConfig
from tests.support.moe_reference import assert_estimate, assert_moe, expected_moe, random_moe, random_routing
from tests.support.reference import (
    DTYPES,
    FP4_FORMATS,
    assert_layer,
    configs,
    families,
    fp4_rows,
    quantize_fp4,
    random_layer,
    skip_if_unsupported,
)

ops = torch.ops.humming


def code_of(config, dtype=torch.float16):
    return LayerConfig(QuantConfig.parse(config), dtype, 1, 512).format_code


def static_scale(config, device, value=0.013):
    return torch.tensor([value], device=device) if QuantConfig.parse(config).activation_scale_type else None


def assert_quantizes(x, config, scale=None):
    config = QuantConfig.parse(config)
    rows, scales = ops.quantize_activations(x, code_of(config, x.dtype), scale)
    codes, scale_bytes, token_scales = quantize_fp4(x, config, scale)
    torch.testing.assert_close(rows, fp4_rows(codes, scale_bytes, config), rtol=0, atol=0)
    expected = token_scales if config.fp4_activation == "nvfp4" else token_scales[:0]
    torch.testing.assert_close(scales, expected, rtol=0, atol=0)


@settings(max_examples=60)
@given(
    config=configs(["fp4"], (None, None, 2, 16, 64, 512)),
    batch=st.lists(st.integers(1, 5), max_size=2),
    k=st.integers(1, 700) | st.sampled_from([4096, 20000]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_codes_and_scales_to_the_bit(device, config, batch, k, dtype):
    skip_if_unsupported(dtype, device)
    torch.manual_seed(0)
    k += -k % (config.hadamard_block_size or 1)
    sizes = torch.randint(-20, 0, (*batch, k // 16 + 1)).repeat_interleave(16, -1)[..., :k]
    x = torch.randn(*batch, k) * torch.exp2(sizes + torch.randint(-4, 12, (*batch, 1)))
    assert_quantizes(x.to(device, dtype), config, static_scale(config, device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", FP4_FORMATS)
def test_every_finite_input(device, config, dtype):
    """Sorted values meet every group scale. Shuffled by whole groups' widths, they meet every code and tie."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0)
    for x in (values.view(-1, 256), values.view(-1, 32, 16).mT.reshape(-1, 512)):
        assert_quantizes(x.to(device), config, static_scale(config, device, 0.25))


@pytest.mark.parametrize("config", ["nvfp4-anvfp4-astatic", "mxfp4-amxfp4"])
def test_ties_go_to_the_even_code(device, config):
    step = 1.375 if config.startswith("nv") else 1
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6], device=device).half() * step
    rows, _ = ops.quantize_activations(x, code_of(config), static_scale(config, device, 1.0))
    assert rows[:4].tolist() == [0x20, 0x42, 0x64, 0xF6]
    assert rows[64] == (0x3B if config.startswith("nv") else 127)


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_quantizing_into_any_buffer(device, config):
    x = torch.randn(5, 400, device=device).half()
    scale, silu_of_halves = static_scale(config, device), (humming.Activation("silu").arguments[0], 1, 0.0, 0.0, 0.0)
    rows, scales = ops.quantize_activations(x, code_of(config), scale, None, *silu_of_halves)
    band = torch.full((5, rows.shape[1] + 7), 77, dtype=torch.uint8, device=device)
    out_scale = torch.zeros(5, 1, device=device) if config == "nvfp4-anvfp4" else None
    used_rows = torch.tensor([3], dtype=torch.int32, device=device)
    ops.quantize_activations_out(band[:, 3:-4], out_scale, x, code_of(config), scale, None, *silu_of_halves, used_rows)
    assert torch.equal(band[:3, 3:-4], rows[:3])
    assert out_scale is None or (torch.equal(out_scale[:3], scales[:3]) and not out_scale[3:].any())
    band[:3, 3:-4] = 77
    assert (band == 77).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", FP4_FORMATS)
def test_products(device, config, dtype):
    layer, weight = random_layer(config, 200, 300, dtype, device, bias=True)
    for m in (1, 9, 40, 300):
        x = (torch.randn(m, 300, device=device) * torch.exp2(8 * torch.rand(m, 1, device=device) - 6)).to(dtype)
        assert_layer(layer, x, weight)
        rows, scale = layer.quantize_input(x)
        assert torch.equal(layer(rows, input_scale=scale), layer(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", FP4_FORMATS)
def test_experts(device, config, dtype):
    layer = random_moe(config, 4, 200, 72, dtype, device, bias=True)
    for tokens in (1, 70):
        x = layer.inputs(tokens) * torch.exp2(-4 * torch.rand(tokens, 1, device=device)).to(dtype)
        assert_moe(layer, x, *random_routing(tokens, 4, 2, device))


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_experts_take_rows_of_codes(device, config):
    """Those rows are narrower than the output's."""
    layer = random_moe(config, 4, 200, 72, torch.float16, device)
    module, x, routing = layer.module, layer.inputs(5), random_routing(5, 4, 2, device)
    rows, scale = ops.quantize_activations(x, module.w13.layer_config.format_code, module.w13.input_scale)
    quantized = {"input_scale": scale} if scale.numel() else {}
    assert_estimate(module(rows, *routing, **quantized), expected_moe(layer, x, *routing, None))

    out = torch.randn_like(x)
    expected = module(x, *routing, residual=out)
    assert torch.equal(module(rows, *routing, out=out, residual=out, **quantized), expected)
    with pytest.raises(ValueError, match=r"out must have shape \[5, 200\]"):
        module(rows, *routing, out=torch.empty_like(rows, dtype=x.dtype), **quantized)
    traced = torch.compile(lambda rows: module(rows, *routing, **quantized) + x, backend="aot_eager", fullgraph=True)
    assert torch.equal(traced(rows), module(x, *routing) + x)


@pytest.mark.parametrize("config", ["nvfp4-anvfp4", "mxfp4-amxfp4"])
def test_the_ends_of_float16(device, config):
    """MXFP4 rounds 65504 to 65536, which float16 does not hold. Its smallest numbers must not be lost either."""
    for size, gain in ((65504, 2.0**-8), (2.0**-24, 2.0**12)):
        layer = humming.Linear.from_float(torch.eye(64, device=device).half() * gain, config)
        x = torch.full((3, 64), size, device=device).half()
        assert_layer(layer, x, layer.dequantize())
        rows, scale = layer.quantize_input(x)
        assert torch.equal(layer(rows, input_scale=scale), layer(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("config", FP4_FORMATS)
def test_what_is_not_finite_reaches_its_token_alone(device, config, value, dtype):
    layer, _ = random_layer(config, 24, 200, dtype, device)
    x = torch.randn(3, 200, device=device).to(dtype)
    x[2] = 0
    spoiled = x.clone()
    spoiled[1, 199] = value
    for layer.plan in families(device):
        for norm_weight in (None, torch.ones_like(x[0])):
            y = layer(spoiled, norm_weight=norm_weight)
            assert y[1].isnan().all() and not y[2].any()
            assert torch.equal(y[0], layer(x, norm_weight=norm_weight)[0])
    rows, scale = layer.quantize_input(spoiled)
    assert layer(rows, input_scale=scale)[1].isnan().all()
    assert not rows[:, 100:128].any() and not rows[:, 128 + math.ceil(200 / layer.config.group_size) :].any()


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_fake_kernels_agree(device, config):
    layer, _ = random_layer(config, 24, 200, torch.float16, device)
    x, code = torch.randn(2, 3, 200, device=device).half(), layer.layer_config.format_code
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.quantize_activations, (x, code, layer.input_scale), test_utils=checks)
    rows, scale = layer.quantize_input(x)
    product = (rows, layer.weight, layer.weight_scale, None, code, 24, 200, 0, scale)
    torch.library.opcheck(ops.gemm.default, product, test_utils=checks)
    assert layer(*layer.quantize_input(x[:0])[:1], input_scale=layer.quantize_input(x[:0])[1]).shape == (0, 3, 24)


def test_bad_inputs_are_refused(device):
    nvfp4, mxfp4 = (random_layer(config, 24, 200, torch.float16, device)[0] for config in FP4_FORMATS[::2])
    x = torch.randn(3, 200, device=device).half()
    rows, scale = nvfp4.quantize_input(x)
    for message, call in {
        r"x_scale must be a float32 tensor of shape \[3, 1\]": lambda: nvfp4(rows),
        r"x must have shape \[..., 144\], got \[3, 100\]": lambda: nvfp4(rows[:, :100], input_scale=scale),
        "x must have dtype float16 or uint8, got int8": lambda: nvfp4(x.char(), input_scale=scale),
        "x_scale must be None for MXFP4": lambda: mxfp4(rows, input_scale=scale),
        "the norm comes before the quantizer": lambda: nvfp4(rows, input_scale=scale, norm_weight=x[0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "config, fields, message",
    [
        ("nvfp4", {"activation": 5}, "MXFP4 only with MXFP4 weights"),
        ("int4-g16", {"activation": 4}, "NVFP4 only with NVFP4 weights"),
        ("mxfp4-amxfp4", {"activation_scale": 2}, "input_scale = 2"),
        ("nvfp4-anvfp4", {"activation_scale": 3}, "input_scale = 3"),
        ("nvfp4-anvfp4", {"activation_power_of_two": 1}, "power_of_two = 1"),
        ("nvfp4-anvfp4", {"reordered": 1}, "reordered = 1"),
        ("nvfp4", {"activation": 6}, "input_type = 6"),
    ],
)
def test_codes_of_no_format_are_refused(config, fields, message):
    with pytest.raises(ValueError, match=message):
        ops.quantize_activations(torch.ones(32).half(), Format.decode(code_of(config))._replace(**fields).encode())
