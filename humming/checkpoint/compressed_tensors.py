"""compressed-tensors, as llm-compressor writes it: groups of modules, each with a format of its own."""

import reprlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from humming import dtypes
from humming.checkpoint.base import (
    InputSchema,
    Json,
    Tensors,
    bits_option,
    block_option,
    choice,
    group_size_option,
    matches,
    option,
    take,
    take_factor,
    take_group_index,
)
from humming.checkpoint.row_major import RowMajorSchema
from humming.config import QuantConfig, ceil_div
from humming.standard.stream import pack_stream, unpack_stream

EXACT_NAME, PATTERN, CLASS, NO_MATCH = range(4)  # the closest match wins

OPEN_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")  # `weights` has the details
FIXED_FORMATS = {
    "nvfp4-pack-quantized": "nvfp4",
    "mxfp4-pack-quantized": "mxfp4",
    "mxfp6-pack-quantized": "mxfp6",
    "mxfp8-quantized": "mxfp8",
}
INPUT_FLOATS = {4: dtypes.float4e2m1, 6: dtypes.float6e2m3, 8: dtypes.float8e4m3}


def closeness(config: Json, key: str, module: str) -> int:
    """How closely the list `targets` or `ignore` names a linear module."""
    entries = option(config, key, list, [])
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"{key} is {reprlib.repr(entries)}; expected a list of names")
    if module in entries:
        return EXACT_NAME
    if any(entry.startswith("re:") and matches(entry[3:], module) for entry in entries):
        return PATTERN
    return CLASS if "Linear" in entries else NO_MATCH


def scale_tiles(config: Json) -> dict[str, Any]:
    """The arguments of `QuantConfig` that say which weights share a scale."""
    usual = {0: "tensor", -1: "channel"}.get(option(config, "group_size", int, 0), "group")
    strategy = choice(config, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), usual)
    if strategy == "block":
        return block_option(config, "block_structure")
    if strategy in ("tensor", "channel"):
        return {"scale_type": strategy}
    second = "tensor" if strategy == "tensor_group" else None
    return {"group_size": group_size_option(config, "group_size"), "scale_2_type": second}


def weight_format(config: Json, layout: str) -> QuantConfig:
    if layout in FIXED_FORMATS:
        quant = QuantConfig.parse(FIXED_FORMATS[layout])
        if (bits := option(config, "num_bits", int, quant.weight.num_bits)) != quant.weight.num_bits:
            raise ValueError(f"num_bits is {bits}, but {layout} has {quant.weight.num_bits}")
        quant = replace(quant, group_size=group_size_option(config, "group_size", quant.group_size))
    else:
        bits = bits_option(config, "num_bits")
        kinds = ["int"] if layout == "pack-quantized" else ["int", "float"]
        is_float = choice(config, "type", kinds, "float" if layout == "float-quantized" else "int") == "float"
        if is_float and bits != 8:
            raise ValueError(f"{layout} with floats of {bits} bits is not supported; accepted: 8")
        quant = QuantConfig("float8e4m3" if is_float else f"int{bits}", **scale_tiles(config))
    return replace(quant, zero_point=not option(config, "symmetric", bool, True))


@dataclass(frozen=True)
class CompressedTensorsSchema(RowMajorSchema):
    layout: str
    needs_group_index: bool

    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        layout = option(option(config, "sparsity_config", dict, {}), "format", str, "dense")
        if layout.strip().lower() != "dense":
            raise ValueError(f"a sparsity_config of format {reprlib.repr(layout)} is not supported; accepted: dense")

    @classmethod
    def module_config(cls, config: Json, module: str) -> Json | None:
        named = option(config, "config_groups", dict)
        groups = [option(named, name, dict, {}) for name in named]
        group = min(groups, key=lambda group: closeness(group, "targets", module), default={})
        if closeness(config, "ignore", module) != NO_MATCH or closeness(group, "targets", module) == NO_MATCH:
            return None
        layout = group.get("format") or config.get("format")
        return {**option(group, "weights", dict), "format": layout, "input_activations": group.get("input_activations")}

    @classmethod
    def from_config(cls, config: Json) -> "CompressedTensorsSchema":
        layout = choice(config, "format", [*OPEN_FORMATS, *FIXED_FORMATS])
        shuffled = str(config.get("actorder")).strip().lower() in ("group", "dynamic", "true")
        schema = PackedIntegerSchema if layout == "pack-quantized" else cls
        return schema(weight_format(config, layout), layout, shuffled)

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        inputs = option(config, "input_activations", dict, {})
        if not inputs or (bits := option(inputs, "num_bits", int, 8)) > 8:
            return InputSchema()
        is_float = choice(inputs, "type", ("int", "float"), "int") == "float"
        dtype = INPUT_FLOATS.get(bits) if is_float else dtypes.DataType(bits)
        dynamic = (
            choice({"dynamic": str(inputs.get("dynamic") or False)}, "dynamic", ("true", "false", "local")) != "false"
        )
        usual = "group" if option(inputs, "group_size", int, 0) > 0 else "tensor"
        strategy = choice(inputs, "strategy", ("tensor", "token", "channel", "group", "tensor_group", "block"), usual)
        if strategy in ("channel", "block") or not (dynamic or strategy == "tensor"):
            return InputSchema()
        return InputSchema(
            dtype,
            "static" if not dynamic else "tensor" if strategy == "tensor" else None,
            option(inputs, "group_size", int) if "group" in strategy else None,
            power_of_two=dynamic and choice(config, "format", [*OPEN_FORMATS, *FIXED_FORMATS]).startswith("mx"),
            zero_point=not option(inputs, "symmetric", bool, True),
        )

    def take_codes(self, tensors: Tensors, leaf: str = "weight") -> tuple[torch.Tensor, int, int]:
        return super().take_codes(tensors, "weight_packed" if "pack-" in self.layout else leaf)

    def take_more(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        standard: dict[str, torch.Tensor] = {}
        # Some versions save the index without act-order too, still filled with its initial -1.
        if self.needs_group_index or ("weight_g_idx" in tensors and (tensors["weight_g_idx"] != -1).any()):
            standard |= take_group_index(tensors, "weight_g_idx", k, self.config.group_size)
        if self.config.scale_2_type or "weight_global_scale" in tensors:
            standard["weight_scale_2"] = take_factor(tensors, "weight_global_scale", divides=True)
        if self.config.zero_point:
            table = self.take_zero_points(tensors, "weight_zero_point", n, k)
            standard["zero_point"] = self.pack_zero_points("weight_zero_point", table, n)
        return standard

    def take_zero_points(self, tensors: Tensors, leaf: str, n: int, k: int) -> torch.Tensor:
        """A signed zero point for each scale."""
        return self.take_table(tensors, leaf, (torch.int8,), n, k)


class PackedIntegerSchema(CompressedTensorsSchema):
    """`pack-quantized` names two packings: a stream, and an older one that pads each word so that no code crosses."""

    def take_codes(self, tensors: Tensors, leaf: str = "weight_packed") -> tuple[torch.Tensor, int, int]:
        n, k = take(tensors, "weight_shape", (torch.int64, torch.int32), [2]).tolist()
        words = take(tensors, leaf, [torch.int32], *([n, count] for count in self._word_counts(k)))
        return self._stream(words, k, self._is_padded(tensors, k)), n, k

    def take_zero_points(self, tensors: Tensors, leaf: str, n: int, k: int) -> torch.Tensor:
        if leaf not in tensors or tensors[leaf].dtype != torch.int32:
            return super().take_zero_points(tensors, leaf, n, k)
        (rows, groups), padded, bits = self.table_shape(n, k), self._is_padded(tensors, k), self.config.weight.num_bits
        words = take(tensors, leaf, [torch.int32], [self._word_counts(rows)[padded], groups])
        return unpack_stream(self._stream(words.t(), rows, padded), bits, rows).t() - (1 << (bits - 1))

    def _word_counts(self, codes: int) -> tuple[int, int]:
        """Words in a stream, and in the padded packing."""
        bits = self.config.weight.num_bits
        return ceil_div(codes * bits, 32), ceil_div(codes, 32 // bits)

    def _is_padded(self, tensors: Tensors, k: int) -> bool:
        words, bits = tensors["weight_packed"].shape[1], self.config.weight.num_bits
        as_stream, as_padded = self._word_counts(k)
        if as_stream == as_padded and 32 % bits and words > 1:
            raise ValueError(f"{k} codes of {bits} bits take {words} words in both packings, so which is unknown")
        return words != as_stream

    def _stream(self, words: torch.Tensor, count: int, padded: bool) -> torch.Tensor:
        if not padded:
            return words
        bits = self.config.weight.num_bits
        return pack_stream(unpack_stream(words.unsqueeze(-1), bits, 32 // bits).flatten(-2)[..., :count], bits)
