"""Random weights in Marlin's layout, placed by the formulas of docs/marlin.md, and their float64 values.

Nothing here uses the library's own packing.
"""

from dataclasses import dataclass, replace

import pytest
import torch

from humming import QuantConfig, marlin
from tests.support.reference import assert_product, assert_within, minifloat_values, skip_if_unsupported, to_stream

F16, BF16 = torch.float16, torch.bfloat16
TYPE_IDS = {
    "int4": 1125899907892224,
    "int8": 1125899923621888,
    "int4-zp": 1125899906843648,
    "int8-zp": 1125899906844672,
    "float8e4m3": 2814749767172868,
    "float4e2m1": 562949953487106,
}
GROUPS = ["", "-g32", "-g64", "-g128"]
FORMATS = [
    *(f"int{bits}{group}{zero}" for bits in (4, 8) for zero in ("", "-zp") for group in GROUPS),
    *(f"int{bits}{group}-fzp" for bits in (4, 8) for group in GROUPS[1:]),
    *(f"fp8{group}" for group in GROUPS),
    *("nvfp4", "mxfp4"),
]


def with_dtypes(names):
    pairs = [(name, dtype) for name in names for dtype in (F16, BF16) if (name, dtype) != ("mxfp4", F16)]
    return [pytest.param(name, dtype, id=f"{name}-{'fp16' if dtype == F16 else 'bf16'}") for name, dtype in pairs]


def group_order(c):
    return 64 * (c // 64) + 8 * (c % 8) + c % 64 // 8


def channel_order(c):
    return 32 * (c // 32) + 8 * (c % 8 // 2) + 2 * (c % 32 // 8) + c % 2


def byte_order(c):
    return group_order(4 * (c // 4) + 2 * (c % 2) + c % 4 // 2)


def interleaved(c, bits):
    fields = 32 // bits
    return c // fields * fields + 2 * (c % (fields // 2)) + c % fields // (fields // 2)


def place_codes(q, bits):
    """B from codes [K, N]."""
    (k, n) = q.shape
    fields = 32 // bits
    r = torch.arange(k // 16, device=q.device)[:, None]
    at = torch.arange(16 * n, device=q.device)
    c = at // fields
    p = at % fields
    w, h, u, v = (c, p // 2 % 2, p % 2, p // 4) if bits == 4 else (c // 2, c % 2, p % 2, p // 2)
    t = w % 128 // 4
    return to_stream(q[16 * r + 2 * (t % 4) + 8 * u + v, 64 * (w // 128) + 16 * (w % 4) + 8 * h + t // 4], bits)


def gptq_words(q, bits):
    return to_stream(q.T, bits).T.contiguous()


def awq_words(q, bits):
    return to_stream(q[:, interleaved(torch.arange(q.shape[1], device=q.device), bits)], bits).contiguous()


@dataclass
class Weight:
    """One weight or a stack. `values` is float64 [N, K] in the activations' column order; `bias` is plain."""

    b_q_type: int
    is_zp_float: bool
    is_k_full: bool
    values: torch.Tensor
    bias: torch.Tensor | None
    b_q_weight: torch.Tensor
    b_bias: torch.Tensor | None
    b_scales: torch.Tensor
    global_scale: torch.Tensor | None
    b_zeros: torch.Tensor | None
    g_idx: torch.Tensor | None
    perm: torch.Tensor | None

    @property
    def sizes(self):
        return tuple(self.values.shape[-2:])

    @property
    def tensors(self):
        return self.b_q_weight, self.b_bias, self.b_scales, self.global_scale, self.b_zeros

    @property
    def passed(self):
        """As the compiled operators take them."""
        return [t.view(torch.uint8) if t is not None and t.dtype == torch.float8_e8m0fnu else t for t in self.tensors]

    def arguments(self, a):
        """Of `marlin_linear`."""
        return a, *self.passed, self.g_idx, self.perm, self.b_q_type, *self.sizes, self.is_k_full, self.is_zp_float

    def __call__(self, a, c=None, workspace=None):
        sizes = self.b_q_type, a.shape[0], *self.sizes
        if self.perm is None:
            return marlin.marlin_gemm(a, c, *self.tensors, workspace, *sizes, False, True, self.is_zp_float)
        flags = self.is_k_full, False, True, self.is_zp_float
        return marlin.gptq_marlin_gemm_v3(a, c, *self.tensors, self.g_idx, self.perm, workspace, *sizes, *flags)

    def expert_arguments(self, a, out, routing, weights=None, workspace=None):
        """Of `moe_wna16_marlin_gemm`, for the keywords of `gemm_routing`."""
        indexes = routing["sorted_ids"], routing["expert_ids"], routing["num_tokens_padded"]
        unused = torch.full((a.shape[0], routing["top_k"]), 3.0, device=a.device)
        return (
            *(a, out, *self.tensors, workspace, *indexes, unused if weights is None else weights),
            *(routing["block_size"], routing["top_k"], weights is not None, self.b_q_type, a.shape[0], *self.sizes),
            *(False, True, self.is_zp_float),
        )

    def check(self, y, a):
        assert_product(y, a, self.values, self.bias)

    def check_experts(self, y, a, owners, weights=None):
        """`y` was NaN before the call. Any weights are those of `route_weights`."""
        rows = a.repeat_interleave(len(owners) // len(a), 0)
        assert y[owners < 0].isnan().all(), "wrote a row that has no expert"
        if weights is not None:
            y = (y / weights.view(-1, 1)).to(y.dtype)
        for expert, values in enumerate(self.values):
            mine = owners == expert
            assert_product(y[mine], rows[mine], values, None if self.bias is None else self.bias[expert])


def assert_one_hot(y, weight):
    """Without a bias or a sum, an output is its weight rounded at most twice, and twice more in float32."""
    info = torch.finfo(y.dtype)
    expected = weight.values.T
    subnormal = 2.0**-15 * expected.abs().amax(0) if y.dtype == F16 else 0
    assert_within(y, expected, ((1 + info.eps / 2) ** 2 - 1 + 2.0**-22) * expected.abs() + subnormal)


def route_weights(count, device):
    """Powers of two from 1 to 8, of both signs: they move no output towards the subnormals, and divide exactly."""
    return (2.0 ** torch.randint(4, (count,)) * (1 - 2 * torch.randint(2, (count,)))).to(device)


def significant(values, bits):
    mantissa, exponent = torch.frexp(values)
    return (mantissa * 2**bits).round() * torch.exp2(exponent.double() - bits)


def random_weight(name, n, k, dtype, device, seed=0, bias=False, order=None, run=1):
    """Every code, under scales of several binades that keep weights below 1. `order` is None, "full" or "shard".

    A shard's groups are multiples of `run` columns long.
    Float zero points and their scales have so few bits that their product is exact, so all formats share one bound.
    """
    skip_if_unsupported(dtype, device)
    config = QuantConfig.parse(name)
    generator = torch.Generator(device).manual_seed(seed)
    bits = config.weight.num_bits
    size = config.group_size or k
    column = torch.arange(n, device=device)
    groups = k // size if order != "shard" or size == k else 3 * k // size

    def integers(high, *shape):
        return torch.randint(high, shape, generator=generator, device=device)

    def uniform(*shape):
        return torch.rand(shape, generator=generator, device=device, dtype=torch.float64)

    group = torch.arange(k, device=device) // size
    if order == "shard":
        group = integers(groups, k // run).sort().values.repeat_interleave(run)
    q = integers(2**bits, k, n)
    zeros = None
    global_scale = None
    if config.weight.is_floating_point_type:
        table = torch.tensor(minifloat_values(config.weight), dtype=torch.float64, device=device)
        q = q.masked_fill(table[q].isnan(), 1)
        values = table[q]
        largest = 448 if bits == 8 else 6
    else:
        z = torch.full((groups, n), 2 ** (bits - 1), device=device)
        largest = 2**bits
        if config.float_zero_point:
            z = significant(uniform(groups, n) * 2**bits, 5)
            zeros = z[:, group_order(column)].to(dtype)
        elif config.zero_point:
            z = integers(2**bits, groups, n)
            zeros = to_stream(z[:, group_order(interleaved(column, bits))], bits).contiguous()
        values = q - z.double()[group]

    s = torch.exp2(-4 * uniform(groups, n))
    excess = 15 if dtype == F16 else 127
    if name == "nvfp4":
        s = significant(s * 448, 4)
        second = ((1 + uniform(1)) / (2 * 448 * 6)).float()
        s[integers(16, groups, n) == 0] = 0
        scales = ((s * 128).half().view(torch.int16) >> 7).to(torch.uint8)[:, byte_order(column)]
        scales = scales.view(torch.float8_e4m3fn)
        global_scale = second * 2.0 ** (excess - 8)
        s = s * second
    elif name == "mxfp4":
        exponent = (s / largest).log2().floor()
        scales = (exponent + 127).to(torch.uint8)[:, byte_order(column)].view(torch.float8_e8m0fnu)
        s = exponent.exp2()
    else:
        s = significant(
            s * (1 - 2 * integers(2, groups, n)) / largest, 3 if config.float_zero_point else 8 + 3 * (dtype == F16)
        )
        stored = s * 2.0 ** ((excess - 7) * name.startswith("fp8"))
        scales = stored[:, (group_order if groups > 1 else channel_order)(column)].to(dtype)

    values = values * s[group]
    perm = uniform(k).argsort() if order else None
    plain_bias = (uniform(n) * 4 - 2).to(dtype) if bias else None
    return Weight(
        b_q_type=TYPE_IDS[str(config.weight).removeprefix("u") + "-zp" * config.zero_point],
        is_zp_float=config.float_zero_point,
        is_k_full=order != "shard",
        values=(values[perm.argsort()] if order else values).T,
        bias=plain_bias,
        b_q_weight=place_codes(q, bits).contiguous(),
        b_bias=plain_bias[channel_order(column)] if bias else None,
        b_scales=scales.contiguous(),
        global_scale=global_scale,
        b_zeros=None if zeros is None else zeros.contiguous(),
        g_idx=group.int() if order else None,
        perm=perm.int() if order else None,
    )


def stack(weights):
    def join(tensors):
        return torch.stack([t.view(torch.uint8) for t in tensors]).view(tensors[0].dtype)

    fields = [name for name, value in vars(weights[0]).items() if isinstance(value, torch.Tensor)]
    joined = {name: join([getattr(weight, name).contiguous() for weight in weights]) for name in fields}
    if "global_scale" in joined:
        joined["global_scale"] = joined["global_scale"].flatten()
    return replace(weights[0], **joined)


def random_experts(name, count, n, k, dtype, device, bias=False):
    return stack([random_weight(name, n, k, dtype, device, seed, bias) for seed in range(count)])


def columns_for(name, k):
    """The least K from `k` on that has several whole groups."""
    size = QuantConfig.parse(name).group_size or 64
    return max(-(-k // size), 2) * size
