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
    option,
    take,
    take_factor,
    take_group_index,
)
from humming.checkpoint.contradictions import warn
from humming.checkpoint.patterns import matches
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
FUSED_LOCATIONS = ("weight_input", "weight_output")  # a transform there is already in the stored weight


class Targets:
    """The list `targets` or `ignore`. It may name each of a model's many thousand modules."""

    def __init__(self, config: Json, key: str) -> None:
        entries = option(config, key, list, [])
        if not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"{key} is {reprlib.repr(entries)}; expected a list of names")
        self.names = set(entries)
        self.patterns = [entry[3:] for entry in entries if entry.startswith("re:")]

    def closeness(self, module: str, kind: str) -> int:
        if module in self.names:
            return EXACT_NAME
        if any(matches(pattern, module) for pattern in self.patterns):
            return PATTERN
        return CLASS if kind in self.names else NO_MATCH


def check_transforms(config: Json) -> None:
    """Refuses rotations that must be applied to activations at run time."""
    transforms = option(config, "transform_config", dict, {})
    if not any(transforms.values()):
        return
    try:
        schemes = option(transforms, "config_groups", dict)
        for name in schemes:
            for step in option(option(schemes, name, dict), "apply", list):
                choice(step if isinstance(step, dict) else {}, "location", FUSED_LOCATIONS)
    except ValueError as error:
        raise ValueError(
            f"transform_config (rotations) is read only if it is fused into the weights: {error}"
        ) from None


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
        choice(config, "type", ["float"], "float")
        quant = replace(quant, group_size=group_size_option(config, "group_size", quant.group_size))
    else:
        bits = bits_option(config, "num_bits")
        kinds = ["int"] if layout == "pack-quantized" else ["int", "float"]
        is_float = choice(config, "type", kinds, "float" if layout == "float-quantized" else "int") == "float"
        if is_float and bits != 8:
            raise ValueError(f"{layout} with floats of {bits} bits is not supported; accepted: 8")
        quant = QuantConfig("float8e4m3" if is_float else f"int{bits}", **scale_tiles(config))
    return replace(quant, zero_point=not option(config, "symmetric", bool, True))


def take_shape(tensors: Tensors) -> list[int]:
    return take(tensors, "weight_shape", (torch.int64, torch.int32), [2]).tolist()


@dataclass(frozen=True)
class CompressedTensorsSchema(RowMajorSchema):
    APPLIED_KEYS = ("transform_config",)

    layout: str
    needs_group_index: bool

    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        check_transforms(config)
        layout = option(option(config, "sparsity_config", dict, {}), "format", str, "dense")
        if layout.strip().lower() != "dense":
            raise ValueError(f"a sparsity_config of format {reprlib.repr(layout)} is not supported; accepted: dense")

    @classmethod
    def prepare(cls, config: Json, model_config: Json) -> Json:
        named = option(config, "config_groups", dict)
        groups = [option(named, name, dict, {}) for name in named]
        return {
            "format": config.get("format"),
            "ignore": Targets(config, "ignore"),
            "groups": [group | {"targets": Targets(group, "targets")} for group in groups],
        }

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        ranks = [group["targets"].closeness(module, kind) for group in config["groups"]]
        if min(ranks, default=NO_MATCH) == NO_MATCH or config["ignore"].closeness(module, kind) != NO_MATCH:
            return None
        group = config["groups"][ranks.index(min(ranks))]
        activations = {key: group.get(key) for key in ("input_activations", "output_activations")}
        return {**option(group, "weights", dict), "format": group.get("format") or config["format"], **activations}

    @classmethod
    def from_config(cls, config: Json) -> "CompressedTensorsSchema":
        layout = choice(config, "format", [*OPEN_FORMATS, *FIXED_FORMATS])
        shuffled = str(config.get("actorder")).strip().lower() in ("group", "dynamic", "true")
        schema = PackedIntegerSchema if layout == "pack-quantized" else cls
        return schema(weight_format(config, layout), layout, shuffled, scale_format=str(config.get("scale_dtype")))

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
            return InputSchema(has_other_scales=not dynamic)
        return InputSchema(
            dtype,
            "static" if not dynamic else "tensor" if strategy == "tensor" else None,
            option(inputs, "group_size", int) if "group" in strategy else None,
            power_of_two=dynamic and choice(config, "format", [*OPEN_FORMATS, *FIXED_FORMATS]).startswith("mx"),
            zero_point=not option(inputs, "symmetric", bool, True),
            global_scale="input_global_scale" if strategy == "tensor_group" else None,
        )

    def take_codes(self, tensors: Tensors, leaf: str = "weight") -> tuple[torch.Tensor, int, int]:
        codes, n, k = super().take_codes(tensors, "weight_packed" if "pack-" in self.layout else leaf)
        if "weight_shape" in tensors and (shape := take_shape(tensors)) != [n, k]:
            raise ValueError(f"weight_shape holds {shape}, but the codes have the shape {[n, k]}")
        return codes, n, k

    def take_more(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        standard = take_group_index(tensors, "weight_g_idx", k, self.config.group_size, self.needs_group_index)
        if self.config.scale_2_type or "weight_global_scale" in tensors:
            standard["weight_scale_2"] = take_factor(tensors, "weight_global_scale", divides=True)
            if not self.config.scale_2_type:
                warn("the config's strategy has no global scale, but a weight_global_scale is stored; it is used")
        return standard


class PackedIntegerSchema(CompressedTensorsSchema):
    """`pack-quantized` names two packings: a stream, and an older one that pads each word so that no code crosses."""

    def take_codes(self, tensors: Tensors, leaf: str = "weight_packed") -> tuple[torch.Tensor, int, int]:
        n, k = take_shape(tensors)
        words = take(tensors, leaf, [torch.int32], *([n, count] for count in self._word_counts(k)))
        return self._stream(words, k, self._is_padded(tensors, k)), n, k

    def take_zero_points(self, tensors: Tensors, leaf: str, n: int, k: int) -> torch.Tensor:
        if leaf not in tensors or tensors[leaf].dtype != torch.int32:
            return super().take_zero_points(tensors, leaf, n, k)
        rows, groups = self.table_shape(n, k)
        padded = self._is_padded(tensors, k)
        bits = self.config.weight.num_bits
        words = take(tensors, leaf, [torch.int32], [self._word_counts(rows)[padded], groups])
        return unpack_stream(self._stream(words.t(), rows, padded), bits, rows).t().int() - (1 << (bits - 1))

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
