"""Converts vLLM's parameters, which hold several modules and experts in each tensor, to standard tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from humming.checkpoint.base import WeightSchema
from humming.config import QuantConfig, ceil_div
from humming.standard import Tensors, check_tensor, select_rows
from humming.standard.stream import pack_stream
from humming.vllm.layouts import Layout, Stored
from humming.vllm.parameters import find


def gather(tensors: Mapping[str, Tensor], layout: Layout, sizes: Sequence[int], experts: int | None) -> Tensors:
    """The layout's tensors as [experts or 1, rows, columns]. A value for each module becomes a row for each."""
    result = {}
    n = sum(sizes)
    for name, stored in layout.items():
        if not stored.is_read:
            continue
        if (given := find(tensors, name)) is None:
            raise ValueError(f"the tensor {name} is missing; got {', '.join(tensors)}")
        tensor = check_tensor(name, given, [given.dtype])
        if tensor.dtype == torch.int8 and stored.dtype == torch.uint8:  # SGLang keeps FP4 pairs in signed bytes
            tensor = tensor.view(torch.uint8)
        if experts and tensor.shape[:1] != (experts,):
            raise ValueError(f"{name} must have a leading dimension of {experts} experts, got {list(tensor.shape)}")
        tensor = tensor if experts else tensor[None]
        if tensor.dim() < 3:
            tensor = tensor.reshape(len(tensor), -1, 1)
        elif stored.transposed:
            tensor = tensor.mT
        if stored.unpacked_bits and tensor.shape[1] == n:
            tensor = pack_stream(tensor.mT, stored.unpacked_bits).mT
        if experts and not stored.rows and tensor.shape[1] == 2 != n:
            tensor = tensor[:, : len(sizes)]
        result[name] = tensor
    return result


def read_modules(reader: WeightSchema, layout: Layout, tensors: Tensors, sizes: Sequence[int], k: int) -> Tensors:
    """Runs a reader on each expert of `gather`'s result, and on each module if they have scales of their own."""
    if all(stored.rows and not stored.is_block for stored in layout.values() if stored.is_read):
        sizes = [sum(sizes)]
    pieces = {name: _split(name, tensor, layout[name], sizes) for name, tensor in tensors.items()}
    count = len(next(iter(tensors.values())))
    result: Tensors = {}
    for expert in range(count):
        modules = []
        for index, n in enumerate(sizes):
            stored = {name: parts[index][expert] for name, parts in pieces.items()}
            weight = reader.convert(stored | {"weight_shape": torch.tensor([n, k], device="cpu")})
            if weight.shape != [n, k]:
                raise ValueError(f"its tensors have the shape {weight.shape}, but the layer has {[n, k]}")
            if "zero_point" in weight.tensors and index + 1 < len(sizes) and n * weight.config.weight.num_bits % 32:
                raise ValueError(f"the zero points of {n} rows do not fill whole words, so they cannot be fused")
            modules.append(weight.tensors)
        for name in modules[0]:
            joined = torch.cat([module[name].reshape(len(module[name]), -1) for module in modules])
            if name not in result:
                result[name] = joined.new_empty(count, *joined.shape)
            result[name][expert] = joined
    return result


def _split(name: str, tensor: Tensor, stored: Stored, sizes: Sequence[int]) -> list[Tensor]:
    """Each module's part, as its checkpoint had it."""
    if not stored.rows and tensor.shape[1] == 1:
        return [tensor] * len(sizes)
    lengths = [stored.length(n) if stored.rows else 1 for n in sizes]
    spare_rows = tensor.shape[1] - sum(lengths)
    if spare_rows not in range(1 + stored.is_block):
        raise ValueError(f"{name} has {tensor.shape[1]} rows; modules of {list(sizes)} channels imply {sum(lengths)}")
    parts = [tensor[:, end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]
    return [part.mT if stored.transposed else part for part in parts]


def as_one_weight(tensors: Tensors, config: QuantConfig, sizes: Sequence[int], k: int) -> tuple[Tensors, QuantConfig]:
    """Expands the scales of separate modules to one for each row. No weight changes its value."""
    result = dict(tensors)
    n = sum(sizes)

    def by_row(table: Tensor, block: int) -> Tensor:
        starts = accumulate((ceil_div(size, block) for size in sizes), initial=0)
        rows = [first + torch.arange(size, device="cpu") // block for first, size in zip(starts, sizes, strict=False)]
        return select_rows(table, torch.cat(rows))

    def ungrouped(name: str) -> str:
        if 1 < result[name].shape[1] == len(sizes):
            result[name] = by_row(result[name], n)
        return "tensor" if result[name].shape[1] == 1 else "channel"

    scale = tensors["weight_scale"]
    if block := config.group_size_n:
        if any(size % block for size in sizes[:-1]) and scale.shape[1] >= sum(ceil_div(size, block) for size in sizes):
            result["weight_scale"] = by_row(scale, block)
            config = replace(config, group_size_n=None)
        elif scale.shape[1] == ceil_div(n, block) + 1:
            result["weight_scale"] = scale[:, :-1]
        elif scale.shape[1] == n > 1:  # SGLang repeats the block scales of fused modules for each row
            config = replace(config, group_size_n=None)
    elif not config.group_size or (scale.shape[2] == 1 and config.group_size >= k):
        config = replace(config, group_size=None, scale_type=ungrouped("weight_scale"))
    if config.scale_2_type:
        config = replace(config, scale_2_type=ungrouped("weight_scale_2"))
        result["weight_scale_2"] = result["weight_scale_2"].flatten(1)

    # Whatever a config says, scales are of the type that they have. Bare bytes are E8M0, unless it says E4M3.
    if scale.element_size() > 1:
        config = replace(config, scale_dtype=None)
    elif not config.scale_dtype or config.scale_dtype.num_bits > 8:
        config = replace(config, scale_dtype="float8e8m0")  # type: ignore[arg-type]
    return result, config
