"""vLLM's input schemas: the activations that a layer asks for, and whether it can have them."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from humming import dtypes
from humming._functional import packing
from humming.checkpoint.base import InputSchema, Json, choice, largest_global_scale
from humming.checkpoint.humming import GLOBAL_SCALE
from humming.checkpoint.reader import FAMILIES
from humming.config import QuantConfig
from humming.dtypes import DataType
from humming.standard import Tensors
from humming.vllm.enums import InputQuantizationMode
from humming.vllm.errors import refusing
from humming.vllm.layouts import Layout
from humming.vllm.weights import Attrs, BaseWeightSchema, as_json, flat_config, input_layout

_MMA_COLUMNS = 32  # of the 8-bit tensor cores
_NVFP4_GROUP = 16


class BaseInputSchema(ABC):
    INPUT_SCHEMA_MAP: ClassVar[dict[str, type["_FamilySchema"]]]
    layout: Layout = {}
    global_scale = GLOBAL_SCALE  # the name of NVFP4's static scale

    @classmethod
    def from_config(cls, config: Json) -> "BaseInputSchema":
        """The schema of a flat config's `quant_method`."""
        with refusing(f"quant_method {config.get('quant_method')!r}"):
            return cls.INPUT_SCHEMA_MAP[choice(config, "quant_method", list(cls.INPUT_SCHEMA_MAP))](**config)

    @abstractmethod
    def to_humming_schema(self, param_dtype: torch.dtype) -> "HummingInputSchema": ...

    def get_tensors_attrs(
        self, shape_k: int, param_dtype: torch.dtype, stack_size: int = 1, num_experts: int | None = None
    ) -> Attrs:
        attrs = {name: stored.attrs(1, shape_k, stack_size, num_experts) for name, stored in self.layout.items()}
        for each in attrs.values():  # otherwise SGLang loads the scales of gate and up into one place
            each["extra_attrs"]["scale_type"] = "input_scale"
        return attrs

    def convert_humming(
        self,
        tensors: Mapping[str, Tensor],
        shape_n_stacks: Sequence[int],
        shape_k_stacks: Sequence[int],
        param_dtype: torch.dtype,
        num_experts: int | None = None,
    ) -> tuple["HummingInputSchema", Tensors]:
        """Returns the schema and, for static activations, the largest scale of all fused modules and experts."""
        schema = self.to_humming_schema(param_dtype)
        if num_experts and not schema._is_from_config:  # vLLM's own methods allow experts no fallback
            schema._is_required = True
        if schema.input_quant_mode == InputQuantizationMode.StaticTensorDynamicGroup:
            if (scale := largest_global_scale(tensors, self.global_scale)) is not None:
                return schema, {GLOBAL_SCALE: scale}
            schema.input_quant_mode = InputQuantizationMode.DynamicGroupToken
        if schema.input_quant_mode != InputQuantizationMode.StaticTensor:
            return schema, {}
        with refusing(schema):
            if (scale := tensors.get("input_scale")) is None:
                raise ValueError("static activations need the checkpoint's input_scale, and it has none")
        return schema, {"input_scale": scale.detach().float().max().reshape(1)}


@dataclass(kw_only=True)
class HummingInputSchema(BaseInputSchema):
    """Types and the mode may be given by name. With no mode, scales are dynamic: per group, or else per token."""

    a_dtype: DataType | None = None
    input_scale_group_size: int = 0
    input_scale_dtype: DataType | None = None
    input_quant_mode: InputQuantizationMode | None = None
    _is_from_config: bool = field(default=False, repr=False, compare=False)
    _is_required: bool = field(default=False, repr=False, compare=False)  # by the user, or for want of a fallback

    def __post_init__(self) -> None:
        self.a_dtype = self.a_dtype and DataType.from_any(self.a_dtype)
        self.input_scale_dtype = self.input_scale_dtype and DataType.from_any(self.input_scale_dtype)
        usual = "dynamic_group" if self.input_scale_group_size else "dynamic_token"
        if (self.a_dtype, self.input_scale_group_size) == (dtypes.float4e2m1, _NVFP4_GROUP):
            usual = "dynamic_group_token"
        is_narrow = self.a_dtype is not None and self.a_dtype.num_bits < 16
        self.input_quant_mode = InputQuantizationMode((self.input_quant_mode or usual) if is_narrow else "none")
        if self.input_quant_mode == InputQuantizationMode.Disabled and is_narrow:
            self.a_dtype = None

    @classmethod
    def from_config(cls, config: Json) -> "HummingInputSchema":
        """Reads a dict that describes only activations, such as VLLM_HUMMING_INPUT_QUANT_CONFIG."""
        with refusing(f"activations {dict(config)}"):
            return _describing(FAMILIES["humming"].input_schema(_with_full_keys(as_json(config))), is_required=True)

    @property
    def static_tensor_scale_name(self) -> str | None:
        names = {"static_tensor": "input_scale", "static_tensor_dynamic_group": GLOBAL_SCALE}
        return names.get(self.input_quant_mode or "")

    def to_humming_schema(self, param_dtype: torch.dtype) -> "HummingInputSchema":
        return copy(self)

    def applied_to(self, weight: QuantConfig, dtype: torch.dtype) -> QuantConfig:
        """The format of that weight with these activations. It raises a ValueError if there is none."""
        weight.check_dtype(dtype)
        mode = self.input_quant_mode
        if self.a_dtype in (None, DataType.from_any(dtype)):
            return weight
        if self.a_dtype == dtypes.float4e2m1:
            return self._with_fp4(weight)
        config = replace(
            weight,
            activation=self.a_dtype,
            activation_group_size=self.input_scale_group_size if mode and mode.has_group_scale else None,
            activation_scale_type="static" if mode == InputQuantizationMode.StaticTensor else None,
            activation_power_of_two=self.input_scale_dtype == dtypes.float8e8m0,
        )
        if (mode and mode.has_secondary_scale) or self.input_scale_dtype == dtypes.float8e4m3:
            raise ValueError(f"8-bit activations have one level of scales, of float32 or float8e8m0, got {self}")
        return config

    def _with_fp4(self, weight: QuantConfig) -> QuantConfig:
        mode = self.input_quant_mode or InputQuantizationMode.Disabled
        config = replace(
            weight,
            activation=self.a_dtype,
            activation_group_size=self.input_scale_group_size,
            activation_scale_type="static" if mode.has_tensor_scale else None,
        )
        has_its_levels = mode.has_group_scale and mode.has_secondary_scale == (config.fp4_activation == "nvfp4")
        if not has_its_levels or self.input_scale_dtype not in (None, weight.scale_dtype):
            raise ValueError(f"4-bit activations need the scales of {config.fp4_activation}, got {self}")
        return config

    def is_compatible_with(self, weight_schema: BaseWeightSchema, param_dtype: torch.dtype) -> bool:
        """If this is False, vLLM offers other 8-bit types, and then 16 bits."""
        with refusing(weight_schema):
            weight = weight_schema.to_humming_schema(param_dtype).quant_config()
            weight.check_dtype(param_dtype)
        try:
            config = self.applied_to(weight, param_dtype)
        except ValueError:
            return False
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if config.fp4_activation:
            return self._is_required or self._may_lack_fallback() or packing.is_worthwhile(config, device)
        # Shorter groups leave half of an MMA idle, so NVFP4 is faster with 16 bits than with the FP8 that vLLM offers.
        if config.activation and (weight.group_size or 0) % _MMA_COLUMNS and not self._is_from_config:
            return False
        return packing.can_run(config, device)

    def _may_lack_fallback(self) -> bool:
        """Whether vLLM might fail if it were refused 4-bit activations.

        From SM100 on, it requires them of NVFP4 with a rotation. Up to SM110 it falls back by itself wherever it may.
        """
        if "vllm.platforms" not in sys.modules:
            return False
        if os.environ.get("VLLM_STRICT_QUANT_SCHEME", "0") != "0":
            return True
        is_nvfp4_kernels = self.input_scale_group_size == _NVFP4_GROUP and not self._is_from_config
        return is_nvfp4_kernels and bool(sys.modules["vllm.platforms"].current_platform.has_device_capability(100))


def _describing(inputs: InputSchema, is_required: bool = False) -> HummingInputSchema:
    """vLLM's calls have no zero point and no dynamic per-tensor scale. Those become 16 bits and per-token scales."""
    if inputs.zero_point:
        return HummingInputSchema()
    mode = InputQuantizationMode.StaticTensor if inputs.scale_type == "static" else None
    if inputs.global_scale and inputs.dtype == dtypes.float4e2m1:
        mode = InputQuantizationMode.StaticTensorDynamicGroup
    return HummingInputSchema(
        a_dtype=inputs.dtype,
        input_scale_group_size=inputs.group_size or 0,
        input_scale_dtype=dtypes.float8e8m0 if inputs.power_of_two else None,
        input_quant_mode=mode,
        _is_from_config=True,
        _is_required=is_required,
    )


def _with_full_keys(config: Json) -> Json:
    short = {"dtype": "a_dtype", "group_size": "input_scale_group_size", "scale_dtype": "input_scale_dtype"}
    if config.get("input_dtype"):
        del short["dtype"]
    return {full: config[key] for key, full in short.items() if key in config} | dict(config)


class _FamilySchema(BaseInputSchema):
    """The activations that one of the checkpoint readers finds. Keywords are those of a flat config."""

    method: ClassVar[str]
    is_variable = False  # The config is the user's, and not a checkpoint's.

    def __init__(self, /, **config: Any) -> None:
        flat = self._flatten(as_json(config))
        self.inputs = FAMILIES[self.method].input_schema(flat)
        self.layout = input_layout(flat, self.method)
        self.global_scale = self.inputs.global_scale or GLOBAL_SCALE

    def _flatten(self, config: Json) -> Json:
        return flat_config(config, self.method)

    def to_humming_schema(self, param_dtype: torch.dtype) -> HummingInputSchema:
        return _describing(self.inputs, self.is_variable)

    @property
    def static_tensor_scale_name(self) -> str | None:
        return _describing(self.inputs).static_tensor_scale_name

    @property
    def a_dtype(self) -> DataType | None:
        return _describing(self.inputs).a_dtype

    @property
    def input_quant_mode(self) -> InputQuantizationMode | None:
        return _describing(self.inputs).input_quant_mode


class HummingCheckpointInputSchema(_FamilySchema):
    """An engine sends a checkpoint's dict here, and also that of its variable, with the same `quant_method`."""

    method = "humming"

    def _flatten(self, config: Json) -> Json:
        # In a checkpoint, short keys such as `dtype` describe the weights.
        has_weight_keys = any(key.startswith(("b_dtype", "weight_", "has_zero_point")) for key in config)
        is_set = any(os.environ.get(f"{engine}_HUMMING_INPUT_QUANT_CONFIG") for engine in ("VLLM", "SGLANG"))
        self.is_variable = is_set and not has_weight_keys
        return _with_full_keys(config) if self.is_variable else config


class CompressedTensorsInputSchema(_FamilySchema):
    method = "compressed-tensors"

    def _flatten(self, config: Json) -> Json:
        return {"format": config.get("format"), "input_activations": dict(config)}


class Fp8InputSchema(_FamilySchema):
    method = "fp8"


class QuarkInputSchema(_FamilySchema):
    method = "quark"


class ModeloptInputSchema(_FamilySchema):
    method = "modelopt"


class ModeloptNvfp4InputSchema(ModeloptInputSchema):
    def _flatten(self, config: Json) -> Json:
        return {"quant_algo": "NVFP4", **config}


BaseInputSchema.INPUT_SCHEMA_MAP = {schema.method: schema for schema in _FamilySchema.__subclasses__()}
