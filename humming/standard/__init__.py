"""Checks standard tensors, the portable form of a quantized weight, and dequantizes them in plain torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from humming import dtypes
from humming.config import QuantConfig, ceil_div, check_shape
from humming.dtypes import DataType
from humming.standard.stream import unpack_stream

Tensors = dict[str, torch.Tensor]

INPUT_KEYS = ("input_scale", "input_zero_point")
KEYS = ("weight", "weight_scale", "zero_point", "weight_scale_2", *INPUT_KEYS, "g_idx", "bias")
WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PLAIN_FLOATS = (*WIDE_FLOATS, torch.float64)  # the types of a weight that is not quantized


def check_tensor(name: str, tensor: object, accepted: Sequence[torch.dtype]) -> torch.Tensor:
    """Returns `tensor`, detached, if it holds data of an accepted type."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in accepted:
        raise TypeError(f"{name} must be {' or '.join(map(str, accepted))}, got {tensor.dtype}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor with data, got {tensor.layout} on {tensor.device}")
    return tensor.detach()


def check_size(name: str, tensor: torch.Tensor, shapes: Sequence[tuple[int, ...]], meaning: str) -> None:
    if tensor.shape not in shapes:
        accepted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {accepted} ({meaning}), got {list(tensor.shape)}")


def check_finite(name: str, values: torch.Tensor) -> None:
    if not (finite := values.isfinite()).all():
        index = (~finite).nonzero()[0].tolist()
        raise ValueError(f"{name} must be finite as {values.dtype}, got {values[tuple(index)].item()} at {index}")


def scale_dtype_of(scale: torch.Tensor) -> DataType:
    """The type of a normalized `weight_scale`."""
    return dtypes.float8e8m0 if scale.dtype == torch.uint8 else DataType.from_torch_dtype(scale.dtype)


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """A normalized `weight_scale` in float32."""
    if scale.dtype != torch.uint8:
        return scale.float()
    # Byte e is a float32's exponent field, except that 0 means the subnormal 2^-127.
    return (scale.int() << 23).clamp_min(1 << 22).view(torch.float32)


def normalize(
    tensors: Mapping[str, torch.Tensor | None], config: QuantConfig, n: int, k: int
) -> tuple[QuantConfig, Tensors]:
    """Checks standard tensors and gives each its one shape, on the device of `weight`.

    Returns them with the config that describes them: the tensors decide whether a scale is per tensor or per channel,
    and may add zero points or a second scale. What the config promises must be there.
    """
    check_shape(n, k)
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if unknown := given.keys() - set(KEYS):
        raise ValueError(f"tensors has the unknown key {min(unknown)!r}; the standard keys are {', '.join(KEYS)}")
    is_static = config.activation_scale_type == "static"
    required = (True, True, config.zero_point, config.scale_2_type, is_static, config.activation_zero_point)
    for name, is_required in zip(KEYS, required, strict=False):
        if is_required and name not in given:
            raise ValueError(f"tensors lacks {name!r}, which {config} needs; got {', '.join(given) or 'none'}")
        if name in INPUT_KEYS and name in given and not is_required:
            option = "activation_scale_type='static'" if name == "input_scale" else "activation_zero_point=True"
            raise ValueError(f"tensors has {name!r}, which {config} does not use; drop it, or set {option}")

    result = {"weight": _codes(given["weight"], config.weight, n, k)}
    config, result["weight_scale"] = _scales(given["weight_scale"], config, n, k, "g_idx" in given)
    groups = result["weight_scale"].shape[1]
    if "zero_point" in given:
        config, result["zero_point"] = _zero_points(given["zero_point"], config, n, groups)
    if "weight_scale_2" in given:
        second = check_tensor("weight_scale_2", given["weight_scale_2"], WIDE_FLOATS)
        config = replace(config, scale_2_type=_extent("weight_scale_2", second, n, config.scale_2_type or "tensor"))
        result["weight_scale_2"] = second.flatten().float()
        check_finite("weight_scale_2", second)
    if is_static:
        limits = torch.finfo(torch.float32)
        result["input_scale"] = _single("input_scale", given, WIDE_FLOATS, limits.tiny, limits.max).float()
    if config.activation_zero_point:
        integers = (torch.int8, torch.int32, torch.int64)
        result["input_zero_point"] = _single("input_zero_point", given, integers, -128, 127).int()
    if "g_idx" in given:
        result["g_idx"] = group_index(given["g_idx"], k, groups)
    if "bias" in given:
        result["bias"] = check_tensor("bias", given["bias"], PLAIN_FLOATS)
        check_size("bias", result["bias"], [(n,)], "one value per output channel")
    return config, {name: tensor.to(result["weight"].device) for name, tensor in result.items()}


def _extent(name: str, scale: torch.Tensor, n: int, if_ambiguous: str) -> str:
    """Whether a scale without groups is per "tensor" or per "channel"."""
    if scale.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
        raise ValueError(f"{name} must have shape [1] (per tensor) or [{n}] (per channel), got {list(scale.shape)}")
    return if_ambiguous if n == 1 else "tensor" if scale.numel() == 1 else "channel"


def _single(name: str, given: Tensors, accepted: Sequence[torch.dtype], low: float, high: float) -> torch.Tensor:
    tensor = check_tensor(name, given[name], accepted)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have shape [1] (one value for all activations), got {list(tensor.shape)}")
    if not low <= tensor.item() <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {tensor.item()}")
    return tensor.reshape(1)


def _codes(weight: torch.Tensor, weight_type: DataType, n: int, k: int) -> torch.Tensor:
    weight = check_tensor("weight", weight, [torch.int32])
    check_size("weight", weight, [(n, ceil_div(k * weight_type.num_bits, 32))], f"{n} rows of {k} {weight_type} codes")
    if weight_type in (dtypes.float8e4m3, dtypes.float8e5m2):
        magnitude = weight.unsqueeze(-1).view(torch.uint8).flatten(1)[:, :k] & 0x7F
        if magnitude.max() >= len(weight_type.magnitudes()):
            index = list(divmod(int(magnitude.argmax()), k))
            raise ValueError(f"weight must hold finite {weight_type} codes, got NaN or infinity at {index}")
    return weight


def _scales(
    scale: torch.Tensor, config: QuantConfig, n: int, k: int, has_group_index: bool
) -> tuple[QuantConfig, torch.Tensor]:
    accepted: tuple[torch.dtype, ...] = WIDE_FLOATS
    if config.scale_dtype and config.scale_dtype.num_bits == 8:
        accepted += (dtypes.TORCH_DTYPES[config.scale_dtype], torch.uint8)
    scale = check_tensor(f"weight_scale of {config}", scale, accepted)
    if scale.element_size() == 1:
        scale = scale.view(torch.float8_e4m3fn if config.scale_dtype == dtypes.float8e4m3 else torch.uint8)

    if config.group_size:
        rows = ceil_div(n, config.group_size_n or 1)
        # A shard of an act-order weight keeps the scales of all groups, however few columns it has.
        groups = max(scale.shape[1], 1) if has_group_index and scale.dim() == 2 else ceil_div(k, config.group_size)
        if groups == 1 and scale.dim() < 2:
            scale = scale.reshape(-1, 1)
        check_size("weight_scale", scale, [(rows, groups)], f"{config} on {n} x {k}")
    else:
        config = replace(config, scale_type=_extent("weight_scale", scale, n, config.scale_type or "channel"))
        scale = scale.reshape(-1, 1)
    check_finite("weight_scale", scale_values(scale))
    return config, scale


def _zero_points(zero: torch.Tensor, config: QuantConfig, n: int, groups: int) -> tuple[QuantConfig, torch.Tensor]:
    zero = check_tensor("zero_point", zero, (torch.int32, *WIDE_FLOATS))
    config = replace(config, zero_point=True, float_zero_point=zero.is_floating_point())
    if groups == 1 and zero.dim() == 1:
        zero = zero[:, None]
    if config.float_zero_point:
        check_size("zero_point", zero, [(n, groups)], "a float for each row and group")
        check_finite("zero_point", zero)
    else:
        words = ceil_div(n * config.weight.num_bits, 32)
        check_size("zero_point", zero, [(words, groups)], f"a stream of {n} {config.weight} codes for each group")
    return config, zero


def group_index(g_idx: torch.Tensor, k: int, groups: int) -> torch.Tensor:
    g_idx = check_tensor("g_idx", g_idx, (torch.int32, torch.int64))
    check_size("g_idx", g_idx, [(k,)], "the group of each column")
    for value in torch.stack([g_idx.min(), g_idx.max()]).tolist():
        if not 0 <= value < groups:
            raise ValueError(f"g_idx must be from 0 to {groups - 1}, as weight_scale has {groups} groups, got {value}")
    return g_idx.int()


def dequantize(tensors: Mapping[str, torch.Tensor | None], config: QuantConfig | str, n: int, k: int) -> torch.Tensor:
    """The float32 weight [n, k] that standard tensors stand for. A rotated weight stays rotated."""
    of_weight = {name: tensor for name, tensor in tensors.items() if name not in INPUT_KEYS}
    config, checked = normalize(of_weight, QuantConfig.parse(config).without_activation(), n, k)
    bits = config.weight.num_bits
    device = checked["weight"].device
    group = checked.get("g_idx", torch.arange(k, device=device) // (config.group_size or k))
    codes = unpack_stream(checked["weight"], bits, k)
    if config.weight.is_floating_point_type:
        magnitudes = torch.tensor(config.weight.magnitudes(), dtype=torch.float32, device=device)
        values = magnitudes[codes & (2 ** (bits - 1) - 1)]
        values = torch.where(codes >= 2 ** (bits - 1), -values, values)
    elif config.zero_point:
        zero = checked["zero_point"]
        values = codes.float() - (zero if config.float_zero_point else unpack_stream(zero.T, bits, n).T)[:, group]
    else:
        values = codes.float() - 2 ** (bits - 1)

    rows_per_scale = n if config.scale_type == "tensor" else config.group_size_n or 1
    scale = scale_values(checked["weight_scale"])[torch.arange(n, device=device) // rows_per_scale]
    if config.scale_2_type:
        scale = scale * checked["weight_scale_2"][:, None]
    return values * scale[:, group]


def select_rows(stack: torch.Tensor, index: torch.Tensor, dim: int = 1) -> torch.Tensor:
    """As `index_select`. It also works for the 8-bit floats, which torch cannot index."""
    plain = stack.view(torch.uint8) if stack.element_size() == 1 else stack
    return plain.index_select(dim, index.to(stack.device)).view(stack.dtype)
