"""Random quantized layers, their float64 weights, and the error that the number formats allow a GEMM.

Nothing here uses the library's own encoding or decoding.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import currently_in_test_context, reject
from hypothesis import strategies as st

import humming
from humming._device import gpu_profile

DTYPES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16")]
MMA_SYNC, WGMMA = 1, 2

INTEGERS = [f"int{bits}" for bits in range(1, 9)]
MINIFLOATS = [f"float{bits}e{e}m{bits - 1 - e}" for bits in range(3, 9) for e in range(1, bits)]
SCALE_DTYPES = ["float16", "bfloat16", "float32", "float8e4m3", "float8e8m0"]
LARGEST_CODES = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}
FP4_FORMATS = ["nvfp4-anvfp4", "nvfp4-anvfp4-astatic", "mxfp4-amxfp4"]
INPUT_DTYPES = dict(zip(("int8", "float8e4m3", "float8e5m2"), LARGEST_CODES, strict=True))
FP8_WEIGHTS = [*INTEGERS[:4], *(f for f in MINIFLOATS if int(f[-3]) <= 4 and int(f[-1]) <= 3), "float8e5m2"]


def needs_bfloat16(weight_type):
    return str(weight_type) != "float8e5m2" and str(weight_type) in MINIFLOATS and int(str(weight_type)[-3]) >= 5


def choose_config(choose, activations=(None,), rotations=(None,)):
    """Any format that runs in both 16-bit types, with one of these activation types and Hadamard block sizes."""
    activation, rotation = choose(list(activations)), choose(rotations)
    if activation == "fp4":
        name = choose(FP4_FORMATS) + choose(["", "-scale2:channel"])
        return humming.QuantConfig.parse(name + f"-h{rotation}" * bool(rotation))
    if activation is None:
        weight = choose(choose([INTEGERS, [f for f in MINIFLOATS if not needs_bfloat16(f)]]))
    else:
        weight = choose(INTEGERS if activation == "int8" else FP8_WEIGHTS)
    options = [
        ["", "-tensor", "-g16", "-g32", "-g48", "-g64", "-g128", "-g256", "-b3x32", "-b128x128"],
        ["", "-zp", "-fzp"] if weight in INTEGERS else [""],
        ["", *(f"-scale:{name}" for name in SCALE_DTYPES)],
        ["", "-scale2:tensor", "-scale2:channel"],
    ]
    if activation:
        dynamic = ["", "-ag32", "-ag64", "-ag128", "-atensor", "-apow2", "-ag32-apow2", "-atensor-apow2"]
        static = ["-astatic", "-astatic-azp"] if activation == "int8" else ["-astatic"]
        options.append([f"-a{activation}{scale}" for scale in dynamic + static])
    name = weight + "".join(choose(choices) for choices in options)
    return humming.QuantConfig.parse(name + f"-h{rotation}" * bool(rotation))


@st.composite
def configs(draw, activations=(None,), rotations=(None,)):
    return choose_config(lambda choices: draw(st.sampled_from(choices)), activations, rotations)


def arch_of(device):
    """Of the code that runs there. The CPU has every number type."""
    return gpu_profile(device).arch if torch.device(device).type == "cuda" else math.inf


def has_fp8(device):
    return arch_of(device) >= 89


def bfloat16_if_any(device):
    return torch.bfloat16 if arch_of(device) >= 80 else torch.float16


def families(device):
    """A plan for each kernel family that the device has."""
    if torch.device(device).type == "cpu":
        return [0]
    return [MMA_SYNC, WGMMA] if arch_of(device) == 90 else [MMA_SYNC]


def missing_type(dtype, device, config=None):
    if config is not None and "float8" in str(humming.QuantConfig.parse(config).activation) and not has_fp8(device):
        return "FP8"
    return "bfloat16" if dtype == torch.bfloat16 and arch_of(device) < 80 else None


def skip_if_unsupported(dtype, device, config=None):
    """A property goes on with other examples."""
    if missing := missing_type(dtype, device, config):
        if currently_in_test_context():
            reject()
        pytest.skip(f"this GPU has no {missing}")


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

    Under 16-bit activations, group scales are rounded to the precision of `dtype` in that weight, as packing rounds
    them. A static activation scale clips inputs beyond about 3.
    """
    config = humming.QuantConfig.parse(config)
    skip_if_unsupported(dtype, device, config)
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
        values = table[codes]
        largest = table.nan_to_num().max().item()
    else:
        zero = torch.full((n, groups), 2 ** (bits - 1), device=device)
        largest = 2**bits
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
        tensors["weight_scale"] = (exponent + 127).to(torch.uint8)
        scale = torch.exp2(exponent)
    else:
        stored = {"None": dtype, "float8e4m3": torch.float8_e4m3fn}.get(str(config.scale_dtype))
        tensors["weight_scale"] = scale.float().to(stored or getattr(torch, str(config.scale_dtype)))
        scale = tensors["weight_scale"].float().double()
    if config.group_size and not config.activation:
        mantissa, exponent = torch.frexp(scale)
        scale = mantissa.to(dtype).double() * torch.exp2(exponent.double())
    scale = scale.repeat_interleave(block_rows, 0)[:n]
    if config.scale_2_type:
        second = (uniform(0.25, 1, n if config.scale_2_type == "channel" else 1) / largest).float()
        tensors["weight_scale_2"] = second
        scale = scale * second.double()[:, None]
    if config.activation_scale_type == "static":
        top = 6 * 448 if config.fp4_activation else LARGEST_CODES[INPUT_DTYPES[str(config.activation)]]
        tensors["input_scale"] = (uniform(2.5, 3.5, 1) / top).float()
    if config.activation_zero_point:
        tensors["input_zero_point"] = (integers(40, 1) * 2 - 39).int()
    return tensors, values * scale[:, group]


def random_layer(config, n, k, dtype, device, seed=0, bias=False, g_idx=None, groups=None, fold=True):
    """A layer of `random_tensors`, and its float64 weight on the same device. MXFP4 can always be folded."""
    tensors, weight = random_tensors(config, n, k, dtype, device, seed, g_idx, groups)
    if bias:
        tensors["bias"] = torch.randn(n, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)
    if not fold:
        return humming.Linear(*humming.transform.repack(tensors, config, n, k, dtype, fold=False)), weight
    return humming.Linear.from_quantized(tensors, config, k, dtype), weight


# ---- Activations ----


def rotated(x, config):
    """x in float32, after any rotation: sums and differences of columns 1, 2, 4, ... apart, and then one product."""
    values = x.detach().float()
    size = config.hadamard_block_size or 1
    column = torch.arange(x.shape[-1], device=x.device)
    for power in range(size.bit_length() - 1):
        partner = values[..., column ^ 2**power]
        values = torch.where(column & 2**power == 0, values + partner, partner - values)
    return values * torch.tensor(size**-0.5, dtype=torch.float32, device=x.device)


def quantize_inputs(x, config, scale=None, zero_point=None):
    """The codes and float32 scales of x, to the bit. `scale` and `zero_point` are the static ones."""
    values = rotated(x, config)
    k = x.shape[-1]
    dtype = INPUT_DTYPES[str(config.activation)]
    top = LARGEST_CODES[dtype]
    width = config.activation_group_size or k
    if config.activation_scale_type != "static":
        peak = F.pad(values.abs(), (0, -k % width)).unflatten(-1, (-1, width)).amax(-1)
        if config.activation_scale_type == "tensor":
            peak = F.pad(peak.flatten(), (0, 1)).amax(0, keepdim=True)
        scale = (peak.double() / torch.full_like(peak, top)).float().clamp_min(2.0**-126)
        if config.activation_power_of_two:
            mantissa = torch.frexp(scale).mantissa
            scale = torch.where(scale.isfinite() & (mantissa != 0.5), scale / mantissa, scale)
    scaled = values * by_column(scale.double().reciprocal().float(), config, k)
    if dtype == torch.int8:
        return (scaled.nan_to_num(0).round() + (0 if zero_point is None else zero_point)).clamp(-128, 127).to(
            dtype
        ), scale
    return scaled.clamp(-top, top).to(dtype), scale


def quantize_fp4(x, config, scale=None, given_bytes=None):
    """The codes [..., K], scale bytes [..., groups] and float32 token scales of finite x, to the bit.

    `scale` is the static one. MXFP4 has no token scale, so it gives 1. `given_bytes` replace the scale bytes.
    """
    values = rotated(x, config)
    k, size = x.shape[-1], config.group_size
    values = F.pad(values, (0, -k % size)).unflatten(-1, (-1, size))
    if config.fp4_activation == "nvfp4":
        if scale is None:
            peak = values.abs().amax((-1, -2))[..., None]
            scale = (peak.double() / torch.full_like(peak, 6 * 448)).float().clamp_min(2.0**-126)
        values = values * scale.double().reciprocal().float()[..., None]
        peak = values.abs().amax(-1)
        wanted = (peak.double() / torch.full_like(peak, 6)).float().clamp_max(448)
        scale_bytes = wanted.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scale = values.new_ones(1)
        peak = values.abs().amax(-1)
        mantissa, exponent = torch.frexp(peak.double())
        scale_bytes = (exponent + 124 + (mantissa >= 0.875)).clamp_min(0).masked_fill(peak == 0, 0).to(torch.uint8)
    scale_bytes = scale_bytes if given_bytes is None else given_bytes
    steps = fp4_group_scales(scale_bytes, config)[..., None]
    grid = torch.tensor(minifloat_values("float4e2m1")[:8], dtype=torch.float64, device=x.device)
    midpoints, ratios = (grid[:-1] + grid[1:]) / 2, (values.double().abs() / steps).contiguous()
    below, above = (torch.bucketize(ratios, midpoints, right=right) for right in (False, True))
    codes = (torch.where(below % 2 == 0, below, above) + 8 * values.signbit()).masked_fill(steps == 0, 0)
    return codes.flatten(-2)[..., :k], scale_bytes, scale


def fp4_group_scales(scale_bytes, config):
    table = minifloat_values("float8e4m3") if config.fp4_activation == "nvfp4" else [2.0**e for e in range(-127, 129)]
    return torch.tensor(table, dtype=torch.float64, device=scale_bytes.device)[scale_bytes.long()]


def fp4_values(codes, scale_bytes, scale, config):
    """What the results of `quantize_fp4` stand for, in float64."""
    table = torch.tensor(minifloat_values("float4e2m1"), dtype=torch.float64, device=codes.device)
    steps = fp4_group_scales(scale_bytes, config).repeat_interleave(config.group_size, -1)
    return table[codes] * steps[..., : codes.shape[-1]] * scale.double()


def fp4_rows(codes, scale_bytes, config):
    """The uint8 rows that the operators give and take: codes in whole k-blocks, scale bytes, and zeros."""
    codes = F.pad(codes, (0, -codes.shape[-1] % 128))
    scale_room = math.ceil(codes.shape[-1] / config.group_size / 16) * 16
    pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return torch.cat([pairs, F.pad(scale_bytes, (0, scale_room - scale_bytes.shape[-1]))], -1)


def rounded_inputs(x, config, scale=None, zero_point=None):
    """x as a product with 8-bit or 4-bit activations sees it, in float64."""
    if config.fp4_activation:
        return fp4_values(*quantize_fp4(x, config, scale), config)
    codes, scale = quantize_inputs(x, config, scale, zero_point)
    return input_values(codes, config, scale, zero_point)


def by_column(scale, config, k):
    return scale.repeat_interleave(config.activation_group_size, -1)[..., :k] if config.activation_group_size else scale


def input_values(codes, config, scale, zero_point=None):
    """What quantized activations stand for, in float64."""
    values = codes.float().double() - (0 if zero_point is None else zero_point)
    return values * by_column(scale.double(), config, codes.shape[-1])


# ---- Comparing ----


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
    - Tensor cores truncate their accumulator once for 16 columns; a CPU rounds it to nearest. Four more roundings cover
      partial accumulators, the row's factor and the bias.
    - The output is rounded once, perhaps to a subnormal.
    """
    assert y.dtype == x.dtype and y.device == x.device
    info = torch.finfo(x.dtype)
    (n, k) = weight.shape
    u = info.eps / 2
    x = x.detach().double()
    weight = weight.double()
    bias = weight.new_zeros(n) if bias is None else bias.detach().double()
    expected = F.linear(x, weight, bias)

    weight_error = weight.abs() * ((1 + u) ** weight_roundings - 1)
    if y.dtype == torch.float16:
        weight_error += 2.0**-15 * weight.abs().amax(1, keepdim=True)
    bound = torch.minimum(F.linear(x.abs(), weight_error), 8 * F.linear(x.square(), weight_error.square()).sqrt())
    bound += (k / 16 + 4) * 2.0**-23 * F.linear(x.abs(), weight.abs(), bias.abs())
    bound += u * (expected.abs() + bound + info.smallest_normal)
    assert_within(y.detach(), expected, bound)


def fp8_sum_error(x, weight, chunk=32, interval=128):
    """Bounds what FP8 tensor cores lose of x [M, K] weight^T, for columns in packed order.

    They add `chunk` products and the accumulator at once. Each of those, and the result, is cut to 13 bits below the
    leading bit of the largest. The accumulator is promoted at least every `interval` columns, so it holds the sum of
    some run of chunks there. The 8-norm of a chunk's products stands in for their largest, and is at most 1.55 times
    that.
    """
    x, weight = (F.pad(t, (0, -t.shape[1] % 128)).unflatten(1, (-1, chunk)).transpose(0, 1) for t in (x, weight))
    error = x.new_zeros(x.shape[1], weight.shape[1])
    for x_block, weight_block in zip(x.split(interval // chunk), weight.split(interval // chunk), strict=True):
        highest = lowest = torch.zeros_like(error)  # the range of the accumulator's possible values
        for total, largest in zip(x_block @ weight_block.mT, (x_block**8 @ weight_block.mT**8) ** 0.125, strict=True):
            error += (chunk + 1) * torch.maximum(largest, torch.maximum(highest, -lowest))
            highest = (highest + total).clamp_min(0)
            lowest = (lowest + total).clamp_max(0)
            error += torch.maximum(highest, -lowest)
    # The accumulator also carries the errors of the earlier chunks.
    return error * 2.0**-13 * (1 + (chunk + 2) * 2.0**-13) ** (interval // chunk)


def operand_rounding_error(layer, x, weight):
    """Bounds what fast accumulation adds by rounding scaled int4 weights to e4m3.

    A group's factor and its product are rounded to fp16, and then to e4m3's four bits. A row's largest scale becomes
    at least 16 there, and e4m3's subnormals are 2^-9 apart. Hoeffding's inequality applies as in `assert_product`.
    """
    largest_scale = zero_point_reach(layer).amax(1, keepdim=True) / 17
    error = weight.abs() * ((1 + 2.0**-4) * (1 + 2.0**-11) ** 2 - 1) + 2.0**-14 * largest_scale
    return torch.minimum(F.linear(x.abs(), error), 8 * F.linear(x.square(), error.square()).sqrt())


def assert_quantized_product(y, x, weight, bias=None, x_offset=0, weight_offset=0, sum_error=0):
    """Compares every element of y with x weight^T + bias, for the float64 values x of 8-bit or 4-bit activations.

    No weight is rounded. Besides `sum_error`, the bound adds:
    - Roundings to fp32: up to 128 in a CPU's sum of one k-block, two for each 16 columns as partial accumulators are
      promoted, and 8 for scales, factors and the bias. Zero points may be subtracted after summing, so the terms may
      be larger by the two offsets.
    - The output is rounded once, perhaps to a subnormal.
    """
    info = torch.finfo(y.dtype)
    (n, k) = weight.shape
    weight = weight.double()
    bias = weight.new_zeros(n) if bias is None else bias.detach().double()
    expected = F.linear(x, weight, bias)
    magnitude = F.linear(x.abs() + 2 * x_offset, weight.abs() + 2 * weight_offset, bias.abs())
    bound = sum_error + (min(k, 128) + k / 8 + 8) * 2.0**-24 * magnitude
    bound += info.eps / 2 * (expected.abs() + bound + info.smallest_normal)
    assert_within(y.detach(), expected, bound)


def zero_point_reach(layer):
    """[N, K]: no zero point of a weight's group is further than this from any code, once scaled."""
    config = layer.config
    state = layer.state_dict()
    n = layer.out_features
    k = layer.in_features
    scale = state["weight_scale"]
    scale = torch.exp2(scale - 127.0) if scale.dtype == torch.uint8 else scale.float()
    scale = scale.double().view(len(scale), -1)
    row, column = (torch.arange(size, device=scale.device) for size in (n, k))
    scale = scale[row // (n if config.scale_type == "tensor" else config.group_size_n or 1)]
    scale = scale[:, state.get("g_idx", column // (config.group_size or k))]
    return (2**config.weight.num_bits + 1) * (scale * state.get("weight_scale_2", scale.new_ones(1))[:, None]).abs()


def assert_output(y, layer, x, weight):
    """Checks that y is layer(x), in any format. `weight` is as stored, so it is rotated if the format says so."""
    config = layer.config
    layer_config = layer.layer_config
    (n, k) = weight.shape
    if not config.activation:
        x = rotated(x, config).to(x.dtype)
        return assert_product(y, x, weight, layer.bias, 1 + config.float_zero_point)

    assert y.dtype == x.dtype and y.device == x.device and y.shape == (*x.shape[:-1], n)
    x = rounded_inputs(x.reshape(-1, k), config, layer.input_scale, layer.input_zero_point)
    weight = weight.double()
    x_offset = (layer.input_zero_point * layer.input_scale).abs() if config.activation_zero_point else 0
    weight_offset = zero_point_reach(layer) if config.zero_point else 0
    sum_error = 0
    if y.is_cuda and "float8" in str(config.activation):
        order = torch.arange(k, device=y.device)
        if layer_config.reordered:  # padding is -1, which picks a column of zeros
            order = torch.ops.humming.unpack(layer.weight, layer.weight_scale, layer_config.format_code, n, k)[4]
        chunk = math.gcd(layer_config.packed_group_size or config.group_size or 0, 32)
        operands = [(x, weight)]
        if config.float_zero_point:  # FP8 cannot hold these differences: codes and zero points are summed apart
            operands += [(x, weight_offset)] * 2
        interval = 128 * math.ceil(len(order) / 128) if layer.fast_accumulation else 128
        for pair in operands:
            sum_error += fp8_sum_error(*(F.pad(t, (0, 1))[:, order] for t in pair), chunk, interval)
        if layer.fast_accumulation and not config.weight.is_floating_point_type:
            sum_error = sum_error * (1 + 2.0**-4) + operand_rounding_error(layer, x, weight)
    assert_quantized_product(y.reshape(-1, n), x, weight, layer.bias, x_offset, weight_offset, sum_error)


def assert_layer(layer, x, weight):
    """Runs the layer in every kernel family of its device."""
    for plan in families(x.device):
        layer.plan = plan
        assert_output(layer(x), layer, x, weight)
    layer.plan = 0
