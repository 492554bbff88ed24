"""torch.ops.humming, called directly, with format codes written from the documentation."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import humming  # noqa: F401  (loads the operators)
from tests.support.reference import (
    DTYPES,
    assert_product,
    assert_weight,
    minifloat_values,
    skip_if_unsupported,
    to_stream,
)

ops = torch.ops.humming
FP16, BF16, FP32, E4M3, E8M0 = SCALE_TYPES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)


@dataclass(frozen=True)
class Format:
    bits: int = 4
    exponent_bits: int = 0
    dtype: torch.dtype = FP16
    scale_type: torch.dtype = FP16
    zero_point: int = 0
    second_scale: int = 0
    reordered: bool = False
    group_size: int = 32
    group_size_n: int = 1

    @property
    def code(self):
        types = (self.dtype == BF16) << 7 | SCALE_TYPES.index(self.scale_type) << 8
        extras = self.zero_point << 11 | self.second_scale << 13 | self.reordered << 15
        return (
            self.bits | self.exponent_bits << 4 | types | extras | self.group_size // 16 << 16 | self.group_size_n << 30
        )


NVFP4 = Format(exponent_bits=2, scale_type=E4M3, group_size=16)
MXFP4 = Format(exponent_bits=2, scale_type=E8M0)
EVERYTHING = Format(bits=3, zero_point=1, second_scale=2, reordered=True)


def as_operand(scale, scale_type):
    scale = scale.float().to(scale_type)
    return scale.view(torch.uint8) if scale_type.itemsize == 1 else scale


def random_weight(fmt, n, k, device):
    """repack's five inputs, with positive scales that every type holds exactly, and their float64 weight."""
    skip_if_unsupported(fmt.dtype, device)
    order = None
    position = torch.arange(k)
    if fmt.reordered:
        order = torch.randperm(math.ceil(k / 128 + 1) * 128).int() - 5  # padding on both sides of [0, k)
        position = order.argsort()[5 : k + 5]
    columns = len(order) if fmt.reordered else k
    group = position // (fmt.group_size or columns)
    groups = math.ceil(columns / (fmt.group_size or columns))

    codes = torch.randint(2**fmt.bits, (n, k))
    zero_point = None
    largest = 1
    if fmt.exponent_bits:
        name = f"float{fmt.bits}e{fmt.exponent_bits}m{fmt.bits - 1 - fmt.exponent_bits}"
        table = torch.tensor(minifloat_values(name), dtype=torch.float64)
        codes[table[codes].isnan()] = 0
        values = table[codes]
        largest = table.nan_to_num().max().item()
    else:
        zero = torch.full((n, groups), 2 ** (fmt.bits - 1))
        if fmt.zero_point == 1:
            zero = torch.randint(2**fmt.bits, (n, groups))
            zero_point = to_stream(zero.T, fmt.bits).T
        elif fmt.zero_point == 2:
            zero = zero_point = (torch.rand(n, groups) * 2**fmt.bits).to(fmt.dtype)
        values = codes - zero.double()[:, group]

    shape = (math.ceil(n / (fmt.group_size_n or n)), groups)
    scale = torch.exp2(torch.randint(-6, -2, shape).double())
    if fmt.scale_type != E8M0:
        scale *= 1 + torch.randint(8, shape) / 8
    second = [None, torch.rand(1) / largest, torch.rand(n) / largest][fmt.second_scale]
    weight = values * scale[torch.arange(n) // (fmt.group_size_n or n)][:, group]
    weight *= 1 if second is None else second.double()[:, None]
    standard = to_stream(codes, fmt.bits), as_operand(scale, fmt.scale_type), zero_point, second, order
    return [None if tensor is None else tensor.to(device) for tensor in standard], weight.to(device)


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted is None:
            assert got.numel() == 0
        else:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
            assert torch.equal(got.view(integer).cpu(), wanted.view(integer).cpu())


def assert_repacks_to_itself(packed, *description):
    standard = [tensor if tensor.numel() else None for tensor in ops.unpack(*packed, *description)]
    assert_same_bits(ops.repack(*standard, *description), packed)


def check_every_operator(fmt, m, n, k, device):
    standard, weight = random_weight(fmt, n, k, device)
    description = fmt.code, n, k
    packed = ops.repack(*standard, *description)
    assert_same_bits(ops.unpack(*packed, *description), standard)
    assert_same_bits(ops.repack(*[None if t is None else t.cpu() for t in standard], *description), packed)

    dequantized = ops.dequantize(*packed, *description)
    assert_weight(dequantized, weight)
    assert torch.equal(ops.dequantize(*packed, *description, False), dequantized.to(fmt.dtype))

    x = (torch.randn(m, k) / max(1, weight.abs().max().item())).to(device, fmt.dtype)
    bias = torch.randn(n).to(device, fmt.dtype)
    assert_product(ops.gemm(x, *packed, bias, *description), x, weight, bias, 1 + (fmt.zero_point == 2))


# ---- Formats ----


@pytest.mark.parametrize("bits", range(1, 9))
def test_every_weight_type(device, bits):
    for zero_point in range(3):
        check_every_operator(Format(bits, zero_point=zero_point), 3, 67, 203, device)
    for exponent_bits in range(1, bits if bits >= 3 else 0):
        check_every_operator(Format(bits, exponent_bits, BF16), 3, 67, 203, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fmt", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])
def test_one_byte_scales(device, fmt, dtype):
    check_every_operator(replace(fmt, dtype=dtype), 29, 130, 300, device)


@st.composite
def formats(draw):
    bits = draw(st.integers(1, 8))
    exponent_bits = draw(st.integers(1, bits - 1)) if bits >= 3 and draw(st.booleans()) else 0
    wide = exponent_bits >= 5 and (bits, exponent_bits) != (8, 5)
    return Format(
        bits,
        exponent_bits,
        dtype=BF16 if wide else draw(st.sampled_from([FP16, BF16])),
        scale_type=draw(st.sampled_from(SCALE_TYPES)),
        zero_point=0 if exponent_bits else draw(st.integers(0, 2)),
        second_scale=draw(st.integers(0, 2)),
        reordered=draw(st.booleans()),
        group_size=draw(st.sampled_from([0, 16, 32, 48, 64, 128, 160, 256, 1024])),
        group_size_n=draw(st.sampled_from([1, 1, 0, 3, 128])),
    )


@settings(max_examples=100)
@given(fmt=formats(), m=st.integers(0, 30), n=st.integers(1, 200), k=st.integers(1, 600))
def test_any_format_and_shape(device, fmt, m, n, k):
    torch.manual_seed(0)
    check_every_operator(fmt, m, n, k, device)


def test_repack_takes_any_strides_and_ignores_unused_bits(device):
    standard, _ = random_weight(replace(EVERYTHING, reordered=False), 5, 70, device)
    description = replace(EVERYTHING, reordered=False).code, 5, 70
    varied = [None if t is None else torch.stack([t, t], -1)[..., 1] for t in standard]
    varied[0][:, -1] |= -1 << 70 * 3 % 32
    varied[2][-1] |= -1 << 5 * 3
    assert_same_bits(ops.repack(*varied, *description), ops.repack(*standard, *description))


@pytest.mark.parametrize("fmt", [Format(8, 4, group_size=0), Format(8, 5, group_size=0)], ids=["e4m3", "e5m2"])
def test_fp8_codes_are_torchs(device, fmt):
    codes = torch.arange(256, device=device).to(torch.uint8)[None]
    packed = ops.repack(codes.view(torch.int32), torch.ones(1, 1).to(device, FP16), None, None, None, fmt.code, 1, 256)
    expected = codes.view(E4M3 if fmt.exponent_bits == 4 else torch.float8_e5m2).float()
    torch.testing.assert_close(ops.dequantize(*packed, fmt.code, 1, 256), expected, rtol=0, atol=0, equal_nan=True)


# ---- Scales ----


def pack_scales(fmt, scale, device):
    """A weight whose codes all mean 1, so that it dequantizes to its scales."""
    skip_if_unsupported(fmt.dtype, device)
    n, k = scale.shape[0], scale.shape[1] * (fmt.group_size or 16)
    codes = to_stream(torch.full((n, k), 2 if fmt.exponent_bits else 9, device=device), 4)
    return *ops.repack(codes, scale.to(device), None, None, None, fmt.code, n, k), fmt.code, n, k


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fmt",
    [NVFP4, MXFP4, *(Format(scale_type=t, group_size=g) for t in SCALE_TYPES for g in (0, 16))],
    ids=lambda fmt: f"e{fmt.exponent_bits}-{str(fmt.scale_type)[6:]}-g{fmt.group_size}",
)
def test_any_scale_bits(device, fmt, dtype):
    """Subnormal, huge, negative and non-finite scales: each is rounded once, and then stays as it is."""
    fmt = replace(fmt, dtype=dtype)
    size = fmt.scale_type.itemsize
    scale = torch.randint(256, (2048, (3 if fmt.group_size else 1) * size), dtype=torch.uint8).view(fmt.scale_type)
    if size > 1:
        scale[0, 0] = torch.finfo(fmt.scale_type).max
        scale[1, 0] = 1.9999
        scale[2] = 0
        scale[3, 0] = math.inf
    *packed, code, n, k = pack_scales(fmt, scale.view(torch.uint8) if size == 1 else scale, device)
    assert_repacks_to_itself(packed, code, n, k)

    actual = ops.dequantize(*packed, code, n, k)[:, :: fmt.group_size or k].double().cpu()
    scale = scale.float().double()
    finite = scale.isfinite().all(1)
    assert actual[~finite].isnan().all()
    actual = actual[finite]
    scale = scale[finite]
    if fmt.group_size:
        # Stored scales lose precision below 2^-29 of the base in fp16; a one-byte scale ends at 2^-32.
        underflow = scale.abs().amax(1, keepdim=True) * 2.0 ** (
            -253 if dtype == BF16 else -32 if fmt.exponent_bits else -39
        )
        assert ((actual - scale).abs() <= torch.finfo(dtype).eps / 2 * scale.abs() + underflow).all()
    else:
        assert torch.equal(actual, scale)


@pytest.mark.parametrize("dtype", DTYPES)
def test_largest_scale_may_round_into_the_next_binade(device, dtype):
    scale = torch.tensor([[2 - 2.0**-14, 0.3], [-1024 + 2.0**-5, 3]])
    weight = pack_scales(Format(dtype=dtype, scale_type=FP32), scale, device)
    assert torch.equal(ops.unpack(*weight)[1].cpu(), scale.to(dtype).float())


def test_non_finite_scale_spoils_only_its_row(device):
    *packed, code, n, k = pack_scales(Format(), torch.tensor([[1, math.inf], [1, 2], [math.nan, 1]]).half(), device)
    y = ops.gemm(torch.ones(k, dtype=FP16, device=device), *packed, None, code, n, k)
    assert y.isnan().tolist() == [True, False, True] and y[1] == 96


# ---- Activations and outputs ----

N, K = 70, 136


def valid_call(device):
    """The keyword arguments of a valid gemm, and its float64 weight."""
    standard, weight = random_weight(Format(), N, K, device)
    tiles, tables = ops.repack(*standard, Format().code, N, K)
    x = torch.randn(6, K).to(device, FP16)
    bias = torch.randn(N).to(device, FP16)
    return dict(x=x, weight=tiles, weight_scale=tables, bias=bias, format=Format().code, n=N, k=K), weight


@pytest.fixture
def call(device):
    return valid_call(device)


VIEWS = {
    "vector": lambda make, width: make(width),
    "batch": lambda make, width: make(2, 3, width),
    "columns": lambda make, width: make(5, width + 3)[:, 1:-2],
    "misaligned": lambda make, width: make(4 * width + 1)[1:].view(4, width),
    "transposed": lambda make, width: make(width, 5).T,
    "every other column": lambda make, width: make(3, 2 * width)[:, ::2],
    "rows that do not merge": lambda make, width: make(2, 4, width)[:, :3],
    "last token": lambda make, width: make(2, 4, width)[:, -1:],
    "empty": lambda make, width: make(2, 0, width),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tensors(device, call, view):
    arguments, weight = call

    def make(*shape):
        buffers.append(torch.randn(shape).to(device, FP16))
        return buffers[-1]

    buffers = []
    arguments |= dict(x=view(make, K), bias=make(2 * N)[::2])
    y = ops.gemm(**arguments)
    assert y.is_contiguous()
    assert_product(y, arguments["x"], weight, arguments["bias"])

    out = view(make, N)
    expected = buffers[-1].clone()

    ops.gemm_out(out, **arguments)
    assert_product(out, arguments["x"], weight, arguments["bias"])
    view(lambda *shape: expected, N).copy_(out)
    assert torch.equal(buffers[-1], expected), "wrote outside the view"


def test_broadcast_rows(call):
    arguments, weight = call
    arguments["x"] = arguments["x"][:1].expand(5, K)
    assert_product(ops.gemm(**arguments), arguments["x"], weight, arguments["bias"])


def test_out_beside_x_in_one_buffer(device, call):
    arguments, weight = call
    buffer = torch.randn(6, K + N).to(device, FP16)
    arguments["x"] = buffer[:, :K]
    ops.gemm_out(buffer[:, K:], **arguments)
    assert_product(buffer[:, K:], buffer[:, :K], weight, arguments["bias"])
    with pytest.raises(ValueError, match="out must not overlap x"):
        ops.gemm_out(buffer[:, K - 1 : -1], **arguments)


def test_cpu_token_is_independent_of_other_tokens_and_threads():
    """So many tokens take several chunks and passes."""
    n, k = 65, 11000
    standard, weight = random_weight(Format(), n, k, "cpu")
    arguments = *ops.repack(*standard, Format().code, n, k), None, Format().code, n, k
    x = torch.randn(400, k).half()
    y = ops.gemm(x, *arguments)
    assert_product(y, x, weight)
    x[::3], x[1::3] = math.nan, math.inf
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        for m in (3, 14, 200):
            assert torch.equal(ops.gemm(x[:m], *arguments)[2::3], y[2:m:3])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_cpu_narrower_instruction_sets(capability):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has one instruction set")
    script = """if True:
        from tests.ops.test_operators import *
        for bits in range(1, 9):
            test_every_weight_type("cpu", bits)
        test_one_byte_scales("cpu", NVFP4, BF16)
        test_one_byte_scales("cpu", MXFP4, FP16)
        from tests.kernels.test_activations import check_layer
        for name in ("mxfp4-afp8-ag32", "int4-g128-afp8", "int8-aint8", "int3-g32-zp-scale:float32-aint8"):
            check_layer(name, 3, 67, 203, FP16, "cpu")
    """
    env = os.environ | {
        "ATEN_CPU_CAPABILITY": capability,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# ---- Refusals ----


def without_storage(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(16)
    return tensor


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)


BAD_WEIGHTS = [
    ("weight", lambda t: t.float(), "weight must have dtype int32, got float32"),
    ("weight", lambda t: t[:1], r"weight must have shape \[2, 2, 1152\], got \[1, 2, 1152\]"),
    ("weight", lambda t: t.flatten(), "weight must have shape"),
    ("weight", lambda t: t.transpose(0, 1), "weight must be contiguous"),
    ("weight", misaligned, "weight must be aligned to 16 bytes"),
    ("weight", without_storage, "weight needs a storage of 18432 bytes, got 16"),
    ("weight_scale", lambda t: t[:-1], r"weight_scale must have shape \[512\], got \[511\]"),
    ("weight_scale", lambda t: t[:1].expand(512), "weight_scale must be contiguous"),
    ("weight_scale", misaligned, "weight_scale must be aligned"),
    ("n", lambda _: 129, r"weight must have shape \[3, 2, 1152\]"),
    ("n", lambda _: 0, "n must be from 1 to 16777216, got 0"),
    ("k", lambda _: 2**32 + K, "k must be from 1 to 16777216, got 4294967432"),
    ("format", lambda _: -1, "format must be a code of 58 bits, got -1"),
    ("format", lambda code: code + 2**58, "format must be a code of 58 bits"),
    ("format", lambda code: code | 7 << 8, "scale_type = 7, expected 0 to 4"),
    ("format", lambda _: Format(8).code, "weight must have shape .* int8, groups of 32"),
    ("format", lambda _: Format(reordered=True).code, r"weight_scale must have shape \[768\]"),
    ("format", lambda _: Format(0).code, "bits = 0, expected 1 to 8"),
    ("format", lambda _: Format(9).code, "bits = 9, expected 1 to 8"),
    ("format", lambda _: Format(2, 1).code, "bits = 2, expected 3 to 8"),
    ("format", lambda _: Format(4, 4).code, "exponent_bits = 4, expected at most 3"),
    ("format", lambda _: Format(7, 5).code, r"dtype = 0, expected 1 \(bfloat16\)"),
    ("format", lambda _: Format(4, 2, zero_point=1).code, "zero_point = 1, expected 0"),
    ("format", lambda _: Format(zero_point=3).code, "zero_point = 3, expected 0 to 2"),
    ("format", lambda _: Format(second_scale=3).code, "second_scale = 3, expected 0 to 2"),
]
BAD_INPUTS = [
    ("x", lambda t: t.bfloat16(), "x must have dtype float16, got bfloat16"),
    ("x", lambda t: t[:, 1:], r"x must have shape \[..., 136\], got \[6, 135\]"),
    ("x", lambda t: t[0, 0], r"x must have shape \[..., 136\], got \[\]"),
    ("x", lambda t: t[:1].expand(2**30 + 1, K), "x must have at most 1073741824 rows, got 1073741825"),
    ("x", without_storage, "x needs a storage of"),
    ("bias", lambda t: t.float(), "bias must have dtype float16, got float32"),
    ("bias", lambda t: t[1:], r"bias must have shape \[70\], got \[69\]"),
]
BAD_OUTS = [
    ("out", lambda t: t.float(), "out must have dtype float16, got float32"),
    ("out", lambda t: t[1:], r"out must have shape \[6, 70\], got \[5, 70\]"),
    ("out", lambda t: t[:1].expand(6, N), "out must not overlap itself"),
    ("out", lambda t: t.as_strided((6, N), (N - 1, 1)), "out must not overlap itself"),
]
BAD_STANDARD = [
    ("weight", lambda t: t.long(), "weight must have dtype int32, got int64"),
    ("weight", lambda t: t[:, 1:], r"weight must have shape \[70, 13\], got \[70, 12\]"),
    ("weight_scale", lambda t: t.float(), "weight_scale must have dtype float16, got float32"),
    ("weight_scale", lambda t: t[:, 1:], r"weight_scale must have shape \[70, 12\]"),
    ("zero_point", lambda t: t[1:], r"zero_point must have shape \[7, 12\]"),
    ("zero_point", lambda t: t.half(), "zero_point must have dtype int32"),
    ("zero_point", lambda _: None, "zero_point must be a tensor, got None"),
    ("weight_scale_2", lambda t: t[:1], r"weight_scale_2 must have shape \[70\]"),
    ("weight_scale_2", lambda _: None, "weight_scale_2 must be a tensor"),
    ("column_order", lambda _: None, "column_order must be a tensor"),
    ("column_order", lambda t: t.long(), "column_order must have dtype int32"),
    ("column_order", lambda t: t[1:], "column_order must be a vector whose length is a multiple of 128"),
    ("column_order", lambda t: t.where(t != 7, -1), "got column 7 0 times"),
    ("column_order", lambda t: t.where(t != -1, 7), "got column 7 2 times"),
    ("format", lambda _: replace(EVERYTHING, zero_point=0).code, "zero_point must be None, got a tensor"),
    ("n", lambda _: -1, "n must be from 1"),
]


def assert_refuses(operator, arguments, cases):
    operator(**arguments)
    for name, change, message in cases:
        with pytest.raises(ValueError, match=message):
            operator(**arguments | {name: change(arguments[name])})


def repack_arguments(device):
    names = "weight", "weight_scale", "zero_point", "weight_scale_2", "column_order"
    return dict(zip(names, random_weight(EVERYTHING, N, K, device)[0], strict=True), format=EVERYTHING.code, n=N, k=K)


def every_call(call):
    """Each operator, with valid arguments and the changes that it must refuse."""
    gemm = call[0]
    packed = {name: value for name, value in gemm.items() if name not in ("x", "bias")}
    return [
        (ops.repack, repack_arguments(gemm["x"].device), BAD_STANDARD),
        (ops.unpack, packed, BAD_WEIGHTS),
        (ops.dequantize, packed, BAD_WEIGHTS),
        (ops.gemm, gemm, BAD_WEIGHTS + BAD_INPUTS),
        (ops.gemm_out, {"out": gemm["x"].new_empty(6, N)} | gemm, BAD_WEIGHTS + BAD_INPUTS + BAD_OUTS),
    ]


def test_bad_arguments_are_named(call):
    for operator, arguments, cases in every_call(call):
        assert_refuses(operator, arguments, cases)


def test_mixed_devices_are_refused(gpu):
    for operator, arguments, _ in every_call(valid_call(gpu)):
        names = [name for name, value in arguments.items() if torch.is_tensor(value)]
        assert_refuses(operator, arguments, [(name, torch.Tensor.cpu, "must be on the device of") for name in names])


def test_out_must_not_overlap_an_input(call):
    arguments, _ = call
    arguments["x"] = arguments["x"][0]
    for name in ("x", "weight", "weight_scale", "bias"):
        with pytest.raises(ValueError, match=f"out must not overlap {name},"):
            ops.gemm_out(arguments[name].view(FP16).flatten()[-N:], **arguments)


def test_opcheck(call):
    for operator, arguments, _ in every_call(call):
        results = torch.library.opcheck(operator.default, tuple(arguments.values()))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("fmt", [Format(), NVFP4, MXFP4, EVERYTHING])
def test_packing_traces_as_one_graph_with_symbolic_sizes(fmt):
    """The fake kernels ask the library for the packed sizes while the compiler is tracing."""

    def round_trip(*standard):
        packed = ops.repack(*standard, fmt.code, N, K)
        results = [*packed, *ops.unpack(*packed, fmt.code, N, K)]
        return [(result, result.new_zeros(result.shape)) for result in results]

    torch.compiler.reset()
    standard, _ = random_weight(fmt, N, K, "cpu")
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*standard), round_trip(*standard), rtol=0, atol=0)
