"""quantize_activations, and gemm's arguments for activations."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import QuantConfig
from humming.config import Format, LayerConfig
from humming.hadamard import rotate
from tests.support.reference import (
    DTYPES,
    INPUT_DTYPES,
    assert_output,
    assert_within,
    configs,
    families,
    quantize_inputs,
    random_layer,
    rotated,
    skip_if_unsupported,
)

ops = torch.ops.humming
N, K = 24, 200


def code_of(config, dtype=torch.float16):
    return LayerConfig(QuantConfig.parse(config), dtype, 1, 512).format_code


def assert_quantizes(x, config, scale=None, zero_point=None):
    config = QuantConfig.parse(config)
    skip_if_unsupported(x.dtype, x.device, config)
    actual = ops.quantize_activations(x, code_of(config, x.dtype), scale, zero_point)
    for got, wanted in zip(actual, quantize_inputs(x, config, scale, zero_point), strict=True):
        assert got.dtype == wanted.dtype and got.is_contiguous()
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=100)
@given(
    config=configs(INPUT_DTYPES, (None, None, 2, 4, 16, 64, 256, 512)),
    batch=st.lists(st.integers(0, 9), max_size=2),
    k=st.integers(1, 700) | st.sampled_from([4096, 20000]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_codes_and_scales_to_the_bit(device, config, batch, k, dtype):
    torch.manual_seed(0)
    k += -k % (config.hadamard_block_size or 1)
    x = (torch.randn(*batch, k) * torch.exp2(torch.randint(-20, 10, (*batch, 1)))).to(device, dtype)
    scale = torch.tensor([0.013], device=device) if config.activation_scale_type == "static" else None
    zero_point = torch.tensor([-31], device=device).int() if config.activation_zero_point else None
    assert_quantizes(x, config, scale, zero_point)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", INPUT_DTYPES)
def test_every_16_bit_value(device, dtype, activation):
    """Ties, subnormals, saturation, infinities and NaNs."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(-1, 64)
    assert_quantizes(x, f"int4-a{activation}-astatic", torch.ones(1, device=device))
    for options in ("", "-ag32-apow2", "-atensor"):
        assert_quantizes(x, f"int4-a{activation}{options}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2**power for power in range(1, 10)])
def test_the_rotation_is_by_the_sylvester_matrix(device, dtype, size):
    skip_if_unsupported(dtype, device)
    signs = torch.tensor([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)])
    matrix = signs.to(device).double() / math.sqrt(size)
    config = QuantConfig("int4", hadamard_block_size=size)
    x = torch.randn(5, 3 * size, device=device).to(dtype)
    blocks = x.double().view(5, 3, size)
    bound = (math.log2(size) + 2) * 2.0**-24 * (blocks.abs() @ matrix.abs()).flatten(1)
    for result in (rotated(x, config), rotate(x, size)):
        assert_within(result, (blocks @ matrix).flatten(1), bound)
    result, scales = ops.quantize_activations(x, code_of(config, dtype))
    assert torch.equal(result, rotated(x, config).to(dtype)) and scales.numel() == 0


FUNCTIONS = [
    ((), lambda a, b: a * b),
    ((), lambda a, b: F.silu(a) * b),
    ((), lambda a, b: F.gelu(a) * b),
    ((), lambda a, b: F.gelu(a, approximate="tanh") * b),
    ((), lambda a, b: a.relu().square() * b),
    ((2, 1.702, 1), lambda a, b: (u := a.clamp_max(2)) * (1.702 * u).sigmoid() * (b.clamp(-2, 2) + 1)),
    ((2,), lambda a, b: F.silu(a).clamp_max(2) * b.clamp(-2, 2)),
    ((0, 2, 3), lambda a, b: 2 * (a / 2).tanh() * a.sigmoid() * 3 * (b / 3).tanh()),
]


@pytest.mark.parametrize("function", range(len(FUNCTIONS)))
def test_activation_functions(device, function):
    """The function is good to a few last places of its fp32 operands; then comes one rounding, to fp16 or to int8."""
    (numbers, formula) = FUNCTIONS[function]
    x = (torch.randn(7, 2 * K, device=device) * 2).half()
    wide = x.double()
    for gating, (a, b) in enumerate([(wide, 1), wide.chunk(2, 1), (wide[:, ::2], wide[:, 1::2])]):
        if numbers and not gating:
            continue
        expected = formula(a, b)
        slack = 2.0**-19 * (1 + a.square()) * (1 + abs(b))
        result, _ = ops.quantize_activations(x, code_of("int4"), None, None, function, gating, *numbers)
        assert_within(result, expected, 2.0**-11 * expected.abs() + slack)
        codes, scale = ops.quantize_activations(x, code_of("int4-aint8"), None, None, function, gating, *numbers)
        assert_within(scale * 127, expected.abs().amax(1, keepdim=True), slack.amax(1, keepdim=True))
        assert_within(codes * scale.double(), expected, scale / 2 + slack)


@pytest.mark.parametrize("k", [8, 256, 776, 2880])
@pytest.mark.parametrize(
    "name", ["int4", "int4-aint8", "int4-afp8-astatic", "int4-afp8-ag128", "int4-aint8-ag32-apow2"]
)
def test_a_gate_gives_the_same_bits_in_either_order_of_columns(device, name, k):
    """On a GPU, the two orders take different kernels."""
    skip_if_unsupported(torch.float16, device, name)
    x = (torch.randn(37, 2, k, device=device) * 2).half()
    x[5, 0, 3] = math.nan
    scale = torch.full((1,), 0.01, device=device) if "static" in name else None
    split, interleaved = (
        ops.quantize_activations(rows.flatten(1), code_of(name), scale, None, 1, gating)
        for gating, rows in ((1, x), (2, x.mT))
    )
    for got, wanted in zip(split, interleaved, strict=True):
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [72, 256])
@pytest.mark.parametrize("options", ["", "-ag128", "-ag32-apow2"])
def test_many_short_rows(device, options, k):
    assert_quantizes(torch.randn(4099, k, device=device).half(), f"int4-aint8{options}")


# ---- Activations that are already quantized ----

VIEWS = [
    lambda t: t,
    lambda t: t.mT.contiguous().mT,
    lambda t: t.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
]


@pytest.mark.parametrize(
    "name",
    [
        "fp8-afp8",
        "fp8-block-afp8-ag128",
        "int4-g32-aint8-ag32-h8",
        "int4-afloat8e5m2-atensor",
        "int8-aint8-astatic-azp",
    ],
)
def test_gemm_takes_quantized_activations_with_any_strides(device, name):
    layer, weight = random_layer(name, N, K, torch.float16, device, bias=True)
    for x in (torch.randn(2, m, K, device=device).half() for m in (1, 35, 0)):
        codes, scales = layer.quantize_input(x)
        for view in VIEWS:
            arguments = dict(
                x=view(codes.view(torch.uint8)).view(codes.dtype),
                input_scale=view(scales) if scales.dim() > 1 else scales[0],
            )
            for layer.plan in families(device):
                assert_output(layer(**arguments), layer, x, weight)
            assert torch.equal(layer(**arguments, out=x.new_empty(*x.shape[:-1], N)), layer(**arguments))


def test_one_scale_may_be_broadcast_over_tokens(device):
    layer, _ = random_layer("int8-aint8-ag64", N, K, torch.float16, device)
    codes = torch.randint(-128, 128, (5, K), device=device).char()
    scales = torch.tensor(0.01, device=device).expand(5, 4)
    assert torch.equal(layer(codes, input_scale=scales), layer(codes, input_scale=scales.contiguous()))


# ---- Refusals ----


def gemm_arguments(name, device, quantized):
    layer, _ = random_layer(name, N, K, torch.float16, device)
    x = torch.randn(6, K, device=device).half()
    x, scale = layer.quantize_input(x) if quantized else (x, layer.input_scale)
    packed = dict(
        weight=layer.weight, weight_scale=layer.weight_scale, bias=None, format=layer.layer_config.format_code
    )
    return dict(x=x, **packed, n=N, k=K, plan=0, x_scale=scale, x_zero_point=layer.input_zero_point)


@pytest.mark.parametrize(
    ("name", "quantized", "argument", "change", "message"),
    [
        (
            "int8-aint8",
            True,
            "x_scale",
            lambda _: None,
            r"x_scale must be a float32 tensor of shape \[6, 1\] .* got None",
        ),
        ("int8-aint8", True, "x_scale", lambda t: t.half(), "x_scale must have dtype float32, got float16"),
        ("int8-aint8", True, "x_scale", lambda t: t[:1], r"x_scale must have shape \[6, 1\], got \[1, 1\].* per token"),
        ("int8-aint8-ag64", True, "x_scale", lambda t: t.T, r"x_scale must have shape \[6, 4\], got \[4, 6\]"),
        ("int8-aint8-atensor", True, "x_scale", lambda t: t.expand(6), r"x_scale must have shape \[1\], got \[6\]"),
        ("int8-aint8", True, "x", lambda t: t.view(torch.float8_e5m2), "dtype float16 or int8, got float8_e5m2"),
        ("int8-aint8", True, "x", lambda t: t.half(), "x_scale must be None"),
        ("int8", False, "x", lambda t: t.char(), "x must have dtype float16, got int8"),
        ("int8-aint8-astatic", False, "x_scale", lambda _: None, r"x_scale must be a float32 tensor of shape \[1\]"),
        ("int8-aint8-astatic-azp", False, "x_zero_point", lambda _: None, "x_zero_point must be an int32 tensor"),
        ("int8-aint8-astatic-azp", False, "x_zero_point", lambda t: t.char(), "x_zero_point must have dtype int32"),
        ("int8-aint8-astatic-azp", False, "format", lambda code: code ^ 1 << 50, "x_zero_point must be None"),
        ("int8-aint8", False, "k", lambda _: 2**17, "k must be at most 130944 under int8"),
        ("int8-h8", False, "format", lambda code: code + (1 << 51), "multiple of the Hadamard block, 16, got 200"),
    ],
)
def test_gemm_says_what_it_expected(device, name, quantized, argument, change, message):
    arguments = gemm_arguments(name, device, quantized)
    ops.gemm(**arguments)
    with pytest.raises(ValueError, match=message):
        ops.gemm(**arguments | {argument: change(arguments[argument])})


def test_scales_on_another_device_are_refused(gpu):
    arguments = gemm_arguments("int8-aint8-astatic-azp", gpu, False)
    for name in ("x_scale", "x_zero_point"):
        with pytest.raises(ValueError, match=f"{name} must be on the device of x"):
            ops.gemm(**arguments | {name: arguments[name].cpu()})


def test_out_must_not_overlap_the_scales(device):
    arguments = gemm_arguments("int8-aint8", device, True)
    out = torch.zeros(6, N, device=device).half()
    with pytest.raises(ValueError, match="out must not overlap x_scale"):
        ops.gemm_out(out, **arguments | {"x_scale": out.view(torch.float32)[:, :1]})


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("int4", dict(activation_scale=1), "input_scale = 1, expected 0"),
        ("int4-aint8", dict(activation_scale=6), "input_scale = 6, expected 0 to 5"),
        ("int4-g32-aint8-ag32", dict(reordered=1), "input_scale = 3, .* with a column order"),
        ("int4-aint8-astatic", dict(activation_power_of_two=1), "power_of_two = 1"),
        ("int4-afp8-astatic", dict(activation_zero_point=1), "input_zero_point = 1"),
        ("int4", dict(log2_hadamard=10), "log2_hadamard = 10, expected 0 to 9"),
        ("fp8", dict(activation=1), "no int8 with float weights"),
        ("int5", dict(activation=2), "weights that FP8 cannot hold"),
        ("float8e3m4", dict(activation=3), "weights that FP8 cannot hold"),
        ("mxfp4-afloat8e5m2", dict(folded=1), "folded = 1"),
    ],
)
def test_unsupported_format_codes(name, fields, message):
    with pytest.raises(ValueError, match=message):
        ops.quantize_activations(torch.ones(512).half(), Format.decode(code_of(name))._replace(**fields).encode())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(x=torch.ones(8).char()), "x must have dtype float16, got int8"),
        (dict(x=torch.ones(()).half()), r"x must have shape \[..., k\], got \[\]"),
        (dict(x=torch.ones(3, 0).half()), "k must be from 1"),
        (dict(x=torch.ones(9).half(), gating=1), r"x must have shape \[..., 2 \* k\], got \[9\]"),
        (dict(gating=2), "multiple of the Hadamard block, 8, got 4"),
        (dict(x_scale=torch.ones(1)), "x_scale must be None"),
        (dict(function=8), "function must be from 0 to 7, got 8"),
        (dict(gating=3), "gating must be 0 to 2"),
        (dict(function=5, limit=1, alpha=1), "function 5 is always gated"),
        (dict(function=6, gating=1), "limit of function 6 must be positive"),
        (dict(function=7, gating=1, alpha=math.nan), "alpha of function 7 must be positive and finite"),
    ],
)
def test_quantize_activations_says_what_it_expected(change, message):
    with pytest.raises(ValueError, match=message):
        ops.quantize_activations(**dict(x=torch.ones(8).half(), format=code_of("int8-aint8-h8")) | change)


@pytest.mark.parametrize(
    "name",
    ["int8-aint8-astatic-azp", "mxfp4-afp8-ag64", "int4-g32-scale:float32-aint8", "nvfp4-afp8-atensor", "int4-h8"],
)
def test_fake_kernels_agree_with_the_real_ones(device, name):
    plain, quantized = (gemm_arguments(name, device, quantized) for quantized in (False, True))
    rest = (plain["format"], N, K)
    static = (plain["x_scale"], plain["x_zero_point"])
    standard = [
        tensor if tensor.numel() else None for tensor in ops.unpack(plain["weight"], plain["weight_scale"], *rest)
    ]
    for op, arguments in [
        (ops.repack, (*standard, *rest)),
        (ops.quantize_activations, (plain["x"], plain["format"], *static)),
        (ops.quantize_activations, (plain["x"].view(3, 1, -1), plain["format"], *static, 1, 1)),
        (ops.gemm, tuple(plain.values())),
        (ops.gemm, tuple(quantized.values())),
    ]:
        utils = ("test_faketensor",) if "fp8" in name else ("test_schema", "test_faketensor")  # it cannot compare FP8
        assert set(torch.library.opcheck(op.default, arguments, test_utils=utils).values()) == {"SUCCESS"}


# ---- quantize_activations_out ----


def out_arguments(name, device, rows=5):
    layer = random_layer(name, N, 256, torch.float16, device)[0]
    x = torch.randn(rows, 512, device=device).half()
    codes, scales = ops.quantize_activations(x, layer.layer_config.format_code, layer.input_scale, None, 1, 1)
    is_dynamic = layer.config.activation and layer.input_scale is None
    arguments = {
        "out": torch.zeros(rows, 300, device=device).to(codes.dtype)[:, 3:259],
        "out_scale": scales.new_zeros(scales.shape[::-1]).t() if is_dynamic else None,
        "x": x,
        "format": layer.layer_config.format_code,
        "x_scale": layer.input_scale,
    }
    return arguments | {"function": 1, "gating": 1}, codes, scales


@pytest.mark.parametrize("used", [None, 0, 3, 99])
@pytest.mark.parametrize("name", ["int4-h32", "int4-aint8", "int4-afp8-ag64", "int4-aint8-astatic"])
def test_out_writes_the_rows_in_use(device, name, used):
    arguments, codes, scales = out_arguments(name, device)
    count = None if used is None else torch.tensor([used], dtype=torch.int32, device=device)
    ops.quantize_activations_out(**arguments, used_rows=count)
    for result, expected in ((arguments["out"], codes), (arguments["out_scale"], scales)):
        if result is not None:
            assert torch.equal(result[:used].float(), expected[:used].float())
            assert used is None or not result[used:].float().any()


def test_out_takes_a_scale_per_tensor_and_no_rows(device):
    arguments, codes, scales = out_arguments("int4-aint8-atensor", device)
    ops.quantize_activations_out(**arguments)
    assert torch.equal(arguments["out"], codes) and torch.equal(arguments["out_scale"], scales)
    ops.quantize_activations_out(**out_arguments("int4-aint8", device, rows=0)[0])
    utils = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.quantize_activations_out.default, (), arguments, test_utils=utils)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"out": a["out"][1:]}, r"out must have shape \[5, 256\]"),
        (lambda a: {"out": a["out"].half()}, "out must have dtype int8"),
        (lambda a: {"out": a["out"].t().contiguous().t()}, "out must have adjacent columns"),
        (lambda a: {"out": a["out"][:1].expand(5, -1)}, "out must not overlap itself"),
        (lambda a: {"out": a["x"].view(torch.int8)[:, :256]}, "out must not overlap x"),
        (lambda a: {"out_scale": None}, "out_scale must be a float32 tensor"),
        (lambda a: {"out_scale": a["out_scale"][1:]}, r"out_scale must have shape \[5, 1\]"),
        (lambda a: {"x": a["x"][None]}, "x must have 2 dimensions"),
        (lambda a: {"used_rows": a["x"].new_ones(1).long()}, "used_rows must have dtype int32"),
    ],
)
def test_out_refuses(device, change, message):
    arguments = out_arguments("int4-aint8", device)[0]
    with pytest.raises(ValueError, match=message):
        ops.quantize_activations_out(**arguments | change(arguments))
