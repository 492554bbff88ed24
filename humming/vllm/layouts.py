"""How each family's stored tensors grow with N and K. vLLM needs that to allocate, fuse and shard them."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any

import torch

from humming import dtypes
from humming.checkpoint.awq import AwqSchema
from humming.checkpoint.base import WeightSchema
from humming.checkpoint.compressed_tensors import CompressedTensorsSchema, PackedIntegerSchema
from humming.checkpoint.fp8 import Fp8Schema
from humming.checkpoint.gptq import GptqSchema
from humming.checkpoint.quark import QuarkSchema
from humming.checkpoint.row_major import RowMajorSchema
from humming.config import QuantConfig


@dataclass(frozen=True)
class Stored:
    """A table with a row for every `rows` output channels and a column for every `columns` input channels.

    With `rows` of 0 it is one value for each module that vLLM fuses; with `columns` of 0, one column. A fraction of
    rows says that codes are packed along N.
    """

    dtype: torch.dtype
    rows: int | Fraction = 0
    columns: int | Fraction = 0
    transposed: bool = False
    is_read: bool = True  # if not, the parameter exists only so that loading the checkpoint's tensor succeeds

    @property
    def is_block(self) -> bool:
        return isinstance(self.rows, int) and self.rows > 1

    @property
    def unpacked_bits(self) -> int:
        """The width of codes that are loaded unpacked, or 0. vLLM cannot shard a single column of packed codes."""
        return int(32 / self.rows) if isinstance(self.rows, Fraction) and not self.columns else 0

    def length(self, n: int) -> int:
        return ceil(Fraction(n) / self.rows)

    def attrs(self, n: int, k: int, modules: int, experts: int | None) -> dict[str, Any]:
        """The parameter for `modules` fused ones. For experts, vLLM does not say whether there are gate and up."""
        lead = (experts,) if experts else ()
        if not self.rows:
            one_each: dict[str, Any] = {"scale_type": "tensor", "dummy_weight_value": 1}
            return {"shape": (*lead, 2 if experts else modules), "dtype": self.dtype, "extra_attrs": one_each}

        rows = n if self.unpacked_bits else self.length(n)
        if self.is_block and experts:
            rows = 2 * self.length(ceil(n / 2))
        shape = rows, ceil(Fraction(k) / self.columns) if self.columns else 1
        scale_type = "block" if self.is_block else "group" if self.columns else "channel"
        extra: dict[str, Any] = {"scale_type": scale_type, "output_dim": int(self.transposed)}
        if self.columns:
            extra["input_dim"] = int(not self.transposed)
        if isinstance(self.rows, Fraction) and not self.unpacked_bits:
            extra |= {"packed_dim": extra["output_dim"], "packed_factor": self.rows}
        if experts:
            extra["is_transposed"] = self.transposed
        return {"shape": (*lead, *shape[:: -1 if self.transposed else 1]), "dtype": self.dtype, "extra_attrs": extra}


Layout = dict[str, Stored]  # the codes come first

FACTOR = Stored(torch.float32)
UNREAD = Stored(torch.float32, is_read=False)


def _scales(config: QuantConfig, dtype: torch.dtype) -> Stored:
    """Group scales have the model's type, as in vLLM's own methods. The other, smaller kinds are float32."""
    if config.scale_dtype and config.scale_dtype.num_bits == 8:
        dtype = torch.uint8 if config.scale_dtype == dtypes.float8e8m0 else torch.float8_e4m3fn
    elif config.scale_dtype:
        dtype = dtypes.TORCH_DTYPES[config.scale_dtype]
    elif config.group_size_n or not config.group_size:
        dtype = torch.float32
    return Stored(dtype, 0 if config.scale_type else config.group_size_n or 1, config.group_size or 0)


def standard_layout(config: QuantConfig, dtype: torch.dtype) -> Layout:
    per_word = Fraction(32, config.weight.num_bits)
    group = config.group_size or 0
    layout = {"weight": Stored(torch.int32, 1, per_word), "weight_scale": _scales(config, dtype)}
    if config.zero_point:
        is_float = config.float_zero_point
        layout["zero_point"] = Stored(dtype, 1, group) if is_float else Stored(torch.int32, per_word, group)
    if config.scale_2_type:
        layout["weight_scale_2"] = Stored(torch.float32, int(config.scale_2_type == "channel"))
    return layout


def format_of(reader: WeightSchema) -> QuantConfig:
    """What a reader's config promises, before any tensor is seen."""
    if getattr(reader, "needs_group_index", False):
        raise ValueError("act-order is not supported, because vLLM does not load g_idx")
    if isinstance(reader, GptqSchema):
        return QuantConfig(f"int{reader.bits}", reader.group_size, zero_point=not reader.symmetric)
    if isinstance(reader, AwqSchema):
        return QuantConfig(f"int{reader.bits}", reader.group_size, zero_point=reader.zero_point)
    assert isinstance(reader, RowMajorSchema)
    return reader.config


def layout_of(reader: WeightSchema, dtype: torch.dtype) -> Layout:
    config = format_of(reader)
    bits = config.weight.num_bits
    group = config.group_size or 0
    per_word = Fraction(32, bits)
    scales = _scales(config, dtype)
    if not isinstance(reader, RowMajorSchema):
        rows, columns = (1, per_word) if isinstance(reader, GptqSchema) else (per_word, 1)
        return {
            "qweight": Stored(torch.int32, rows, columns, transposed=True),
            "scales": Stored(scales.dtype, 1, group, transposed=True),
            "qzeros": Stored(torch.int32, per_word, group, transposed=True) if config.zero_point else UNREAD,
        }

    codes = Stored(torch.int8, 1, 1)
    zeros = Stored(torch.int8, scales.rows, scales.columns)
    if config.weight.is_floating_point_type:
        codes = Stored(dtypes.TORCH_DTYPES.get(config.weight, torch.uint8), 1, Fraction(8, bits))
    if isinstance(reader, PackedIntegerSchema):
        codes = Stored(torch.int32, 1, per_word)
        zeros = Stored(torch.int32, per_word, group) if scales.rows == 1 else zeros
    is_compressed = isinstance(reader, CompressedTensorsSchema)
    layout = {
        "weight_packed" if "pack-" in getattr(reader, "layout", "") else "weight": codes,
        "weight_scale_inv" if isinstance(reader, Fp8Schema) and group else "weight_scale": scales,
    }
    if is_compressed or isinstance(reader, QuarkSchema):
        layout["weight_zero_point"] = zeros if config.zero_point else UNREAD
    if isinstance(reader, PackedIntegerSchema):
        layout["weight_shape"] = UNREAD
    if config.scale_2_type:
        layout["weight_global_scale" if is_compressed else "weight_scale_2"] = FACTOR
    return layout
