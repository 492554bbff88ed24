"""Converts Marlin's tensors to standard ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from humming.config import GROUP_UNIT, QuantConfig, ceil_div
from humming.dtypes import ACTIVATION_DTYPES
from humming.standard import WIDE_FLOATS, Tensors, check_tensor, group_index
from humming.standard import marlin_layout as layout
from humming.standard.stream import pack_stream

if TYPE_CHECKING:

    class ScalarType(Protocol):
        @property
        def id(self) -> int: ...

    WeightType = ScalarType | int
else:
    WeightType = int  # as an operator's schema has it


class scalar_types:
    """The ids of vLLM's `ScalarType`s. The calls take these, or any object that has one as its `id`."""

    uint4b8 = 1125899907892224
    uint8b128 = 1125899923621888
    uint4 = 1125899906843648
    uint8 = 1125899906844672
    float8_e4m3fn = 2814749767172868
    float4_e2m1f = 562949953487106


def type_id(b_q_type: WeightType) -> int:
    if isinstance(b_q_type, int | torch.SymInt):
        return b_q_type  # type: ignore[return-value]
    if not hasattr(b_q_type, "id"):
        raise TypeError(f"b_q_type must be a ScalarType or its id, such as scalar_types.uint4b8, got {b_q_type!r}")
    return b_q_type.id


WEIGHTS = {
    scalar_types.uint4b8: "int4",
    scalar_types.uint8b128: "int8",
    scalar_types.uint4: "int4-zp",
    scalar_types.uint8: "int8-zp",
    scalar_types.float8_e4m3fn: "float8e4m3",
    scalar_types.float4_e2m1f: "float4e2m1",
}


def _present(name: str, tensor: Tensor | None, accepted: Sequence[torch.dtype]) -> Tensor | None:
    is_absent = tensor is None or (isinstance(tensor, Tensor) and tensor.numel() == 0)
    return None if is_absent else check_tensor(name, tensor, accepted)


def to_standard(
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_q_type: WeightType = scalar_types.uint4b8,
    b_zeros: Tensor | None = None,
    b_bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    g_idx: Tensor | None = None,
    perm: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[QuantConfig, Tensors, torch.dtype | None]:
    """The config and tensors of the same weight, and its 16-bit type: `dtype`, or else any that the tensors have."""
    if (kind := type_id(b_q_type)) not in WEIGHTS:
        raise ValueError(f"b_q_type must be one of humming.marlin.scalar_types, got {kind}")
    plain = QuantConfig.parse(WEIGHTS[kind])
    bits = plain.weight.num_bits
    is_fp4 = kind == scalar_types.float4_e2m1f
    byte_types = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)
    words = check_tensor("b_q_weight", b_q_weight, [torch.int32])
    scales = check_tensor("b_scales", b_scales, byte_types if is_fp4 else ACTIVATION_DTYPES)
    zeros = _present("b_zeros", b_zeros, (torch.int32, *ACTIVATION_DTYPES))
    bias = _present("b_bias", b_bias, ACTIVATION_DTYPES)
    second = _present("global_scale", global_scale, WIDE_FLOATS)
    g_idx, perm = (_present(*pair, (torch.int32, torch.int64)) for pair in (("g_idx", g_idx), ("perm", perm)))
    found = [tensor.dtype for tensor in (scales, bias, second) if tensor is not None]
    dtype = dtype or next((each for each in found if each in ACTIVATION_DTYPES), None)

    if words.dim() != 2 or scales.dim() != 2 or not scales.numel():
        raise ValueError(
            f"b_q_weight and b_scales must have shapes [K / 16, N * {bits // 2}] and [groups, N], "
            f"got {list(words.shape)} and {list(scales.shape)}"
        )
    k = len(words) * layout.TILE_K
    groups, n = scales.shape
    layout.check_sizes(k, n)
    layout.check_words("b_q_weight", words, len(words), n * bits // 2)
    if (zeros is not None) != plain.zero_point:
        raise ValueError(f"b_zeros must be given for uint4 and uint8, and for no other type; got the type {plain}")
    if (g_idx is None) != (perm is None):
        raise ValueError(f"act-order takes both g_idx and perm, got only {'g_idx' if perm is None else 'perm'}")

    codes = layout.unpack_codes(words, bits)
    tensors = {}
    group_size = k // groups
    if g_idx is not None and perm is not None:
        places = layout.checked_perm(perm, k).argsort()
        codes = codes[places.to(codes.device)]
        if groups > 1:
            tensors["g_idx"] = group_index(g_idx, k, groups)[places.to(g_idx.device)]
            group_size = ceil_div(int(g_idx.bincount().max()), GROUP_UNIT) * GROUP_UNIT
    elif k % (groups * GROUP_UNIT):
        raise ValueError(f"b_scales must divide {k} columns into groups of a multiple of 16, got {groups} rows")
    tensors["weight"] = layout.to_words(codes.t(), bits)

    is_nvfp4 = is_fp4 and k == 16 * groups
    if (second is not None) != is_nvfp4:
        raise ValueError(
            f"global_scale must be given for NVFP4, and only then; got {plain} with {groups} groups of {k}"
        )
    if not is_fp4:
        scales = (layout.group_order if groups > 1 else layout.channel_order)(scales)
        if kind == scalar_types.float8_e4m3fn:
            scales = scales.float() / 2.0 ** layout.log2_excess(scales.dtype, 8)
    elif scales.dtype == (torch.float8_e8m0fnu if is_nvfp4 else torch.float8_e4m3fn) or k // groups not in (16, 32):
        raise ValueError(
            "FP4 takes float8_e4m3fn scales for groups of 16, or float8_e8m0fnu for groups of 32, "
            f"got {scales.dtype} for {groups} groups of {k} columns"
        )
    else:
        scales = layout.group_order(layout.byte_order(scales.view(torch.uint8)))
    if second is not None:
        if dtype is None:
            raise ValueError("dtype must name the activations' type that global_scale was prepared for, got None")
        if second.numel() != 1:
            raise ValueError(f"global_scale must have one value, got shape {list(second.shape)}")
        tensors["weight_scale_2"] = second.float().flatten() / 2.0 ** layout.log2_excess(dtype, 4)
        scales = (scales.short() << 7).view(torch.float16).float() / 128
        if torch.equal((narrow := scales.to(torch.float8_e4m3fn)).float(), scales):  # true of what vLLM prepares
            scales = narrow
    tensors["weight_scale"] = scales.t()

    if zeros is not None:
        tensors["zero_point"] = _zero_points(zeros, groups, n, bits)
    if bias is not None:
        tensors["bias"] = layout.channel_order(bias)
    scale_dtype = {torch.uint8: "float8e8m0", torch.float8_e4m3fn: "float8e4m3"}.get(scales.dtype)
    config = QuantConfig(
        plain.weight, group_size if groups > 1 else None, zero_point=plain.zero_point, scale_dtype=scale_dtype
    )
    return config, tensors, dtype


def _zero_points(zeros: Tensor, groups: int, n: int, bits: int) -> Tensor:
    if not zeros.is_floating_point():
        layout.check_words("b_zeros", zeros, groups, n * bits // 32)
        return pack_stream(layout.group_order(layout.unpack_interleaved(zeros, bits)), bits).t()
    if zeros.shape != (groups, n) or groups == 1:
        raise ValueError(f"float b_zeros need several groups, and shape [{groups}, {n}], got {list(zeros.shape)}")
    return layout.group_order(zeros).t()
