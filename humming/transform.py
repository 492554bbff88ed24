"""Between standard tensors and the packed form that the kernels read."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from humming import _ops, dtypes, standard
from humming.config import GROUP_UNIT, LayerConfig, QuantConfig, ceil_div
from humming.standard import Tensors


def repack(
    tensors: Mapping[str, torch.Tensor | None], config: QuantConfig | str, n: int, k: int, dtype: torch.dtype
) -> tuple[LayerConfig, Tensors]:
    """Checks the standard tensors of an [n, k] weight and packs them, on their device, for activations of `dtype`.

    The result has the opaque `weight` and `weight_scale`, and a plain `bias` if one was given.
    """
    config, checked = standard.normalize(tensors, QuantConfig.parse(config), n, k)
    scale, zero = checked["weight_scale"], checked.get("zero_point")
    layer_config = LayerConfig(config, dtype, n, k, standard.scale_dtype_of(scale))
    if dtypes.default_dtype(scale.device, dtype) != dtype:
        raise ValueError(f"dtype={dtype} needs compute capability 8.0, which {scale.device} lacks; use torch.float16")

    if scale.element_size() == 1:
        scale = scale.view(torch.uint8)
    if config.float_zero_point:
        zero = _cast("zero_point", checked["zero_point"], dtype)
    order = None
    if "g_idx" in checked and config.group_size:
        layer_config, order = _arrange_columns(layer_config, checked["g_idx"], scale.shape[1])
        if layer_config.group_repeats:
            packed_k = k if order is None else len(order)
            source = _source_groups(layer_config, packed_k, scale.device)
            scale, zero = scale[:, source], None if zero is None else zero[:, source]

    weight, weight_scale = _ops.repack(
        checked["weight"], scale, zero, checked.get("weight_scale_2"), order, layer_config.format_code, n, k
    )
    packed = {"weight": weight, "weight_scale": weight_scale}
    if "bias" in checked:
        packed["bias"] = _cast("bias", checked["bias"], dtype)
    wait_for_writes(weight)
    return layer_config, packed


def unpack(layer_config: LayerConfig, packed: Mapping[str, torch.Tensor | None]) -> Tensors:
    """The standard tensors that pack to the same bits. Groups that no column of a shard uses come back as zeros."""
    config, n, k = layer_config.quant, layer_config.shape_n, layer_config.shape_k
    weight, scale, zero, second, order = _ops.unpack(
        packed["weight"], packed["weight_scale"], layer_config.format_code, n, k
    )
    tensors = {"weight": weight, "weight_scale": scale.flatten() if config.scale_type == "tensor" else scale}
    if config.zero_point:
        tensors["zero_point"] = zero
    if layer_config.group_repeats:
        tensors |= _restore_groups(layer_config, tensors, order if layer_config.reordered else None)
    if layer_config.scale_dtype == dtypes.float8e4m3:
        tensors["weight_scale"] = tensors["weight_scale"].view(torch.float8_e4m3fn)
    if config.scale_2_type:
        tensors["weight_scale_2"] = second
    if (bias := packed.get("bias")) is not None:
        tensors["bias"] = bias.detach()
    return tensors


def wait_for_writes(packed: torch.Tensor) -> None:
    """Call after writing a packed tensor: a GEMM starts reading weights before the kernel ahead of it has finished."""
    if packed.is_cuda:
        torch.cuda.current_stream(packed.device).synchronize()


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    standard.check_finite(name, result)
    return result


# ---- Act-order ----
#
# Kernels want each group's columns side by side, in groups of one size. So columns are sorted by group. A shard of K
# has groups of any length: each is padded to a whole number of smaller packed groups, which repeat its scale.


def _arrange_columns(
    layer_config: LayerConfig, g_idx: torch.Tensor, groups: int
) -> tuple[LayerConfig, torch.Tensor | None]:
    """The config that records the arrangement and, if any column moves, each packed one's source (-1: padding)."""
    config, k = layer_config.quant, layer_config.shape_k
    assert config.group_size is not None
    group, source = g_idx.cpu().long().sort(stable=True)
    columns = torch.arange(k, device="cpu")
    in_order = torch.equal(source, columns)
    if in_order and groups == ceil_div(k, config.group_size) and torch.equal(group, columns // config.group_size):
        return layer_config, None

    counts = group.bincount(minlength=groups)

    def arranged(size: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Each group's packed groups, each sorted column's place, and the packed width."""
        repeats = (counts + size - 1) // size
        padding = repeats * size - counts
        place = columns + (padding.cumsum(0) - padding)[group]
        return repeats, place, ceil_div(int(place[-1]) + 1, _ops.STEP_K) * _ops.STEP_K

    def bits_per_row(size: int) -> float:
        return arranged(size)[2] * (config.weight.num_bits + 16 / math.gcd(size, _ops.STEP_K))

    size = min((config.group_size, 2 * GROUP_UNIT, GROUP_UNIT), key=bits_per_row)
    repeats, place, packed_k = arranged(size)
    reordered = not torch.equal(place, source)
    layer_config = replace(
        layer_config, reordered=reordered, packed_group_size=size, group_repeats=tuple(repeats.tolist())
    )
    if not reordered:
        return layer_config, None
    order = source.new_full((packed_k,), -1).scatter_(0, place, source)
    return layer_config, order.to(g_idx.device, torch.int32)


def _source_groups(layer_config: LayerConfig, packed_k: int, device: torch.device) -> torch.Tensor:
    """The source group of each packed group. Those of nothing but padding repeat the last."""
    assert layer_config.packed_group_size is not None
    source = [group for group, repeats in enumerate(layer_config.group_repeats) for _ in range(repeats)]
    source += source[-1:] * (ceil_div(packed_k, layer_config.packed_group_size) - len(source))
    return torch.tensor(source, device=device)


def _restore_groups(layer_config: LayerConfig, tensors: Tensors, order: torch.Tensor | None) -> Tensors:
    """`g_idx`, and the scales and zero points of the source groups, from those of the packed groups."""
    assert layer_config.packed_group_size is not None
    k, device = layer_config.shape_k, tensors["weight"].device
    source = _source_groups(layer_config, k if order is None else len(order), device)
    repeats = torch.tensor(layer_config.group_repeats, device=device)
    first = (repeats.cumsum(0) - repeats).clamp_max(len(source) - 1)
    restored = {
        name: tensors[name][:, first].masked_fill(repeats == 0, 0)
        for name in ("weight_scale", "zero_point")
        if name in tensors
    }
    place = torch.arange(k, device=device) if order is None else order.argsort()[-k:]  # padding sorts first
    return restored | {"g_idx": source[place // layer_config.packed_group_size].int()}
