"""Converts between standard tensors and the packed form that the kernels read."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from humming import _device, _ops, dtypes, standard
from humming._functional import block_scaled
from humming.config import GROUP_UNIT, MXFP4_GROUP, LayerConfig, QuantConfig, ceil_div, has_folded_form
from humming.dtypes import DataType
from humming.standard import Tensors


class Arrangement(NamedTuple):
    """How columns with a `g_idx` are packed. The experts of a layer share one."""

    group_size: int
    packed_k: int
    reordered: bool


def repack(
    tensors: Mapping[str, torch.Tensor | None],
    config: QuantConfig | str,
    n: int,
    k: int,
    dtype: torch.dtype,
    fold: bool = True,
    arrangement: Arrangement | None = None,
) -> tuple[LayerConfig, Tensors]:
    """Checks the standard tensors of an [n, k] weight and packs them, on their device, for activations of `dtype`.

    The result has the opaque `weight` and `weight_scale`, and plain copies of any `bias`, `input_scale` and
    `input_zero_point`. With `fold`, the weight is folded if `can_fold` allows it.
    """
    config, checked = standard.normalize(tensors, QuantConfig.parse(config), n, k)
    scale = checked["weight_scale"]
    zero = checked.get("zero_point")
    layer_config = LayerConfig(config, dtype, n, k, standard.scale_dtype_of(scale))
    if dtypes.default_dtype(scale.device, dtype) != dtype:
        raise ValueError(f"dtype={dtype} needs compute capability 8.0, which {scale.device} lacks; use torch.float16")
    check_device(config, scale.device)
    block_scaled.prepare(config, scale.device)

    if scale.element_size() == 1:
        scale = scale.view(torch.uint8)
    if config.float_zero_point:
        zero = _cast("zero_point", checked["zero_point"], dtype)
    order = None
    if "g_idx" in checked and config.group_size:
        layer_config, order = _arrange_columns(layer_config, checked["g_idx"], scale.shape[1], arrangement)
        if layer_config.group_repeats:
            packed_k = k if order is None else len(order)
            source = _source_groups(layer_config, packed_k, scale.device)
            scale = scale[:, source]
            zero = None if zero is None else zero[:, source]
    if fold and not layer_config.group_repeats and _fits_fold(checked, config, k):
        layer_config = replace(layer_config, folded=True)

    weight, weight_scale = _ops.repack(
        checked["weight"], scale, zero, checked.get("weight_scale_2"), order, layer_config.format_code, n, k
    )
    packed = {"weight": weight, "weight_scale": weight_scale}
    packed |= {name: checked[name].clone() for name in standard.INPUT_KEYS if name in checked}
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
    tensors |= {name: value.clone() for name in standard.INPUT_KEYS if (value := packed.get(name)) is not None}
    if (bias := packed.get("bias")) is not None:
        tensors["bias"] = bias.detach()
    return tensors


def wait_for_writes(packed: torch.Tensor) -> None:
    """Call this after writing a packed tensor. With PDL, a GEMM reads weights before the previous kernel has ended."""
    if packed.is_cuda:
        torch.cuda.current_stream(packed.device).synchronize()


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    standard.check_finite(name, result)
    return result


# ---- Quantized activations ----


def can_run(config: QuantConfig, device: torch.device) -> bool:
    """Whether `device` has tensor cores for the config's activations. The CPU runs everything."""
    needs_fp8 = config.activation in (dtypes.float8e4m3, dtypes.float8e5m2)
    return not needs_fp8 or device.type != "cuda" or _device.gpu_profile(device).arch >= 89


def is_worthwhile(config: QuantConfig, device: torch.device) -> bool:
    """4-bit activations run everywhere, but they are faster than 16-bit ones only on the tensor cores of SM120."""
    if not config.fp4_activation:
        return can_run(config, device)
    return block_scaled.is_used(device)


def check_device(config: QuantConfig, device: torch.device) -> None:
    if not can_run(config, device):
        raise ValueError(
            f"activation='{config.activation}' needs compute capability 8.9, which {device} lacks. The nearest "
            "supported is activation=None; a checkpoint loaded with activation='auto' falls back to that."
        )


def select_activation(
    tensors: Mapping[str, torch.Tensor | None],
    config: QuantConfig,
    k: int,
    device: torch.device,
    activation: DataType | str | torch.dtype | None,
) -> tuple[dict[str, torch.Tensor | None], QuantConfig]:
    """The standard tensors and config to pack, given the activations that the source and the user ask for.

    `activation` is "config" for exactly the config's; "auto" for the same where that is worthwhile, and else 16 bits;
    None for 16 bits; or a type, which gets a scale per token unless it is the config's. Packing refuses what cannot
    run.
    """
    if activation == "config":
        return dict(tensors), config
    if activation == "auto":
        if not (is_worthwhile(config, device) and _allows_tensors(config, k, tensors)):
            config = config.without_activation()
    elif activation is None or dtypes.activation_dtype(activation):
        config = config.without_activation()
    elif (named := replace(config.without_activation(), activation=activation)).activation != config.activation:  # type: ignore[arg-type]
        config = named
    used = {"input_scale": config.activation_scale_type == "static", "input_zero_point": config.activation_zero_point}
    return {name: tensor for name, tensor in tensors.items() if used.get(name, True)}, config


def _allows_tensors(config: QuantConfig, k: int, tensors: Mapping[str, torch.Tensor | None]) -> bool:
    g_idx, scale = tensors.get("g_idx"), tensors.get("weight_scale")
    if config.fp4_activation and isinstance(scale, torch.Tensor) and scale.element_size() > 1:
        return False
    reordered = False
    if (
        isinstance(g_idx, torch.Tensor)
        and config.group_size
        and (config.activation_group_size or config.fp4_activation)
    ):
        reordered = g_idx.shape[-1:] != (k,) or bool(
            (g_idx != torch.arange(k, device=g_idx.device) // config.group_size).any()
        )
    try:
        config.check_columns(k, reordered)
    except ValueError:
        return False
    return True


def can_fold(tensors: Mapping[str, torch.Tensor | None], config: QuantConfig | str, n: int, k: int) -> bool:
    """Whether this is MXFP4 with e4m3 activations, and each row's scales can be multiplied exactly into e4m3 weights.

    Weights that must share a LayerConfig are packed with `fold=all(can_fold(...) for each)`.
    """
    config = QuantConfig.parse(config)
    if not has_folded_form(config) or tensors.get("g_idx") is not None:
        return False
    return _fits_fold(standard.normalize(tensors, config, n, k)[1], config, k)


def _fits_fold(checked: Tensors, config: QuantConfig, k: int) -> bool:
    if not has_folded_form(config) or checked["weight_scale"].dtype != torch.uint8:
        return False
    magnitudes = checked["weight"] & 0x77777777
    if k % 8:
        magnitudes[:, -1] &= 16 ** (k % 8) - 1
    words = MXFP4_GROUP // 8
    is_zero = ~F.pad(magnitudes != 0, (0, -magnitudes.shape[1] % words)).unflatten(1, (-1, words)).any(2)
    exponents = checked["weight_scale"][torch.arange(len(is_zero), device=is_zero.device) // (config.group_size_n or 1)]
    ranges = exponents.masked_fill(is_zero, 0).amax(1).int() - exponents.masked_fill(is_zero, 255).amin(1).int()
    return bool(ranges.max() <= _ops.FOLD_RANGE)


# ---- Act-order ----
#
# The kernels need contiguous groups of one size, so columns are sorted by group. In a shard of K, groups may have any
# length. Each is padded to a whole number of smaller packed groups, which repeat its scale.


def _places(g_idx: torch.Tensor, groups: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes sorted group indices [weights, K]. Returns each group's count of packed groups, and each column's place."""
    counts = g_idx.new_zeros(len(g_idx), groups).scatter_add_(1, g_idx, torch.ones_like(g_idx))
    repeats = (counts + size - 1) // size
    padding = repeats * size - counts
    return repeats, torch.arange(g_idx.shape[1], device="cpu") + (padding.cumsum(1) - padding).gather(1, g_idx)


def choose_arrangement(config: QuantConfig, g_idx: torch.Tensor, groups: int) -> Arrangement | None:
    """The smallest arrangement that fits every row of `g_idx` [weights, K]. None if all groups are already regular."""
    assert config.group_size is not None
    g_idx = g_idx.cpu().long()
    k = g_idx.shape[1]
    if groups == ceil_div(k, config.group_size) and (g_idx == torch.arange(k, device="cpu") // config.group_size).all():
        return None
    group, source = g_idx.sort(stable=True)

    def arranged(size: int) -> Arrangement:
        place = _places(group, groups, size)[1]
        packed_k = ceil_div(int(place.max()) + 1, _ops.TILE_COLUMNS) * _ops.TILE_COLUMNS
        return Arrangement(size, packed_k, reordered=not torch.equal(place, source))

    def bits_per_row(choice: Arrangement) -> float:
        return choice.packed_k * (config.weight.num_bits + 16 / math.gcd(choice.group_size, _ops.TILE_COLUMNS))

    return min(map(arranged, (config.group_size, 2 * GROUP_UNIT, GROUP_UNIT)), key=bits_per_row)


def _arrange_columns(
    layer_config: LayerConfig, g_idx: torch.Tensor, groups: int, arrangement: Arrangement | None
) -> tuple[LayerConfig, torch.Tensor | None]:
    """Returns the config with the arrangement, and the column order if any column moves. In it, -1 is padding."""
    if not (arrangement := arrangement or choose_arrangement(layer_config.quant, g_idx[None], groups)):
        return layer_config, None
    size, packed_k, reordered = arrangement
    group, source = g_idx.cpu().long().sort(stable=True)
    (repeats,), (place,) = _places(group[None], groups, size)
    layer_config = replace(
        layer_config, reordered=reordered, packed_group_size=size, group_repeats=tuple(repeats.tolist())
    )
    if not reordered:
        return layer_config, None
    order = source.new_full((packed_k,), -1).scatter_(0, place, source)
    return layer_config, order.to(g_idx.device, torch.int32)


def _source_groups(layer_config: LayerConfig, packed_k: int, device: torch.device) -> torch.Tensor:
    """The source group of each packed group. Groups that hold only padding repeat the last one."""
    assert layer_config.packed_group_size is not None
    source = [group for group, repeats in enumerate(layer_config.group_repeats) for _ in range(repeats)]
    source += source[-1:] * (ceil_div(packed_k, layer_config.packed_group_size) - len(source))
    return torch.tensor(source, device=device)


def _restore_groups(layer_config: LayerConfig, tensors: Tensors, order: torch.Tensor | None) -> Tensors:
    """Recovers `g_idx`, and the scales and zero points of the source groups, from the packed groups."""
    assert layer_config.packed_group_size is not None
    k = layer_config.shape_k
    device = tensors["weight"].device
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
