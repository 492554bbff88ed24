"""Humming's own method, read and written: standard tensors, under the config keys that vLLM gives them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from humming import dtypes
from humming.checkpoint.base import (
    InputSchema,
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    choice,
    option,
    take,
)
from humming.checkpoint.contradictions import warn
from humming.checkpoint.patterns import dynamic_overrides
from humming.config import QuantConfig, ceil_div, implied_scale_type
from humming.dtypes import DataType
from humming.standard import WIDE_FLOATS, scale_dtype_of

FORMAT_VERSION = 1
SCALE_TYPES = ("group", "block", "channel", "tensor")
INPUT_MODES = ("none", "static_tensor", "dynamic_tensor", "dynamic_token", "dynamic_group")
FP4_INPUT_MODES = ("static_tensor_dynamic_group", "dynamic_group_token")
GLOBAL_SCALE = "input_scale_2"  # vLLM's name for the static `input_scale` of NVFP4
# vLLM looks a layer up by the name of the fused module that it builds.
FUSED_NAMES = {
    r"(.*\.experts)\.\d+\.\w+": r"\1",
    r"(.*\.)[qkv]_proj": r"\1qkv_proj",
    r"(.*\.)(gate|up)_proj": r"\1gate_up_proj",
}


def type_option(config: Json, keys: tuple[str, ...], default: str | None = None) -> DataType:
    name = option(config, keys, str, default)
    try:
        return DataType.from_str(name.lower().removeprefix("torch."))
    except ValueError as error:
        raise ValueError(f"{keys[0]}: {error}") from None


@dataclass(frozen=True)
class HummingSchema(WeightSchema):
    APPLIED_KEYS = ("hadamard_block_size",)

    config: QuantConfig
    shape_k: int | None  # stated only where a row's codes leave room for more in its last word
    needs_group_index: bool = False

    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        if not 1 <= (version := option(config, "format_version", int, 1)) <= FORMAT_VERSION:
            raise ValueError(f"format_version is {version}; this release of Humming reads 1 to {FORMAT_VERSION}")

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        overrides = dynamic_overrides(config, module)
        return None if overrides is None else {**config, **overrides}

    @classmethod
    def from_config(cls, config: Json) -> "HummingSchema":
        size = option(config, ("weight_scale_group_size", "group_size"), int, 0)
        size_n = option(config, ("weight_scale_group_size_n", "group_size_n"), int, 0)
        scale_type = choice(config, ("weight_scale_type", "scale_type"), SCALE_TYPES, implied_scale_type(size, size_n))
        second = choice(config, ("weight_scale_2_type", "scale_2_type"), ("none", "tensor", "channel"), "none")
        scale_dtype = type_option(config, ("bs_dtype", "weight_scale_dtype", "scale_dtype"), "float32")
        rotation = option(config, "hadamard_block_size", int, 0)
        zero_point = option(config, "has_zero_point", bool, False)
        quant = QuantConfig(
            type_option(config, ("b_dtype", "weight_dtype", "dtype")),
            size or None,
            size_n or None,
            zero_point,
            None if dtypes.TORCH_DTYPES.get(scale_dtype) in WIDE_FLOATS else scale_dtype,  # the tensor says which
            scale_type,
            None if second == "none" else second,
            zero_point and option(config, "is_fp_zero_point", bool, False),
            hadamard_block_size=None if rotation in (0, 1) else rotation,
        )
        return cls(quant, option(config, "shape_k", int, 0) or None, option(config, "desc_act", bool, False))

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        dtype = type_option(config, ("a_dtype", "input_dtype"), "float16")
        size = option(config, "input_scale_group_size", int, 0)
        keys = ("input_quant_mode", "quant_mode", "quantization_mode")
        usual = "dynamic_group" if size else "dynamic_token"
        mode = choice(config, keys, INPUT_MODES + FP4_INPUT_MODES, usual)
        if dtype.num_bits > 8 or mode == "none":
            return InputSchema()
        return InputSchema(
            dtype,
            {"static_tensor": "static", "dynamic_tensor": "tensor"}.get(mode),
            option(config, "input_scale_group_size", int) if "group" in mode else None,
            power_of_two=type_option(config, ("input_scale_dtype",), "float32") == dtypes.float8e8m0,
            zero_point=option(config, "input_has_zero_point", bool, False),
            global_scale=GLOBAL_SCALE if mode == "static_tensor_dynamic_group" else None,
        )

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        config, bits = self.config, self.config.weight.num_bits
        n, words = take(tensors, "weight", [torch.int32], [None, None]).shape
        k = self.shape_k or words * 32 // bits
        take(tensors, "weight", [torch.int32], [n, ceil_div(k * bits, 32)])
        narrow = (dtypes.TORCH_DTYPES[config.scale_dtype], torch.uint8) if config.scale_dtype else ()
        accepted = {
            "weight_scale": narrow or WIDE_FLOATS,
            "zero_point": WIDE_FLOATS if config.float_zero_point else (torch.int32,),
            "weight_scale_2": WIDE_FLOATS,
            "g_idx": (torch.int32, torch.int64),
        }
        required = {"weight_scale": True, "zero_point": config.zero_point, "weight_scale_2": config.scale_2_type}
        required["g_idx"] = self.needs_group_index
        for leaf in ("zero_point", "weight_scale_2"):
            if leaf in tensors and not required[leaf]:
                warn(f"the config does not ask for a {leaf}, but one is stored; it is used")
        standard = {  # `standard.normalize` checks their shapes
            leaf: take(tensors, leaf, types)
            for leaf, types in accepted.items()
            if leaf in tensors or required.get(leaf)
        }
        return QuantizedWeight(config, {"weight": tensors["weight"], **standard}, n, k)


def stored_tensors(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    """The tensors of `weight` under the names that they have in a file."""
    names = {"input_scale": GLOBAL_SCALE} if weight.config.fp4_activation else {}
    return {names.get(leaf, leaf): tensor for leaf, tensor in weight.tensors.items()}


def describe_inputs(config: QuantConfig) -> dict[str, Any]:
    size = config.activation_group_size
    scale_dtype = dtypes.float8e8m0 if config.activation_power_of_two else None
    if config.fp4_activation:
        size, scale_dtype = config.group_size, config.scale_dtype
    if config.fp4_activation == "nvfp4":
        mode = "static_tensor_dynamic_group" if config.activation_scale_type else "dynamic_group_token"
    elif config.activation_scale_type:
        mode = "static_tensor" if config.activation_scale_type == "static" else "dynamic_tensor"
    else:
        mode = "dynamic_group" if size else "dynamic_token"
    return {
        "a_dtype": config.activation and str(config.activation),
        "input_quant_mode": mode if config.activation else "none",
        "input_scale_group_size": size or 0,
        "input_scale_dtype": scale_dtype and str(scale_dtype),
        "input_has_zero_point": config.activation_zero_point,
    }


def describe_module(weight: QuantizedWeight) -> dict[str, Any]:
    """The flat config that reads back as `weight`."""
    config, bits = weight.config, weight.config.weight.num_bits
    return {
        "b_dtype": re.sub("^int", "uint", str(config.weight)),
        "bs_dtype": str(scale_dtype_of(weight.tensors["weight_scale"])),
        "weight_scale_type": config.scale_type or implied_scale_type(config.group_size, config.group_size_n),
        "weight_scale_group_size": config.group_size or 0,
        "weight_scale_group_size_n": config.group_size_n or 0,
        "weight_scale_2_type": config.scale_2_type or "none",
        "has_zero_point": config.zero_point,
        "is_fp_zero_point": config.float_zero_point,
        "hadamard_block_size": config.hadamard_block_size or 0,
        "shape_k": weight.shape_k if -weight.shape_k * bits % 32 >= bits else 0,
        "desc_act": "g_idx" in weight.tensors,  # so that vLLM, which drops that tensor, can be refused
        **describe_inputs(config),
    }


def describe_model(modules: Mapping[str, Json | None]) -> dict[str, Any]:
    """A `quantization_config` from the flat configs of all linear modules; None stands for a float one.

    The commonest format is the default, and each other gets a `dynamic` rule that lists its modules.
    """
    by_format: dict[tuple[tuple[str, Any], ...], list[str]] = defaultdict(list)
    fused_formats = defaultdict(set)
    for module, config in modules.items():
        key = tuple((config or {}).items())
        by_format[key].append(module)
        fused_formats[fused_name(module)].add(key)

    def pattern(names: list[str]) -> str:
        listed: dict[str, None] = {}
        for name in names:
            fused = fused_name(name)
            if len(fused_formats[fused]) > 1:
                listed[re.escape(name)] = None
            elif fused.endswith(".experts"):
                listed[re.escape(fused) + r"(\..*)?"] = None
            else:
                listed |= dict.fromkeys(map(re.escape, (name, fused)))
        return f"({'|'.join(listed)})$"

    rules: dict[str, Any] = {f"-:{pattern(by_format.pop(()))}": {}} if () in by_format else {}
    default = dict(max(by_format, key=lambda key: len(by_format[key])))
    for key, names in by_format.items():
        if overrides := {name: value for name, value in key if value != default[name]}:
            rules[f"+:{pattern(names)}"] = overrides
    return {"quant_method": "humming", "format_version": FORMAT_VERSION, **default, "dynamic": rules}


def fused_name(module: str) -> str:
    found = (match.expand(name) for pattern, name in FUSED_NAMES.items() if (match := re.fullmatch(pattern, module)))
    return next(found, module)
