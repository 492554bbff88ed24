"""Random quantized layers, their float64 weights, and the error that the number formats allow a product.

Nothing here uses the library's own encoding or decoding.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import humming

DTYPES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16")]
MMA_SYNC, WGMMA = 1, 2

INTEGERS = [f"int{bits}" for bits in range(1, 9)]
MINIFLOATS = [f"float{bits}e{e}m{bits - 1 - e}" for bits in range(3, 9) for e in range(1, bits)]
SCALE_DTYPES = ["float16", "bfloat16", "float32", "float8e4m3", "float8e8m0"]


def needs_bfloat16(weight_type):
    return str(weight_type) != "float8e5m2" and str(weight_type) in MINIFLOATS and int(str(weight_type)[-3]) >= 5


@st.composite
def configs(draw):
    """Any format that runs in both 16-bit types."""
    weight = draw(st.sampled_from(INTEGERS) | st.sampled_from([f for f in MINIFLOATS if not needs_bfloat16(f)]))
    options = [
        ["", "-tensor", "-g16", "-g32", "-g48", "-g64", "-g128", "-g256", "-b3x32", "-b128x128"],
        ["", "-zp", "-fzp"] if weight in INTEGERS else [""],
        ["", *(f"-scale:{name}" for name in SCALE_DTYPES)],
        ["", "-scale2:tensor", "-scale2:channel"],
    ]
    return humming.QuantConfig.parse(weight + "".join(draw(st.sampled_from(choices)) for choices in options))


def families(device):
    """A plan for each kernel family that the device has."""
    if torch.device(device).type == "cpu":
        return [0]
    return [MMA_SYNC, WGMMA] if torch.cuda.get_device_capability(device) == (9, 0) else [MMA_SYNC]


def skip_if_unsupported(dtype, device):
    if dtype == torch.bfloat16 and torch.device(device).type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")


def to_stream(codes, bits):
    """Codes [rows, count] as int32 words. Each lands in a 64-bit window, whose upper half spills into the next word."""
    rows, count = codes.shape
    first_bit = torch.arange(count, device=codes.device) * bits
    window = codes.long() << first_bit % 32
    words = window.new_zeros(rows, math.ceil(count * bits / 32) + 1)
    words.index_add_(1, first_bit // 32, window % 2**32).index_add_(1, first_bit // 32 + 1, window >> 32)
    return words[:, :-1].int()


def minifloat_values(weight_type):
    """The value of every code, as a list. Those that are not finite are NaN."""
    name = str(weight_type)
    exponent_bits, mantissa_bits = int(name[-3]), int(name[-1])
    values = []
    for exponent in range(2**exponent_bits):
        for mantissa in range(2**mantissa_bits):
            significand = (exponent > 0) + mantissa / 2**mantissa_bits
            values.append(significand * 2.0 ** (max(exponent, 1) - (2 ** (exponent_bits - 1) - 1)))
    largest = {"float8e4m3": 448, "float8e5m2": 57344}.get(name, math.inf)
    values = [value if value <= largest else math.nan for value in values]
    return values + [-value for value in values]


def random_tensors(config, n, k, dtype, device, seed=0, g_idx=None, groups=None):
    """Standard tensors with every code, and scales of both signs and several binades; and their float64 weight.

    Group scales are rounded to the precision of `dtype` in that weight, as packing rounds them.
    """
    config = humming.QuantConfig.parse(config)
    skip_if_unsupported(dtype, device)
    generator = torch.Generator(device).manual_seed(seed)
    bits = config.weight.num_bits

    def integers(high, *shape):
        return torch.randint(high, shape, generator=generator, device=device)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=generator, device=device, dtype=torch.float64)

    groups = groups or math.ceil(k / (config.group_size or k))
    group = torch.arange(k, device=device) // (config.group_size or k) if g_idx is None else g_idx.to(device).long()
    tensors = {} if g_idx is None else {"g_idx": group.int()}

    codes = integers(2**bits, n, k)
    if config.weight.is_floating_point_type:
        table = torch.tensor(minifloat_values(config.weight), dtype=torch.float64, device=device)
        codes = codes.masked_fill(table[codes].isnan(), 1)
        values, largest = table[codes], table.nan_to_num().max().item()
    else:
        zero, largest = torch.full((n, groups), 2 ** (bits - 1), device=device), 2**bits
        if config.float_zero_point:
            zero = tensors["zero_point"] = uniform(-1, 2**bits, n, groups).to(dtype)
        elif config.zero_point:
            zero = integers(2**bits, n, groups)
            tensors["zero_point"] = to_stream(zero.T, bits).T
        values = codes - zero.double()[:, group]
    tensors["weight"] = to_stream(codes, bits)

    # Weights stay under about 1, by the second scale if there is one.
    block_rows = n if config.scale_type == "tensor" else config.group_size_n or 1
    shape = (math.ceil(n / block_rows), groups)
    scale = torch.exp2(uniform(-4, 0, *shape)) * (1 - 2 * integers(2, *shape)) / (1 if config.scale_2_type else largest)
    if str(config.scale_dtype) == "float8e8m0":
        exponent = scale.abs().log2().ceil()
        tensors["weight_scale"], scale = (exponent + 127).to(torch.uint8), torch.exp2(exponent)
    else:
        stored = {"None": dtype, "float8e4m3": torch.float8_e4m3fn}.get(str(config.scale_dtype))
        tensors["weight_scale"] = scale.float().to(stored or getattr(torch, str(config.scale_dtype)))
        scale = tensors["weight_scale"].float().double()
    if config.group_size:
        mantissa, exponent = torch.frexp(scale)
        scale = mantissa.to(dtype).double() * torch.exp2(exponent.double())
    scale = scale.repeat_interleave(block_rows, 0)[:n]
    if config.scale_2_type:
        second = (uniform(0.25, 1, n if config.scale_2_type == "channel" else 1) / largest).float()
        tensors["weight_scale_2"], scale = second, scale * second.double()[:, None]
    return tensors, values * scale[:, group]


def random_layer(config, n, k, dtype, device, seed=0, bias=False, g_idx=None, groups=None):
    """A layer of `random_tensors`, and its float64 weight on the same device."""
    tensors, weight = random_tensors(config, n, k, dtype, device, seed, g_idx, groups)
    if bias:
        tensors["bias"] = torch.randn(n, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)
    return humming.Linear.from_quantized(tensors, config, k, dtype), weight


def assert_within(actual, expected, bound):
    """Every element; NaN fails."""
    assert actual.shape == expected.shape, f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    wrong = ~((actual.double() - expected).abs() <= bound)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {at}, is {actual[at].item()} "
            f"instead of {expected[at].item()} +- {bound[at].item():.3g}"
        )


def assert_weight(actual, weight):
    """A float32 weight: the difference from the zero point, the row's factor and two products each round once.

    The smallest codes of the widest minifloats give subnormals, which are 2^-149 apart.
    """
    assert actual.dtype == torch.float32
    assert_within(actual, weight, 4 * 2.0**-24 * weight.abs() + 2.0**-150)


def assert_product(y, x, weight, bias=None, weight_roundings=1):
    """Compares every element of y with x weight^T + bias in float64.

    With u the unit roundoff of x's type, the bound adds:
    - Each weight is rounded to that type `weight_roundings` times (twice with float zero points), by at most u of
      itself. In fp16 a decoded weight may be subnormal, which adds 2^-15 of the row's largest scale or weight.
      For an x of random signs these errors are independent, so by Hoeffding's inequality their sum passes 8 times the
      root of its terms' squared bounds with probability under 10^-13. The worst case is used where it is smaller.
    - Tensor cores truncate their fp32 sum once for 16 columns; a CPU rounds it to nearest. Four more roundings cover
      partial sums, the row's factor and the bias.
    - The output is rounded once, perhaps to a subnormal.
    """
    assert y.dtype == x.dtype and y.device == x.device
    info, (n, k) = torch.finfo(x.dtype), weight.shape
    u = info.eps / 2
    x, weight = x.detach().double(), weight.double()
    bias = weight.new_zeros(n) if bias is None else bias.detach().double()
    expected = F.linear(x, weight, bias)

    weight_error = weight.abs() * ((1 + u) ** weight_roundings - 1)
    if y.dtype == torch.float16:
        weight_error += 2.0**-15 * weight.abs().amax(1, keepdim=True)
    bound = torch.minimum(F.linear(x.abs(), weight_error), 8 * F.linear(x.square(), weight_error.square()).sqrt())
    bound += (k / 16 + 4) * 2.0**-23 * F.linear(x.abs(), weight.abs(), bias.abs())
    bound += u * (expected.abs() + bound + info.smallest_normal)
    assert_within(y.detach(), expected, bound)


def assert_layer(layer, x, weight):
    """Runs the layer in every kernel family of its device."""
    for plan in families(x.device):
        layer.plan = plan
        assert_product(layer(x), x, weight, layer.bias, 1 + layer.config.float_zero_point)
    layer.plan = 0
