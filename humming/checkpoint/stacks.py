"""Between standard tensors of single projections and those of a layer of experts. No weight changes its value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from humming.checkpoint.base import QuantizedWeight
from humming.config import QuantConfig
from humming.dtypes import DataType
from humming.standard import INPUT_KEYS, select_rows
from humming.standard.stream import pack_stream, unpack_stream


def stack(experts: Mapping[str, QuantizedWeight]) -> QuantizedWeight:
    """One projection of all experts, given by name for messages. Tensors gain a leading dimension, but the input's."""
    parts = _make_alike(experts)
    tensors = {leaf: torch.stack(_column(parts, leaf)) for leaf in parts[0].tensors if leaf not in INPUT_KEYS}
    return replace(parts[0], tensors=tensors | _widest_input(parts))


def unstack(weight: QuantizedWeight) -> list[QuantizedWeight]:
    return [
        replace(weight, tensors={leaf: t if leaf in INPUT_KEYS else t[expert] for leaf, t in weight.tensors.items()})
        for expert in range(len(weight.tensors["weight"]))
    ]


def join(projections: Mapping[str, QuantizedWeight]) -> QuantizedWeight:
    """`w13` from the stacks of gate and up. Each keeps its own scales, even those per tensor or per block."""
    parts = _make_alike(projections)
    if "g_idx" in parts[0].tensors and not all(map(parts[0].tensors["g_idx"].equal, _column(parts, "g_idx"))):
        raise ValueError(f"{' and '.join(projections)} have different g_idx, so they cannot run as one product")
    tables = [_by_row(part) for part in parts]
    joined = {leaf: torch.cat([table[leaf] for table in tables], 1) for leaf in tables[0]}
    return _with_rows(parts[0], joined | _widest_input(parts), len(parts) * parts[0].shape_n)


def split(w13: QuantizedWeight) -> list[QuantizedWeight]:
    """The inverse of `join`."""
    halves = {leaf: table.chunk(2, 1) for leaf, table in _by_row(w13).items()}
    return [_with_rows(w13, {leaf: pair[i] for leaf, pair in halves.items()}, w13.shape_n // 2) for i in (0, 1)]


def gather_rows(weights: Mapping[str, QuantizedWeight], rows: torch.Tensor) -> QuantizedWeight:
    """A dense weight from the given `rows` of several, which count as lying one below the other."""
    parts = [_repeat_scales(part, part.config.group_size) for part in weights.values()]
    for index, part in enumerate(parts):
        if part.config.scale_2_type:
            tensors = part.tensors | {"weight_scale_2": part.tensors["weight_scale_2"].expand(part.shape_n)}
            parts[index] = replace(part, config=replace(part.config, scale_2_type="channel"), tensors=tensors)
    joined = join({name: stack({name: part}) for name, part in zip(weights, parts, strict=True)})
    tables = {leaf: select_rows(table, rows) for leaf, table in _by_row(joined).items()}
    return unstack(_with_rows(joined, tables, len(rows)))[0]


def _column(parts: Sequence[QuantizedWeight], leaf: str) -> list[torch.Tensor]:
    return [part.tensors[leaf] for part in parts]


def _make_alike(named: Mapping[str, QuantizedWeight]) -> list[QuantizedWeight]:
    """Readers drop zero points and a `g_idx` that say nothing. They come back where another part needs its own."""
    if len({part.config for part in named.values()}) > 1:
        named = dict(zip(named, _common_format(list(named.values())), strict=True))

    def describe(part: QuantizedWeight) -> str:
        config = part.config if part.config.float_zero_point else replace(part.config, zero_point=False)
        groups = f" with {part.tensors['weight_scale'].shape[-1]} groups" * bool(config.group_size)
        return f"{config} of shape {part.shape}{groups}" + " and a bias" * ("bias" in part.tensors)

    (first, usual), *others = ((name, describe(part)) for name, part in named.items())
    for name, description in others:
        if description != usual:
            raise ValueError(f"{name} is {description}, but {first} is {usual}; they must be alike")

    present = {leaf for part in named.values() for leaf in part.tensors}
    parts = []
    for part in named.values():
        config = part.config
        tensors = dict(part.tensors)
        codes = part.tensors["weight"]
        experts, bits = codes.shape[:-2], config.weight.num_bits
        if "zero_point" in present - tensors.keys():
            zeros = codes.new_full((*experts, tensors["weight_scale"].shape[-1], part.shape_n), 1 << (bits - 1))
            config = replace(config, zero_point=True)
            tensors["zero_point"] = pack_stream(zeros, bits).mT
        if "g_idx" in present - tensors.keys():
            natural = torch.arange(part.shape_k, device=codes.device) // (config.group_size or part.shape_k)
            tensors["g_idx"] = natural.int().expand(*experts, -1)
        parts.append(replace(part, config=config, tensors=tensors))
    return parts


def _common_format(parts: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """One kernel runs all parts, so they take the widest codes, the smallest groups and dynamic activations."""
    if len({(part.config.activation, part.config.activation_group_size) for part in parts}) > 1:
        parts = [_without_input(part, part.config.without_activation()) for part in parts]
    elif len({(part.config.activation_scale_type, part.config.activation_zero_point) for part in parts}) > 1:
        dynamic: dict[str, Any] = {"activation_scale_type": None, "activation_zero_point": False}
        parts = [_without_input(part, replace(part.config, **dynamic)) for part in parts]
    if not any(part.config.weight.is_floating_point_type or part.config.float_zero_point for part in parts):
        bits = max(part.config.weight.num_bits for part in parts)
        parts = [_widen_codes(part, bits) for part in parts]
    if len({(part.config.group_size, part.config.group_size_n, part.config.scale_type) for part in parts}) > 1:
        size = math.gcd(*(part.config.group_size or 0 for part in parts))
        parts = [_repeat_scales(part, size or None) for part in parts]
    return list(parts)


def _without_input(part: QuantizedWeight, config: QuantConfig) -> QuantizedWeight:
    return replace(part, config=config, tensors={leaf: t for leaf, t in part.tensors.items() if leaf not in INPUT_KEYS})


def _widen_codes(part: QuantizedWeight, bits: int) -> QuantizedWeight:
    """Integer codes and zero points move by the same amount, from the middle of their range to that of the wider."""
    if (old := part.config.weight.num_bits) == bits:
        return part

    def widen(words: torch.Tensor, count: int) -> torch.Tensor:
        return pack_stream(unpack_stream(words, old, count) + (2 ** (bits - 1) - 2 ** (old - 1)), bits)

    tensors = part.tensors | {"weight": widen(part.tensors["weight"], part.shape_k)}
    if "zero_point" in tensors:
        tensors["zero_point"] = widen(tensors["zero_point"].mT, part.shape_n).mT
    return replace(part, config=replace(part.config, weight=DataType.from_str(f"int{bits}")), tensors=tensors)


def _repeat_scales(part: QuantizedWeight, size: int | None) -> QuantizedWeight:
    """Every row gets its own scale for each `size` columns. That size divides the part's own."""
    config = part.config
    tensors = dict(part.tensors)
    k = part.shape_k
    rows = torch.arange(part.shape_n) // (part.shape_n if config.scale_type == "tensor" else config.group_size_n or 1)
    tensors["weight_scale"] = select_rows(tensors["weight_scale"], rows, -2)
    if size and size != config.group_size:
        source = torch.arange(0, k, size) // (config.group_size or k)
        for leaf in tensors.keys() & {"weight_scale", "zero_point"}:
            tensors[leaf] = select_rows(tensors[leaf], source, -1)
        if (g_idx := tensors.get("g_idx")) is not None:
            place = g_idx.argsort(stable=True).argsort()
            if not torch.equal(source[place // size], g_idx.long()):
                return part  # its groups have uneven sizes
            tensors["g_idx"] = (place // size).int()
    return replace(part, config=replace(config, group_size=size, group_size_n=None, scale_type=None), tensors=tensors)


def _widest_input(parts: Sequence[QuantizedWeight]) -> dict[str, torch.Tensor]:
    """The static scale, and zero point, whose range holds that of every part."""
    if "input_scale" not in parts[0].tensors:
        return {}
    scale = torch.cat(_column(parts, "input_scale"))
    if "input_zero_point" not in parts[0].tensors:
        return {"input_scale": scale.max().reshape(1)}
    zero = torch.cat(_column(parts, "input_zero_point"))
    low = ((-128 - zero) * scale.double()).min()
    high = ((127 - zero) * scale.double()).max()
    step = ((high - low) / 255).reshape(1)
    return {"input_scale": step.float(), "input_zero_point": (-128 - low / step).round().int()}


def _by_row(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """The tensors of a stack that vary along its rows, in a form in which rows share no words."""
    tables = {leaf: tensor for leaf, tensor in weight.tensors.items() if leaf not in (*INPUT_KEYS, "g_idx")}
    if weight.config.zero_point and not weight.config.float_zero_point:
        tables["zero_point"] = unpack_stream(tables["zero_point"].mT, weight.config.weight.num_bits, weight.shape_n).mT
    return tables


def _with_rows(like: QuantizedWeight, tables: dict[str, torch.Tensor], n: int) -> QuantizedWeight:
    """The inverse of `_by_row`."""
    if like.config.zero_point and not like.config.float_zero_point:
        tables["zero_point"] = pack_stream(tables["zero_point"].mT, like.config.weight.num_bits).mT
    return replace(like, tensors=like.tensors | tables, shape_n=n)
