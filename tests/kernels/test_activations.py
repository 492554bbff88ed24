"""Products with 8-bit and rotated activations, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import Linear, QuantConfig, _ops, transform
from humming.quantize import dequantize
from tests.support.reference import (
    DTYPES,
    FP8_WEIGHTS,
    INPUT_DTYPES,
    INTEGERS,
    SCALE_DTYPES,
    assert_layer,
    assert_output,
    assert_weight,
    bfloat16_if_any,
    configs,
    families,
    fp8_sum_error,
    input_values,
    minifloat_values,
    random_layer,
    random_tensors,
    skip_if_unsupported,
    to_stream,
)

ROTATIONS = (None, None, None, 2, 8, 32, 128, 512)
SPECIALIZED = ["fp8-afp8", "fp8-block-afp8-ag128", "int8-aint8", "int4-g128-afp8", "int4-g128-aint8", "mxfp4-afp8"]


def check_layer(config, m, n, k, dtype, device, **keys):
    layer, weight = random_layer(config, n, k, dtype, device, bias=True, **keys)
    assert_weight(layer.dequantize(), weight)
    on_cpu = {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
    layer_config, packed = transform.repack(on_cpu, config, n, k, dtype, keys.get("fold", True))
    assert layer_config == layer.layer_config
    assert all(torch.equal(tensor, getattr(layer, name).cpu()) for name, tensor in packed.items())
    assert_layer(layer, torch.randn(m, k, device=device).to(dtype), weight)
    return layer


@pytest.mark.parametrize("activation", INPUT_DTYPES)
def test_every_weight_type(device, activation):
    for weight in INTEGERS if activation == "int8" else FP8_WEIGHTS:
        for scales in ("", "-g128", "-g32-zp" if weight in INTEGERS else "-g32"):
            check_layer(f"{weight}{scales}-a{activation}", 3, 67, 203, torch.float16, device)


@settings(max_examples=100)
@given(
    configs([None, *INPUT_DTYPES], ROTATIONS),
    st.integers(0, 40),
    st.integers(1, 200),
    st.integers(1, 600),
    st.booleans(),
)
def test_any_format_and_shape(device, config, m, n, k, bfloat16):
    torch.manual_seed(0)
    k += -k % (config.hadamard_block_size or 1)
    check_layer(config, m, n, k, bfloat16_if_any(device) if bfloat16 else torch.float16, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("name", ["mxfp4-afp8", "mxfp4-afp8-ag32-apow2", "mxfp4-scale2:channel-afp8-ag128"])
def test_mxfp4_folded_or_not(device, name, fold, dtype):
    assert check_layer(name, 29, 130, 300, dtype, device, fold=fold).layer_config.folded == fold


@pytest.mark.parametrize("name", ["int4-g32-afp8", "int4-g128-zp-aint8-astatic-azp", "int3-g64-fzp-afp8-atensor-h16"])
@pytest.mark.parametrize("even", [True, False])
def test_act_order(device, name, even):
    g_idx = torch.randperm(384) // 128 if even else torch.randint(5, (384,))
    assert check_layer(name, 5, 70, 384, torch.float16, device, g_idx=g_idx, groups=5).layer_config.reordered


@pytest.mark.parametrize(
    "inputs", ["afp8", "afp8-ag32", "afp8-ag128", "aint8-ag64", "aint8-atensor", "aint8-astatic-azp"]
)
def test_every_weight_scale_against_each_activation_scale(device, inputs):
    kinds = ["", "-tensor", "-zp", "-fzp", "-g16", "-g48-zp", "-g64-fzp", "-g256", "-b48x128", "-g32-scale2:channel"]
    for scales in kinds + [f"-g128-scale:{name}" for name in SCALE_DTYPES]:
        check_layer(f"int4{scales}-{inputs}", 9, 70, 328, torch.float16, device)


@pytest.mark.parametrize("name", [*SPECIALIZED, "int4-g128-h128", "nvfp4-afp8-h16"])
def test_token_counts(device, name):
    layer, weight = random_layer(name, 264, 1024, bfloat16_if_any(device), device, bias=True)
    for m in (0, 1, 7, 16, 33, 129, 300):
        assert_layer(layer, torch.randn(m, 1024, device=device).to(layer.dtype), weight)


@pytest.mark.parametrize("name", ["fp8-afp8", "int3-g32-aint8-ag32", "int4-g128-h8"])
def test_activation_layouts(device, name):
    layer, weight = random_layer(name, 72, 200, torch.float16, device, bias=True)
    data = torch.randn(4000, device=device).half()
    wider = data.view(10, 400)[:, :200]
    unaligned = data[1:601].view(3, 200)
    transposed = data.view(200, 20).T
    for x in (wider, unaligned, transposed, data[:200], data[:200].expand(3, 200), data.view(2, 10, 200)[:, :3]):
        assert_layer(layer, x, weight)


# ---- Accumulation ----


@pytest.mark.parametrize(
    "name",
    [
        *SPECIALIZED,
        "float8e5m2-afloat8e5m2",
        "float6e3m2-g32-afp8-ag32",
        "int2-g16-afloat8e5m2-ag64",
        "int4-g64-zp-afp8",
        "int4-g128-fzp-afp8-ag128",
        "int8-g128-zp-aint8-ag32",
        "int5-g32-fzp-aint8-astatic-azp",
    ],
)
def test_sums_of_small_integers_are_exact(device, name):
    """No partial accumulator needs more than FP8 tensor cores' 14 bits, and no accumulator more than fp32's 24."""
    config = QuantConfig.parse(name)
    n = 72
    k = 1160
    tensors, _ = random_tensors(config, n, k, torch.float16, device)
    exponents = torch.randint_like(tensors["weight_scale"], 2)
    tensors["weight_scale"] = exponents + 125 if exponents.dtype == torch.uint8 else (exponents + 1) / 4
    if config.float_zero_point:
        tensors["zero_point"] = (tensors["zero_point"] * 2).round() / 2
    if config.weight.is_floating_point_type:
        small = [
            code for code, value in enumerate(minifloat_values(config.weight)) if abs(value) <= 6 and value * 2 % 1 == 0
        ]
        tensors["weight"] = to_stream(torch.tensor(small)[torch.randint(len(small), (n, k))], config.weight.num_bits)
    layer = Linear.from_quantized(tensors, config, k, torch.float16, device)
    weight = dequantize(tensors, config, n, k).double().to(device)

    for m in (1, 40):
        codes = torch.randint(-1, 3, (m, k), device=device).float().to(INPUT_DTYPES[str(config.activation)])
        shape = (1,) if config.activation_scale_type else (m, math.ceil(k / (config.activation_group_size or k)))
        scale = torch.randint(1, 3, shape, device=device) / 16
        expected = (input_values(codes, config, scale, layer.input_zero_point) @ weight.T).half()
        for layer.plan in families(device):
            assert torch.equal(layer(codes, input_scale=scale), expected)


@pytest.mark.parametrize("name", ["fp8-afp8", "fp8-block-afp8-ag128", "int4-g128-afp8", "int4-afp8", "mxfp4-afp8"])
def test_long_fp8_sums_with_a_mean(device, name):
    """Activations and half of the rows are positive, so every truncation errs the same way."""
    skip_if_unsupported(torch.float16, device, name)
    source = torch.randn(64, 16384, device=device) / 64
    source[::2].abs_()
    layer = Linear.from_float(source.half(), name)
    for m in (1, 130):
        assert_layer(layer, (torch.randn(m, 16384, device=device) + 2).half(), layer.dequantize())


@pytest.mark.parametrize(("interval", "passes"), [(32, True), (128, True), (2048, False)])
def test_the_fp8_bound_admits_only_frequent_moves_to_fp32(interval, passes):
    def cut(values, largest):
        unit = torch.exp2(largest.log2().floor() - 13)
        return (values / unit).trunc() * unit

    x, weight = ((torch.randn(8, 4096) + 1).to(torch.float8_e4m3fn).double() for _ in range(2))
    weight[:4] -= 1
    total = 0
    for products in (x[:, None] * weight).split(interval, -1):
        running = torch.zeros(8, 8, 1, dtype=torch.float64)
        for chunk in products.split(32, -1):
            addends = torch.cat([running, chunk], -1)
            running = cut(addends, addends.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
            running = cut(running, running.abs() + 1e-30)
        total += running[..., 0]
    assert ((total - x @ weight.T).abs() <= fp8_sum_error(x, weight)).all() == passes


def test_the_longest_int8_sum_fits(device):
    k = 2**17 - 128
    tensors = {"weight": torch.zeros(8, k // 4, dtype=torch.int32), "weight_scale": torch.full((8,), 2.0**-10)}
    layer = Linear.from_quantized(tensors, "int8-aint8", k, torch.float16, device)
    codes = torch.full((2, k), -128, device=device).char()
    scale = torch.full((2, 1), 2.0**-11, device=device)
    for layer.plan in families(device):
        assert layer(codes, input_scale=scale).tolist() == [[1023] * 8] * 2


# ---- Rows of zeros, NaN and infinity ----


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*SPECIALIZED, "int8-aint8-atensor", "int4-g32-fzp-afloat8e5m2-ag32-apow2-h32"])
def test_a_row_of_zeros_gives_the_bias(device, dtype, name):
    layer, _ = random_layer(name, 192, 256, dtype, device, bias=True)
    x = torch.randn(8, 256, device=device).to(dtype)
    x[2] = 0
    for layer.plan in families(device):
        assert torch.equal(layer(x)[2], layer.bias) and torch.equal(layer(x[2]), layer.bias)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", [*SPECIALIZED, "int4-g32-zp-aint8-ag32-apow2", "fp8-afp8-astatic", "int4-h8"])
def test_a_bad_row_spoils_no_other(device, name, value):
    layer, _ = random_layer(name, 72, 200, torch.float16, device)
    clean = torch.randn(8, 200, device=device).half()
    clean[5:] = 0
    spoiled = clean.clone()
    spoiled[5:7], spoiled[7, 150] = value, value
    for layer.plan in families(device):
        assert torch.equal(layer(spoiled)[:5], layer(clean)[:5])
        saturates = value == math.inf and "astatic" in name
        assert (layer(spoiled)[5:].isfinite() == saturates).all()


# ---- Packing ----


@pytest.mark.parametrize(
    "scale_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.uint8], ids=str
)
def test_group_scales_are_kept_to_the_bit(device, scale_dtype):
    name = {torch.float8_e4m3fn: "-scale:float8e4m3", torch.uint8: "-scale:float8e8m0"}.get(scale_dtype, "")
    tensors, _ = random_tensors(f"int4-g32{name}-aint8", 512, 96, torch.float16, device)
    scale = torch.randint(255, (512, 3 * scale_dtype.itemsize), dtype=torch.uint8)
    scale *= scale.view(scale_dtype).float().isfinite().repeat_interleave(scale_dtype.itemsize, 1)
    layer = Linear.from_quantized({**tensors, "weight_scale": scale.view(scale_dtype)}, f"int4-g32{name}-aint8")
    assert torch.equal(layer.state_dict()["weight_scale"].view(torch.uint8).cpu(), scale)


@pytest.mark.parametrize("name", ["int8", "int4-g48-zp-scale2:channel", "int3-b3x32-fzp"])
def test_packing_sums_each_row_for_an_activation_zero_point(device, name):
    for g_idx in (None, torch.randint(7, (203,)))[: 1 + ("-" in name)]:
        layer, weight = random_layer(
            f"{name}-aint8-astatic-azp",
            64,
            203,
            torch.float16,
            device,
            g_idx=g_idx,
            groups=None if g_idx is None else 7,
        )
        assert_weight(layer.weight_scale[192:256].view(torch.float32), weight.sum(1))


def mxfp4_tensors(exponents, zero_groups=()):
    """Row 1 has these scales, and codes of plus or minus zero in some groups."""
    tensors, _ = random_tensors("mxfp4", 3, 32 * len(exponents) - 3, torch.float16, "cpu")
    tensors["weight_scale"][1] = torch.tensor(exponents)
    for group in zero_groups:
        tensors["weight"][1, 4 * group : 4 * group + 4] &= 0x08888888
    tensors["weight"][1, -1] |= 0x77700000  # past the row's end
    return tensors, 3, 32 * len(exponents) - 3


@pytest.mark.parametrize(
    ("exponents", "zero_groups", "folds"),
    [
        ([115, 126, 120], [], True),
        ([115, 127, 120], [], False),
        ([0, 11, 5], [], True),
        ([254, 115, 126, 0], [0, 3], True),
        ([254, 115, 126, 0], [0], False),
        ([3, 250, 77], [0, 1, 2], True),
    ],
)
def test_mxfp4_is_folded_only_if_that_is_exact(device, exponents, zero_groups, folds):
    skip_if_unsupported(torch.bfloat16, device, "mxfp4-afp8")
    tensors, n, k = mxfp4_tensors(exponents, zero_groups)
    layer = Linear.from_quantized(tensors, "mxfp4-afp8", k, torch.bfloat16, device)
    assert layer.layer_config.folded == transform.can_fold(tensors, "mxfp4-afp8", n, k) == folds
    assert torch.equal(layer.state_dict()["weight_scale"].cpu(), tensors["weight_scale"])
    weight = dequantize(tensors, "mxfp4", n, k).to(device)
    assert torch.equal(layer.dequantize(), weight)
    if max(exponents) > 100:  # a GPU may flush the subnormal weights of the others
        assert_layer(layer, torch.randn(4, k, device=device).bfloat16(), weight)
    if not folds:
        standard = tensors["weight"].to(device), tensors["weight_scale"].to(device), None, None, None
        with pytest.raises(ValueError, match=r"span at most 2\^11 .* row 1"):
            _ops.repack(*standard, layer.layer_config.format_code | 1 << 55, n, k)


@pytest.mark.parametrize("name", SPECIALIZED)
def test_scratch_is_the_quantized_activations_and_little_else(gpu, name):
    m, n, k = 2048, 4096, 4096
    layer, weight = random_layer(name, n, k, torch.float16, gpu)
    x = torch.randn(m, k, device=gpu).half()
    out = torch.empty(m, n, device=gpu, dtype=torch.float16)
    torch.cuda.reset_peak_memory_stats()
    layer(x, out=out)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1.25 * m * k
    assert_output(out[::97], layer, x[::97], weight)
