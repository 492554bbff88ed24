"""Prepares scales, zero points and the bias for Marlin's layout. The functions have vLLM's names."""

import math

import torch
from torch import Tensor

from humming.marlin._ops import operator
from humming.standard import marlin_layout as layout

E4M3_LARGEST, E4M3_SMALLEST_NORMAL = 448, 2**-6


def _rows(name: str, values: Tensor, size_n: int) -> Tensor:
    if size_n < 1 or values.numel() % size_n or (values.dim() == 2 and size_n not in values.shape):
        raise ValueError(f"{name} must have shape [groups, {size_n}], got {list(values.shape)}")
    return values.reshape(values.numel() // size_n, size_n)


@operator()
def marlin_permute_scales(s: Tensor, size_k: int, size_n: int, group_size: int, is_a_8bit: bool = False) -> Tensor:
    """Scales [G, N] in Marlin's order. A `group_size` of -1, or of `size_k` or more, means one group."""
    layout.check_bits(4, is_a_8bit)
    is_grouped = group_size != -1 and group_size < size_k
    return (layout.group_order if is_grouped else layout.channel_order)(_rows("s", s, size_n))


@operator()
def marlin_moe_permute_scales(s: Tensor, size_k: int, size_n: int, group_size: int) -> Tensor:
    """Scales [experts, G, N] in Marlin's order."""
    if s.dim() != 3 or s.shape[2] != size_n:
        raise ValueError(f"s must have shape [experts, groups, {size_n}], got {list(s.shape)}")
    return marlin_permute_scales(s, size_k, size_n, group_size).view(s.shape)


@operator()
def marlin_permute_bias(s: Tensor) -> Tensor:
    """A bias [..., N] in Marlin's order."""
    return layout.channel_order(s)


@operator()
def marlin_zero_points(zp: Tensor, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False) -> Tensor:
    """Marlin's words from integer zero points [G, N], of which the low bits count. `size_k` is G."""
    layout.check_bits(num_bits, is_a_8bit)
    if zp.is_floating_point() or zp.shape != (size_k, size_n):
        raise ValueError(f"zp must be integers of shape [{size_k}, {size_n}], got {zp.dtype} {list(zp.shape)}")
    return layout.pack_interleaved(layout.group_order(zp.to(torch.uint8) & (1 << num_bits) - 1), num_bits)


@operator()
def awq_to_marlin_zero_points(
    q_zp_packed: Tensor, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False
) -> Tensor:
    """Marlin's words from AWQ's `qzeros`. `size_k` is G."""
    layout.check_bits(num_bits, is_a_8bit)
    layout.check_words("q_zp_packed", q_zp_packed, size_k, size_n * num_bits // 32)
    return marlin_zero_points(layout.unpack_interleaved(q_zp_packed, num_bits), size_k, size_n, num_bits)


@operator()
def moe_awq_to_marlin_zero_points(q_zp_packed: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """`awq_to_marlin_zero_points` with a leading dimension of experts."""
    layout.check_bits(num_bits)
    layout.check_words("q_zp_packed", q_zp_packed, *q_zp_packed.shape[:1], size_k, size_n * num_bits // 32)
    rows = q_zp_packed.flatten(0, 1)
    return awq_to_marlin_zero_points(rows, rows.shape[0], size_n, num_bits).view(q_zp_packed.shape)


@operator()
def marlin_make_workspace_new(device: torch.device, max_blocks_per_sm: int = 1) -> Tensor:
    """Zeros of the size that Marlin's kernels want. Humming's do not read them."""
    is_gpu = torch.device(device).type == "cuda"
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    return torch.zeros(sms * max_blocks_per_sm, dtype=torch.int32, device=device)


# ---- After `marlin_permute_scales`, for float weights ----


@operator()
def fp8_fused_exponent_bias_into_scales(scales: Tensor) -> Tensor:
    """FP8's scales, in the type of the activations."""
    return scales * 2.0 ** layout.log2_excess(scales.dtype, 8)


@operator()
def mxfp4_marlin_process_scales(marlin_scales: Tensor) -> Tensor:
    """MXFP4's scales as e8m0, from floats."""
    if not marlin_scales.is_floating_point():
        raise ValueError(f"marlin_scales must be floats, got {marlin_scales.dtype}; view bytes as float8_e8m0fnu")
    return layout.byte_order(marlin_scales).to(torch.float8_e8m0fnu)


@operator()
def nvfp4_marlin_process_global_scale(global_scale: Tensor, a_dtype: torch.dtype | None = None) -> Tensor:
    """NVFP4's global scale, for activations of `a_dtype`, which is by default its own type."""
    return global_scale * 2.0 ** layout.log2_excess(a_dtype or global_scale.dtype, 4)


def nvfp4_marlin_process_scales(
    marlin_scales: Tensor, scale_factor: float | None = None, a_dtype: torch.dtype | None = None
) -> tuple[Tensor, float]:
    """Returns NVFP4's scale bytes, and the power of two that they were multiplied by. Divide the global scale by it.

    As in vLLM, float16 activations get no such factor, and scales that remain below 2^-6 become zero.
    """
    scales = layout.byte_order(marlin_scales).half().float()
    low, high = torch.stack(scales.aminmax()).tolist()
    if not 0 <= low <= high <= E4M3_LARGEST:
        raise ValueError(f"marlin_scales must be from 0 to {E4M3_LARGEST}, got {low} to {high}")
    if scale_factor is None:
        scale_factor = 2.0 ** math.floor(math.log2(E4M3_LARGEST / high)) if high and a_dtype != torch.float16 else 1.0
    if not 1 <= scale_factor <= (E4M3_LARGEST / high if high else math.inf):
        raise ValueError(f"scale_factor must be at least 1, and keep {high} within {E4M3_LARGEST}, got {scale_factor}")
    scales = scales * scale_factor
    raised = (scales * 128).where(scales >= E4M3_SMALLEST_NORMAL, 0).half()
    return (raised.view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e4m3fn), scale_factor
