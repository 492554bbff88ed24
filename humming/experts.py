"""Packs, unpacks and shards stacks of experts. Their tensors have a leading dimension of E, and share one format.

A few experts at a time are packed as one tall matrix, in which every row has scales of its own. That lets rows be
reordered exactly, and keeps both the launches and the temporary memory small.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from humming import _ops, dtypes, standard
from humming._functional import packing
from humming.config import GROUP_UNIT, MAX_EXPERTS, LayerConfig, QuantConfig, ceil_div, check_shape
from humming.quantize import quantize
from humming.standard import INPUT_KEYS, PLAIN_FLOATS, WIDE_FLOATS, Tensors, check_size
from humming.standard.stream import pack_stream, unpack_stream

_CHUNK_WEIGHTS = 2**24  # So many weights are quantized or packed at once, unless one expert has more.


@dataclass(frozen=True)
class ExpertsConfig(LayerConfig):
    """A LayerConfig for a stack of weights. `quant` describes their standard tensors, `format_code` the packed ones.

    Attributes:
        gated: gate and up rows alternate in the packed weight. Standard tensors have all gate rows first.
        expert_repeats: with a `g_idx`, each expert's `group_repeats`.
    """

    num_experts: int = 1
    gated: bool = False
    expert_repeats: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(format_code=self.expert(0).format_code)

    def expert(self, index: int) -> LayerConfig:
        """Describes `weight[index]` and `weight_scale[index]` as a dense packed weight."""
        repeats = self.expert_repeats[index] if self.expert_repeats else ()
        return LayerConfig(**_fields(self, quant=per_row(self.quant), group_repeats=repeats))


def _fields(layer_config: LayerConfig, **changes: Any) -> dict[str, Any]:
    return {key.name: getattr(layer_config, key.name) for key in fields(LayerConfig) if key.init} | changes


def per_row(config: QuantConfig) -> QuantConfig:
    """The format in which no two rows share a scale."""
    return replace(config, group_size_n=None, scale_type=None, scale_2_type=config.scale_2_type and "channel")


def repack_experts(
    tensors: Mapping[str, Tensor | None],
    config: QuantConfig | str,
    k: int,
    dtype: torch.dtype,
    device: torch.device | str | int | None = None,
    gated: bool = False,
    interleaved: bool = False,
    fold: bool = True,
) -> tuple[ExpertsConfig, Tensors]:
    """Packs the standard tensors of E weights with `k` columns, onto `device` or that of `tensors["weight"]`.

    Rows keep their order, which is what `moe_gemm` wants. With `gated` they are packed as `fused_moe` wants its w13,
    from all gate rows followed by all up rows, or from rows that are `interleaved` already.
    `fold` is as in `transform.repack`.
    """
    codes = _stack("weight", tensors.get("weight"), [torch.int32], "words")
    rows = _Rows(codes.shape[1], k, gated, interleaved)
    config, checked = rows.normalize(tensors, QuantConfig.parse(config))
    device = codes.device if device is None else torch.device(device)

    def read(experts: slice) -> Tensors:
        return {
            name: (tensor if name in INPUT_KEYS else tensor[experts]).to(device) for name, tensor in checked.items()
        }

    arrangement = None
    if "g_idx" in checked:
        groups = checked["weight_scale"].shape[2]
        g_idx = standard.group_index(checked["g_idx"].flatten(), len(codes) * k, groups)
        arrangement = packing.choose_arrangement(config, g_idx.view(-1, k), groups) if config.group_size else None
        if arrangement is None:
            del checked["g_idx"]
    return _pack(read, len(codes), rows, config, dtype, fold, arrangement)


def quantize_experts(
    weight: Tensor,
    config: QuantConfig | str,
    dtype: torch.dtype | None = None,
    gated: bool = False,
    interleaved: bool = False,
    **others: Tensor | None,
) -> tuple[ExpertsConfig, Tensors]:
    """Quantizes and packs float weights [E, N, K]. `others` are further standard tensors, such as `bias`.

    Gate and up are quantized separately, so they share no scale.
    """
    weight = _stack("weight", weight, PLAIN_FLOATS, "in_features")
    config = QuantConfig.parse(config)
    count, n, k = weight.shape
    rows = _Rows(n, k, gated, interleaved)
    dtype = dtype or dtypes.default_dtype(weight.device, weight.dtype)
    given = {
        name: rows.check(name, value, count).to(weight.device) for name, value in others.items() if value is not None
    }
    order = rows.split_order(weight.device) if rows.interleaved else slice(None)
    apart = rows.part_rows % (config.group_size_n or 1)  # blocks must not reach into the next part

    def read(experts: slice) -> Tensors:
        values = weight[experts, order]
        pieces = values.reshape(-1, rows.part_rows, k) if apart else values.reshape(1, -1, k)
        rounded = [quantize(piece, config, dtype, parts=len(piece) // rows.part_rows) for piece in pieces]
        tensors = {name: tensor if name in INPUT_KEYS else tensor[experts, order] for name, tensor in given.items()}
        for name in rounded[0]:
            parts = [piece[name] for piece in rounded]
            if name == "zero_point" and not parts[0].is_floating_point():
                zeros = torch.cat([_from_streams(part, config, pieces.shape[1]) for part in parts])
                tensors[name] = _to_streams(zeros.unflatten(0, (-1, n)), config)
            else:
                tensors[name] = torch.cat(parts).unflatten(0, (len(values), -1))
        return tensors

    return _pack(read, count, replace(rows, interleaved=False), config, dtype)


def unpack_experts(config: ExpertsConfig, packed: Mapping[str, Tensor | None]) -> Tensors:
    """The standard tensors that pack to the same bits, with all gate rows first."""
    quant = config.quant
    rows = _Rows(config.shape_n, config.shape_k, config.gated)
    present = {name: tensor for name, tensor in packed.items() if tensor is not None}
    if "bias" in present:  # an offloaded layer keeps it on the GPU
        present["bias"] = present["bias"].to(present["weight"].device)
    order = rows.split_order(present["weight"].device)
    kept = {"weight_scale": order[rows.first_rows(quant)]}
    kept["weight_scale_2"] = order[:: rows.part_rows if quant.scale_2_type == "tensor" else 1]
    result: Tensors = {}
    for index in range(config.num_experts):
        expert = {name: tensor if name in INPUT_KEYS else tensor[index] for name, tensor in present.items()}
        for name, tensor in packing.unpack(config.expert(index), expert).items():
            if name in INPUT_KEYS:
                result[name] = tensor
                continue
            if name != "g_idx":
                tensor = _take_rows(name, tensor[None], kept.get(name, order), quant, rows.n)[0]
            if name not in result:
                result[name] = tensor.new_empty(config.num_experts, *tensor.shape)
            result[name][index] = tensor
    if quant.scale_type == "tensor":
        result["weight_scale"] = result["weight_scale"].flatten(1)
    return result


def dequantize_experts(config: ExpertsConfig, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """The weights as float32 [E, N, K], with all gate rows first."""
    n, k = config.shape_n, config.shape_k
    result = weight.new_empty(config.num_experts, n, k, dtype=torch.float32)
    order = _Rows(n, k, config.gated).split_order(weight.device)
    for index, values in enumerate(result):
        expert = _ops.dequantize(weight[index], weight_scale[index], config.format_code, n, k)
        torch.index_select(expert, 0, order, out=values)
    return result


def shard_rows(
    config: ExpertsConfig, packed: Mapping[str, Tensor | None], start: int, end: int
) -> tuple[ExpertsConfig, Tensors]:
    """Packs rows `start` to `end` of every expert, both of gate and of up. No weight changes its value."""
    rows = _Rows(config.shape_n, config.shape_k, config.gated)
    quant, tensors = rows.normalize(unpack_experts(config, packed), config.quant)
    chosen = torch.arange(rows.n, device=tensors["weight"].device).view(rows.parts, -1)[:, start:end].flatten()
    return repack_experts(rows.take(tensors, quant, chosen), per_row(quant), rows.k, config.dtype, gated=config.gated)


def shard_columns(
    config: ExpertsConfig, packed: Mapping[str, Tensor | None], start: int, end: int
) -> tuple[ExpertsConfig, Tensors]:
    """Packs columns `start` to `end` of every expert. No weight changes its value."""
    tensors = unpack_experts(config, packed)
    quant = config.quant
    k = config.shape_k
    device = tensors["weight"].device
    bits = quant.weight.num_bits
    size = quant.group_size
    codes = [pack_stream(unpack_stream(expert, bits, k)[:, start:end], bits) for expert in tensors["weight"]]
    tensors["weight"] = torch.stack(codes)
    if "g_idx" in tensors:
        tensors["g_idx"] = tensors["g_idx"][:, start:end]
    elif size:
        # A cut through a group gives smaller groups that repeat its scale, or else a group index.
        if (unit := math.gcd(size, start)) % GROUP_UNIT:
            tensors["g_idx"] = torch.arange(start, end, device=device) // size
        else:
            groups = torch.arange(start, end, unit, device=device) // size
            quant = replace(quant, group_size=unit)
            for name in tensors.keys() & {"weight_scale", "zero_point"}:
                tensors[name] = standard.select_rows(tensors[name], groups, 2)
    return repack_experts(tensors, quant, end - start, config.dtype, gated=config.gated)


# ---- Dense weights, as stacks of one expert ----


def repack_gated(
    tensors: Mapping[str, Tensor | None],
    config: QuantConfig,
    k: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
    interleaved: bool = False,
    fold: bool = True,
) -> tuple[ExpertsConfig, Tensors]:
    """Packs gate and up rows as `fused_gemm` wants them. No tensor has a leading E, and the bias has the gate first."""
    return _dense(*repack_experts(_stacked(tensors), config, k, dtype, device, True, interleaved, fold))


def quantize_gated(
    weight: Tensor, config: QuantConfig, dtype: torch.dtype, interleaved: bool, others: Mapping[str, Tensor | None]
) -> tuple[ExpertsConfig, Tensors]:
    """As `repack_gated`, from a float weight. `others` are further standard tensors, such as `bias`."""
    return _dense(*quantize_experts(weight[None], config, dtype, True, interleaved, **_stacked(others)))


def unpack_gated(config: ExpertsConfig, packed: Mapping[str, Tensor | None]) -> Tensors:
    """The inverse of `repack_gated`, for packed tensors without their bias."""
    return _unstacked(unpack_experts(config, _stacked(packed)))


def concatenate_rows(parts: Sequence[tuple[QuantConfig, Tensors]], k: int) -> Tensors:
    """The standard tensors of weights that lie one below the other, in the `per_row` format.

    The weights must have that format, their `g_idx` and their static scales in common.
    """
    tables = []
    for config, tensors in parts:
        rows = _Rows(len(tensors["weight"]), k, gated=False)
        config, stack = rows.normalize(_stacked(tensors), config)
        table = _unstacked(rows.take(stack, config, torch.arange(rows.n, device=tensors["weight"].device)))
        if has_streams := config.zero_point and not config.float_zero_point:
            table["zero_point"] = _from_streams(table["zero_point"], config, rows.n)
        tables.append(table)
    shared = (*INPUT_KEYS, "g_idx")
    joined = {
        name: first if name in shared else torch.cat([table[name] for table in tables])
        for name, first in tables[0].items()
    }
    if has_streams:
        joined["zero_point"] = _to_streams(joined["zero_point"], config)
    return joined


def _stacked(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {
        name: tensor[None] if isinstance(tensor, Tensor) and name not in INPUT_KEYS else tensor
        for name, tensor in tensors.items()
    }


def _unstacked(tensors: Tensors) -> Tensors:
    return {name: tensor if name in INPUT_KEYS else tensor[0] for name, tensor in tensors.items()}


def _dense(config: ExpertsConfig, packed: Tensors) -> tuple[ExpertsConfig, Tensors]:
    packed = _unstacked(packed)
    if "bias" in packed:
        packed["bias"] = gate_rows_first(packed["bias"])
    return config, packed


# ---- Rows ----


def gate_rows_first(interleaved: Tensor, dim: int = 0) -> Tensor:
    """Reorders a dimension in which gate and up alternate, so that all of the gate comes first."""
    return interleaved.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def interleave_rows(gate_first: Tensor, dim: int = 0) -> Tensor:
    """The inverse of `gate_rows_first`."""
    return gate_first.unflatten(dim, (2, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def _stack(name: str, tensor: object, accepted: Any, last: str) -> Tensor:
    stack = standard.check_tensor(name, tensor, accepted)
    if stack.dim() != 3 or not 1 <= len(stack) <= MAX_EXPERTS:
        shape = f"[experts, out_features, {last}] with 1 to {MAX_EXPERTS} experts"
        raise ValueError(f"{name} must have shape {shape}, got {list(stack.shape)}")
    return stack


def _from_streams(zero_point: Tensor, config: QuantConfig, n: int) -> Tensor:
    return unpack_stream(zero_point.mT, config.weight.num_bits, n).mT


def _to_streams(zeros: Tensor, config: QuantConfig) -> Tensor:
    return pack_stream(zeros.mT, config.weight.num_bits).mT


def _take_rows(name: str, stack: Tensor, rows: Tensor, config: QuantConfig, n: int) -> Tensor:
    if name == "zero_point" and not stack.is_floating_point():
        return _to_streams(_from_streams(stack, config, n)[:, rows], config)
    return standard.select_rows(stack, rows)


@dataclass(frozen=True)
class _Rows:
    """The rows of one expert's standard tensors. Gate and up are its two *parts*; an ungated weight has one."""

    n: int
    k: int
    gated: bool
    interleaved: bool = False

    def __post_init__(self) -> None:
        check_shape(self.n, self.k)
        if self.n % self.parts:
            raise ValueError(f"weight must have as many gate rows as up rows, got {self.n} rows in all")
        if self.interleaved and not self.gated:
            raise ValueError("interleaved=True needs gate and up rows, but the activation is not gated")

    @property
    def parts(self) -> int:
        return 1 + self.gated

    @property
    def part_rows(self) -> int:
        return self.n // self.parts

    def packed_order(self, device: torch.device) -> Tensor:
        """The source of each packed row."""
        return torch.arange(self.n, device=device).view(1 if self.interleaved else self.parts, -1).T.flatten()

    def split_order(self, device: torch.device) -> Tensor:
        """The indices of the gate rows and then of the up rows, in a weight where the two alternate."""
        return torch.arange(self.n, device=device).view(-1, self.parts).T.flatten()

    def first_rows(self, config: QuantConfig) -> list[int]:
        """The first weight row of each row of `weight_scale`. The up rows start a new block, unless interleaved."""
        length = self.n if self.interleaved else self.part_rows
        step = length if config.scale_type == "tensor" else config.group_size_n or 1
        return [first + row for first in range(0, self.n, length) for row in range(0, length, step)]

    def check(self, name: str, tensor: object, count: int) -> Tensor:
        """Checks a tensor's key and its expert dimension. `standard.normalize` checks the rest, chunk by chunk."""
        if name not in standard.KEYS:
            raise ValueError(f"tensors has the unknown key {name!r}; the standard keys are {', '.join(standard.KEYS)}")
        tensor = standard.check_tensor(name, tensor, [getattr(tensor, "dtype", torch.float32)])
        if name == "g_idx" and tensor.dim() == 1:
            tensor = tensor.expand(count, -1)
        if name in ("bias", "g_idx"):
            check_size(name, tensor, [(count, self.n if name == "bias" else self.k)], "a row for each expert")
        return tensor

    def normalize(self, tensors: Mapping[str, Tensor | None], config: QuantConfig) -> tuple[QuantConfig, Tensors]:
        """Views with one shape for each tensor, and the config that they imply. No data is read."""
        count = len(tensors["weight"])  # type: ignore[arg-type]
        n = self.n
        result = {name: self.check(name, tensor, count) for name, tensor in tensors.items() if tensor is not None}
        if (scale := result.get("weight_scale")) is None:
            raise ValueError(f"tensors lacks 'weight_scale', which {config} needs; got {', '.join(result)}")
        if config.group_size:
            # A shard of an act-order weight keeps the scales of all groups, however few columns it has.
            whole = "g_idx" in result and scale.dim() == 3
            groups = max(scale.shape[2], 1) if whole else ceil_div(self.k, config.group_size)
            scale_rows = len(self.first_rows(config)) if config.group_size_n else n
            weights = f"{self.part_rows} x {self.k}" + " for each of gate and up" * self.gated
            check_size("weight_scale", scale, [(count, scale_rows, groups)], f"{config} on {weights}")
        else:
            groups = 1
            result["weight_scale"] = self._ungrouped("weight_scale", scale, count)[:, :, None]
            config = replace(config, scale_type=self._extent(result["weight_scale"], config.scale_type))
        if "weight_scale_2" in result:
            result["weight_scale_2"] = self._ungrouped("weight_scale_2", result["weight_scale_2"], count)
            config = replace(config, scale_2_type=self._extent(result["weight_scale_2"], config.scale_2_type))
        if (zero := result.get("zero_point")) is not None:
            standard.check_tensor("zero_point", zero, (torch.int32, *WIDE_FLOATS))
            length = n if zero.is_floating_point() else ceil_div(n * config.weight.num_bits, 32)
            check_size("zero_point", zero, [(count, length, groups)], f"{n} {zero.dtype} zero points for each group")
        return config, result

    def _ungrouped(self, name: str, scale: Tensor, count: int) -> Tensor:
        lengths = sorted({1, self.parts, self.n})
        shapes = [(count,), *((count, length, *last) for last in ((), (1,)) for length in lengths)]
        check_size(name, scale, shapes, f"for each expert{', for gate and up' * self.gated}, or for each row")
        scale = scale.reshape(count, -1)
        return scale.expand(-1, max(scale.shape[1], self.parts))

    def _extent(self, scale: Tensor, stated: str | None) -> str:
        if self.n == self.parts:
            return stated or "channel"
        return "channel" if scale.shape[1] == self.n else "tensor"

    def take(self, tensors: Tensors, config: QuantConfig, rows: Tensor) -> Tensors:
        """The given rows of normalized tensors, each with its own scales."""
        part = rows % self.parts if self.interleaved else rows // self.part_rows
        index = {"weight_scale_2": part if config.scale_2_type == "tensor" else rows}
        if config.scale_type == "tensor":
            index["weight_scale"] = part
        elif (block := config.group_size_n) and self.interleaved:
            index["weight_scale"] = rows // block
        elif block:
            index["weight_scale"] = part * ceil_div(self.part_rows, block) + rows % self.part_rows // block
        return {
            name: tensor
            if name in (*INPUT_KEYS, "g_idx")
            else _take_rows(name, tensor, index.get(name, rows), config, self.n)
            for name, tensor in tensors.items()
        }


# ---- Packing ----


def _as_matrix(tensors: Tensors, config: QuantConfig, n: int) -> Tensors:
    """Stacks experts, whose rows have their own scales, into one tall matrix."""
    matrix = {name: tensor if name in INPUT_KEYS else tensor.flatten(0, 1) for name, tensor in tensors.items()}
    if "zero_point" in tensors and not tensors["zero_point"].is_floating_point() and n % 32:
        matrix["zero_point"] = _to_streams(_from_streams(tensors["zero_point"], config, n).flatten(0, 1), config)
    return matrix


def _pack(
    read: Callable[[slice], Tensors],
    count: int,
    rows: _Rows,
    config: QuantConfig,
    dtype: torch.dtype,
    fold: bool = True,
    arrangement: packing.Arrangement | None = None,
) -> tuple[ExpertsConfig, Tensors]:
    """Packs `count` experts. `read(experts)` gives the standard tensors of a slice of them, on the target device."""
    n, k = rows.n, rows.k
    together = n % _ops.TILE_ROWS == 0 and arrangement is None
    step = max(_CHUNK_WEIGHTS // (n * k), 1) if together else 1
    wide_scales = False

    def pack(experts: slice, in_source_order: bool = False) -> tuple[QuantConfig, LayerConfig, Tensors]:
        source, tensors = rows.normalize(read(experts), config)
        device = tensors["weight"].device
        length = len(tensors["weight"]) * n
        if wide_scales:
            tensors["weight_scale"] = tensors["weight_scale"].float()
        order = torch.arange(n, device=device) if in_source_order else rows.packed_order(device)
        matrix = _as_matrix(rows.take(tensors, source, order), source, n)
        return source, *packing.repack(matrix, per_row(source), length, k, dtype, fold, arrangement)

    def blame(experts: slice) -> None:
        """Raises the error of the first faulty expert, in terms of its own rows."""
        for index in range(count)[experts]:
            try:
                pack(slice(index, index + 1), in_source_order=True)
            except (TypeError, ValueError) as error:
                raise type(error)(f"expert {index}: " * (count > 1) + str(error)) from None

    layers: list[LayerConfig] = []
    result: Tensors = {}
    while (first := len(layers) * step) < count:
        experts = slice(first, min(first + step, count))
        try:
            source, layer, packed = pack(experts)
        except (TypeError, ValueError):
            blame(experts)
            raise
        fold &= layer.folded
        if layers and layer.format_code != layers[0].format_code:
            # Something was chosen from the data. Start again, with a choice that suits all experts.
            wide_scales |= layer.scale_dtype != layers[0].scale_dtype
            layers, result = [], {}
            continue
        layers.append(layer)
        _store(result, packed, experts, count)
    packing.wait_for_writes(result["weight"])

    # Block scales over interleaved rows cannot be expressed once gate and up rows are separated.
    block = None if rows.interleaved else source.group_size_n
    quant = replace(layer.quant, group_size_n=block, scale_type=source.scale_type, scale_2_type=source.scale_2_type)
    repeats = tuple(layer.group_repeats for layer in layers) if arrangement else ()
    common = _fields(layer, quant=quant, shape_n=n, group_repeats=())
    return ExpertsConfig(**common, num_experts=count, gated=rows.gated, expert_repeats=repeats), result


def _store(result: Tensors, packed: Tensors, experts: slice, count: int) -> None:
    """Cuts a packed matrix into its experts' places in the stack."""
    length = experts.stop - experts.start
    for name, tensor in packed.items():
        if name in INPUT_KEYS:
            result[name] = tensor
            continue
        if name == "weight_scale" and length > 1:
            tensor = _ops.split_row_tables(tensor, length)
        tensor = tensor.unflatten(0, (length, -1))
        if name not in result:
            result[name] = tensor.new_empty(count, *tensor.shape[1:])
        result[name][experts] = tensor
