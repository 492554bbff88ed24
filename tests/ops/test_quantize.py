import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import Linear, QuantConfig
from humming import quantize as quantize_module
from humming.quantize import dequantize, pack_stream, quantize, unpack_stream
from tests.support.reference import (
    DTYPES,
    INTEGERS,
    MINIFLOATS,
    assert_weight,
    configs,
    minifloat_values,
    random_tensors,
    skip_if_unsupported,
    to_stream,
)

FORMATS = ["int1-g32", "int2-g64", "int4-g32-zp", "int3-fzp", "int8-tensor", "nvfp4", "mxfp4", "fp8", "float8e5m2-g32"]


def rounded(weight, config, dtype=None):
    return dequantize(quantize(weight, config, dtype), config, *weight.shape)


def relative_error(approximation, weight):
    return ((approximation.double() - weight.double()).square().sum() / weight.double().square().sum()).item()


def round_to_nearest(weight, config):
    """The textbook method, with exact scales: the largest magnitude of a group goes to the largest code."""
    groups = weight.double().view(len(weight), -1, config.group_size or weight.shape[1])
    top = 2**config.weight.num_bits - 1
    if config.zero_point:
        low = groups.amin(-1, keepdim=True)
        scale = (groups.amax(-1, keepdim=True) - low) / top
        zero = (-low / scale).round()
        return ((((groups / scale).round() + zero).clamp(0, top) - zero) * scale).flatten(1)
    is_float = config.weight.is_floating_point_type
    values = minifloat_values(config.weight) if is_float else range(-(top // 2), top // 2 + 1)
    levels = groups.new_tensor(sorted(value for value in values if not math.isnan(value)))
    scale = groups.abs().amax(-1, keepdim=True) / levels[-1]
    if str(config.scale_dtype) == "float8e8m0":
        scale = scale.log2().ceil().exp2()
    return (levels[torch.bucketize(groups / scale, (levels[1:] + levels[:-1]) / 2)] * scale).flatten(1)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [1, 31, 32, 77])
def test_streams(device, bits, count):
    codes = torch.randint(2**bits, (count, 6), device=device, dtype=torch.int32).T
    words = pack_stream(codes, bits)
    assert torch.equal(words, to_stream(codes, bits))
    assert torch.equal(pack_stream(codes - 2**bits, bits), words)
    assert torch.equal(unpack_stream(words.T.contiguous().T, bits, count), codes)
    assert torch.equal(unpack_stream(pack_stream(codes.reshape(2, 3, -1), bits), bits, count), codes.reshape(2, 3, -1))


def test_a_short_stream_is_refused():
    with pytest.raises(ValueError, match=r"words must be int32 \[..., 3\]"):
        unpack_stream(torch.zeros(2, dtype=torch.int32), 3, 32)


@given(config=configs(), n=st.integers(1, 140), k=st.integers(1, 300))
def test_dequantize(device, config, n, k):
    tensors, weight = random_tensors(config, n, k, torch.float16, device)
    if config.group_size and str(config.scale_dtype) == "float32":  # packing would round these
        mantissa, exponent = tensors["weight_scale"].frexp()
        tensors["weight_scale"] = mantissa.half().float().ldexp(exponent)
    assert_weight(dequantize(tensors, config, n, k), weight)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        *[("int2-g64", 0.3), ("int2-g64-zp", 0.7), ("int3-g128", 0.55), ("int4-g128", 0.75), ("int4-g32", 0.8)],
        *[("int4", 0.7), ("int4-g128-zp", 0.95), ("int4-g128-fzp", 0.95), ("int5-g64", 0.9), ("int6-g32", 0.9)],
        *[("int7-g128", 1), ("int8", 1), ("nvfp4", 0.9), ("mxfp4", 1), ("mxfp6", 1), ("fp4-g32", 0.9), ("fp8", 1)],
    ],
)
def test_search_beats_round_to_nearest(device, name, most):
    weight = (0.02 * torch.randn(128, 1024)).half().to(device)
    plain = relative_error(round_to_nearest(weight, QuantConfig.parse(name)), weight)
    assert relative_error(rounded(weight, name), weight) <= most * plain


@pytest.mark.parametrize("options", ["", "-g128", "-g128-zp", "-tensor"])
def test_one_bit_keeps_both_signs(device, options):
    weight = torch.randn(64, 1000, device=device).half()
    layer = Linear.from_float(weight, "int1" + options)
    assert layer.config.float_zero_point
    assert torch.equal(layer.dequantize() > 0, weight > 0) and (layer.dequantize() != 0).all()
    assert relative_error(layer.dequantize(), weight) == pytest.approx(1 - 2 / math.pi, abs=0.01)  # the optimum


@pytest.mark.parametrize("weight_type", INTEGERS[1:] + [name for name in MINIFLOATS if int(name[-3]) < 6])
def test_representable_weights_are_kept_exactly(device, weight_type):
    """For integers, that needs the whole code range, on whichever side the weights are longer."""
    if weight_type in INTEGERS:
        half = 2 ** (int(weight_type[-1]) - 1)
        values = list(range(-half, half))
    else:
        values = [value for value in minifloat_values(weight_type) if not math.isnan(value)]
    weight = torch.tensor([[1 / 8], [-4]], device=device) * torch.tensor(values, device=device)
    assert torch.equal(rounded(weight, weight_type, torch.bfloat16), weight)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 2**13), (torch.float16, 2**-17), (torch.bfloat16, 2**100), (torch.float32, 2**-90)],
)
def test_huge_and_tiny_weights_round_as_well_as_others(device, name, dtype, size):
    weight = (torch.randn(32, 256) * float(size)).to(device, dtype)
    ordinary = (weight.double() / float(size)).to(dtype)
    layer_dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    error, usual = (relative_error(rounded(w, name, layer_dtype), w) for w in (weight, ordinary))
    assert error == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "int3-fzp"])
def test_zeros_stay_zero(device, name):
    weight = torch.randn(8, 128, device=device).half()
    weight[0], weight[:, :64] = 0, 0
    result = Linear.from_float(weight, name).dequantize()
    assert not result[weight == 0].any() and result[1:].any()
    assert not Linear.from_float(torch.zeros_like(weight), name).dequantize().any()


@pytest.mark.parametrize("dtype", DTYPES)
@given(config=configs(), n=st.integers(1, 140), k=st.integers(1, 300))
def test_any_format_rounds_and_packs_without_further_loss(device, dtype, config, n, k):
    skip_if_unsupported(dtype, device)
    weight = torch.randn(k, n).to(device, dtype).T
    result = rounded(weight, config)
    assert result.device == weight.device and relative_error(result, weight) < 1
    packed = Linear.from_float(weight, config).dequantize()
    torch.testing.assert_close(packed, result, rtol=2**-21, atol=0)  # each side rounds up to four times


@pytest.mark.parametrize("name", ["int4-b5x32-zp", "int2-tensor", "nvfp4"])
def test_chunks_do_not_change_the_result(monkeypatch, name):
    weight = torch.randn(37, 100)
    whole = rounded(weight, name)
    monkeypatch.setattr(quantize_module, "_CPU_CHUNK", 300)
    assert torch.equal(rounded(weight, name), whole)


@pytest.mark.parametrize("name", ["int4-g32-zp", "int1", "nvfp4", "fp8-block"])
def test_default_device_and_dtype_do_not_matter(device, name):
    weight = torch.randn(8, 64, device=device).half()
    expected = Linear.from_float(weight, name).dequantize()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert torch.equal(Linear.from_float(weight, name).dequantize(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite_are_refused(device, value):
    weight = torch.randn(8, 64, device=device)
    weight[3, 5] = value
    with pytest.raises(ValueError, match=rf"weight must be finite.* got {value} at \[3, 5\]"):
        quantize(weight, "int4-g32")


@pytest.mark.parametrize(
    ("weight", "config", "message"),
    [
        ([[1.0]], "int4", "weight must be a tensor, got list"),
        (torch.ones(4, 4, dtype=torch.int8), "int4", "weight must be .* got torch.int8"),
        (torch.ones(4), "int4", r"weight must have shape .* got \[4\]"),
        (torch.ones(4, 0), "int4", "in_features .* got 0"),
        (torch.ones(4, 4, device="meta"), "int4", "with data.* meta"),
        (torch.ones(4, 4), {"weight": "int4"}, "config must be a QuantConfig"),
        (torch.full((4, 4), 1e9), "int4-scale:float16", r"1e\+09, too much for float16 scales"),
    ],
)
def test_bad_arguments(weight, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(weight, config)
