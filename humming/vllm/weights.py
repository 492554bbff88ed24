"""vLLM's weight schemas: which parameters a layer needs, and how they become standard tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor

from humming import dtypes, standard
from humming.checkpoint.base import Json, WeightSchema, choice, option
from humming.checkpoint.bitnet import BitNetSchema
from humming.checkpoint.humming import HummingSchema
from humming.checkpoint.reader import FAMILIES
from humming.checkpoint.row_major import E8M0_DTYPES, pack_signed
from humming.config import MAX_FEATURES, QuantConfig, implied_scale_type
from humming.dtypes import DataType
from humming.hadamard import rotate
from humming.quantize import quantize
from humming.standard import Tensors
from humming.standard.stream import unpack_stream
from humming.vllm import fused
from humming.vllm.enums import WeightScale2Type, WeightScaleType
from humming.vllm.errors import refusing
from humming.vllm.layouts import FACTOR, UNREAD, Layout, format_of, layout_of, standard_layout
from humming.vllm.parameters import keep_for_reloading

Attrs = dict[str, dict[str, Any]]


def as_json(config: Json) -> dict[str, Any]:
    """Converts the enums, types and tuples in one of vLLM's dicts to JSON values."""

    def plain(value: object) -> object:
        if isinstance(value, DataType | torch.dtype):
            return str(value)
        return value.value if isinstance(value, Enum) else list(value) if isinstance(value, tuple) else value

    return {key: plain(value) for key, value in config.items()}


def flat_config(config: Json, method: str) -> Json:
    """Refuses AutoRound's and Quark's rules for single modules: vLLM neither resolves them nor names the module."""
    if method == "auto-round":
        for module, rule in option(config, "extra_config", dict, {}).items():
            keys = ("bits", "group_size", "sym", "data_type") if option(rule, "bits", int, 0) < 16 else ()
            if any(rule.get(key) not in (None, config.get(key)) for key in keys):
                raise ValueError(f"extra_config gives {module} a format of its own; omit --quantization humming")
    if method != "quark" or "global_quant_config" not in config:
        return config
    if config.get("layer_quant_config"):
        raise ValueError("layer_quant_config gives modules formats of their own; omit --quantization humming")
    return FAMILIES[method].module_config(config, "") or {}


def input_layout(config: Json, method: str) -> Layout:
    """The tensors that a checkpoint may have for a module's activations."""
    if method == "compressed-tensors":  # vLLM passes the group's weights or its activations, never both
        return {"input_scale": FACTOR, "input_zero_point": UNREAD, "input_global_scale": FACTOR}
    inputs = FAMILIES[method].input_schema(config)
    if inputs.scale_type == "static":
        return {"input_scale": FACTOR, "input_zero_point": UNREAD}
    names = ("input_scale", "input_scale_2") if inputs.dtype == dtypes.float4e2m1 else ()
    return {name: FACTOR if name == inputs.global_scale else UNREAD for name in names}


class BaseWeightSchema(ABC):
    """The schema of one layer. It remembers the parameters that it declared, to prepare what is loaded into them."""

    _inputs: Layout = {}
    _declared: Layout = {}
    _spread: frozenset[str] = frozenset()
    _whole_size = 0  # the size of an expert's codes, if its columns cannot be sharded

    @classmethod
    def from_config(cls, config: Json) -> "BaseWeightSchema":
        """The schema of a flat config's `quant_method`."""
        with refusing(f"quant_method {config.get('quant_method')!r}"):
            config = as_json(config)
            method = choice(config, "quant_method", list(_SCHEMAS))
            return _SCHEMAS[method].from_config(config)

    @abstractmethod
    def to_humming_schema(self, param_dtype: torch.dtype) -> "HummingWeightSchema":
        """The format that the config promises."""

    @abstractmethod
    def _layout(self, dtype: torch.dtype) -> Layout: ...

    def _read(self, tensors: Tensors, layout: Layout, sizes: Sequence[int], k: int) -> Tensors:
        return tensors

    def __str__(self) -> str:
        return str(self.to_humming_schema(torch.bfloat16).quant_config())

    @property
    def weight_block_size(self) -> list[int] | None:
        schema = self.to_humming_schema(torch.bfloat16)
        rows = schema.weight_scale_group_size_n
        return [rows, schema.weight_scale_group_size] if rows else None

    def get_tensors_attrs(
        self,
        shape_n: int,
        shape_k: int,
        param_dtype: torch.dtype,
        stack_size: int = 1,
        num_experts: int | None = None,
        has_bias: bool = False,
    ) -> Attrs:
        """The parameters of `stack_size` fused modules with `shape_n` rows in all, named as in the checkpoint."""
        with refusing(self):
            config = self.to_humming_schema(param_dtype).quant_config()
            config.check_dtype(param_dtype)
            config.check_columns(shape_k)
        layout = self._layout(param_dtype) | (self._inputs if num_experts else {})
        if isinstance(self, HummingWeightSchema) and stack_size > 1 and not num_experts:
            # vLLM may never tell this schema the modules' sizes, so a module's one scale is loaded into all its rows.
            self._spread = frozenset(name for name, stored in layout.items() if not stored.rows)
            layout |= {name: replace(layout[name], rows=1) for name in self._spread}
        self._declared = layout
        attrs = {name: stored.attrs(shape_n, shape_k, stack_size, num_experts) for name, stored in layout.items()}
        if num_experts:  # the last call is for w2, whose columns tensor parallelism cuts
            is_ragged = any(stored.columns and shape_k % stored.columns for stored in layout.values())
            self._whole_size = is_ragged * torch.Size(next(iter(attrs.values()))["shape"][1:]).numel()
        bias = {"bias": {"shape": (shape_n,), "dtype": param_dtype, "extra_attrs": {}}} if has_bias else {}
        return attrs | BaseWeightSchema.may_add_expert_dim(bias, num_experts)

    def get_padded_tensors_attrs(
        self,
        shape_n: int,
        shape_k: int,
        num_experts: int | None,
        param_dtype: torch.dtype,
        has_bias: bool = False,
        pad_n_to_multiple: int = 1,
        pad_k_to_multiple: int = 1,
        stack_size: int = 1,
    ) -> Attrs:
        """Nothing is padded before packing. SGLang also calls this on its own schemas, which have only one method."""
        return self.get_tensors_attrs(
            shape_n, shape_k, param_dtype, stack_size=stack_size, num_experts=num_experts, has_bias=has_bias
        )

    @staticmethod
    def may_add_expert_dim(attrs: Attrs, num_experts: int | None = None) -> Attrs:
        """The parameters for `num_experts` of such weights."""
        if not num_experts:
            return attrs
        result = {}
        for name, each in attrs.items():
            shape = () if tuple(each["shape"]) == (1,) else each["shape"]
            extra = {
                key: value + 1 if key.endswith("_dim") else value for key, value in each.get("extra_attrs", {}).items()
            }
            result[name] = each | {"shape": (num_experts, *shape), "extra_attrs": extra}
        return result

    def process_loaded_weight(self, tensor: Tensor, name: str) -> Tensor:
        """A checkpoint's tensor in the form of its parameter, before vLLM shards it and copies it there."""
        if (stored := self._declared.get(name)) is None:
            return tensor
        if not stored.is_read:
            if name in ("qzeros", "weight_zero_point"):
                self._check_unused_zero_points(tensor, name)
            return torch.zeros(1, device=tensor.device)
        if self._whole_size and name == next(iter(self._declared)) and tensor.numel() >= 1.5 * self._whole_size:
            with refusing(self):
                raise ValueError("tensor parallelism cuts a group in two; use fewer ranks, or expert parallelism")
        if tensor.dtype in E8M0_DTYPES and stored.dtype in standard.WIDE_FLOATS:
            tensor = standard.scale_values(tensor.view(torch.uint8))
        elif tensor.element_size() == stored.dtype.itemsize == 1:
            tensor = tensor.view(stored.dtype)
        if name in self._spread:
            return tensor.reshape(1, 1).expand(MAX_FEATURES, 1)
        if not stored.rows:
            return tensor.flatten()
        tensor = tensor[:, None] if tensor.dim() == 1 else tensor
        if bits := stored.unpacked_bits:
            words = tensor if stored.transposed else tensor.mT
            codes = unpack_stream(words, bits, words.shape[-1] * 32 // bits)
            return codes if stored.transposed else codes.mT
        return tensor

    def _check_unused_zero_points(self, tensor: Tensor, name: str) -> None:
        """Parameters follow the config alone, so zero points that it denies have no place to go."""
        if tensor.dtype == torch.int32:  # packed copies of one code repeat after `bits` words, and the last is partial
            are_midpoints = len(tensor.unique()) <= self.to_humming_schema(torch.bfloat16).b_dtype.num_bits + 1
        else:
            are_midpoints = not tensor.float().any()
        if not are_midpoints:
            with refusing(self):
                raise ValueError(f"{name} holds zero points, but the config does not say that the weight is asymmetric")

    def convert_humming(
        self,
        tensors: Mapping[str, Tensor],
        shape_n_stacks: Sequence[int],
        shape_k_stacks: Sequence[int],
        param_dtype: torch.dtype,
        num_experts: int | None = None,
    ) -> tuple["HummingWeightSchema", Tensors]:
        """`to_standard`, for a caller that makes the result the layer's parameters."""
        schema, result = self.to_standard(tensors, shape_n_stacks, shape_k_stacks, param_dtype, num_experts)
        names = [name for name, stored in self._layout(param_dtype).items() if stored.is_read]
        return schema, keep_for_reloading(result, tensors, names)

    def to_standard(
        self,
        tensors: Mapping[str, Tensor],
        shape_n_stacks: Sequence[int],
        shape_k_stacks: Sequence[int],
        param_dtype: torch.dtype,
        num_experts: int | None = None,
    ) -> tuple["HummingWeightSchema", Tensors]:
        """Standard tensors, with any bias, from a layer's parameters. `shape_n_stacks` has its fused modules' sizes."""
        with refusing(self):
            layout = self._layout(param_dtype)
            promised = self.to_humming_schema(param_dtype)
            k = sum(shape_k_stacks)
            stacks = fused.gather(tensors, layout, shape_n_stacks, num_experts)
            stacks = self._read(stacks, layout, shape_n_stacks, k)
            stacks, config = fused.as_one_weight(stacks, promised.quant_config(), shape_n_stacks, k)
        result = {name: (stack if num_experts else stack[0]).contiguous() for name, stack in stacks.items()}
        if (bias := tensors.get("bias")) is not None:
            result["bias"] = bias.detach()
        return HummingWeightSchema.describing(config), result


@dataclass(kw_only=True)
class HummingWeightSchema(BaseWeightSchema):
    """Standard tensors. The fields are the keys of `quant_method: "humming"`; types and enums may be given by name."""

    b_dtype: DataType
    bs_dtype: DataType | None = None
    weight_scale_group_size: int = 0
    weight_scale_group_size_n: int = 0
    weight_scale_type: WeightScaleType | None = None
    weight_scale_2_type: WeightScale2Type = WeightScale2Type.NONE
    has_zero_point: bool = False
    is_fp_zero_point: bool = False
    hadamard_block_size: int = 0  # vLLM replaces -1 with a size

    def __post_init__(self) -> None:
        self.b_dtype = DataType.from_any(self.b_dtype)
        self.b_dtype = replace(self.b_dtype, is_unsigned=not self.b_dtype.is_floating_point_type)
        self.bs_dtype = self.bs_dtype and DataType.from_any(self.bs_dtype)
        self.weight_scale_group_size = size = max(self.weight_scale_group_size, 0)
        implied = implied_scale_type(size, self.weight_scale_group_size_n)
        self.weight_scale_type = WeightScaleType(self.weight_scale_type or implied)
        self.weight_scale_2_type = WeightScale2Type(self.weight_scale_2_type or "none")

    @classmethod
    def from_config(cls, config: Json) -> "HummingWeightSchema":
        config = as_json(config)
        HummingSchema.check_model(config)
        if option(config, "desc_act", bool, False):
            raise ValueError("act-order is not supported, because vLLM does not load g_idx")
        is_open = config.get("hadamard_block_size") == -1
        schema = cls.describing(
            HummingSchema.from_config(config | {"hadamard_block_size": 0} if is_open else config).config
        )
        stated = option(config, ("bs_dtype", "weight_scale_dtype", "scale_dtype"), str, "").lower()
        schema.bs_dtype = DataType.from_str(stated.removeprefix("torch.")) if stated else None
        schema.hadamard_block_size -= is_open
        schema._inputs = input_layout(config, "humming")
        return schema

    @classmethod
    def describing(cls, config: QuantConfig) -> "HummingWeightSchema":
        return cls(
            b_dtype=config.weight,
            bs_dtype=config.scale_dtype,
            weight_scale_group_size=config.group_size or 0,
            weight_scale_group_size_n=config.group_size_n or 0,
            weight_scale_type=WeightScaleType.TENSOR if config.scale_type else None,
            weight_scale_2_type=WeightScale2Type(config.scale_2_type or "none"),
            has_zero_point=config.zero_point,
            is_fp_zero_point=config.float_zero_point,
            hadamard_block_size=config.hadamard_block_size or 0,
        )

    def quant_config(self) -> QuantConfig:
        return QuantConfig(
            self.b_dtype,
            self.weight_scale_group_size or None,
            self.weight_scale_group_size_n or None,
            self.has_zero_point,
            self.bs_dtype,
            "tensor" if self.weight_scale_type == WeightScaleType.TENSOR else None,
            None if self.weight_scale_2_type == WeightScale2Type.NONE else self.weight_scale_2_type.value,
            self.has_zero_point and self.is_fp_zero_point,
            hadamard_block_size=self.hadamard_block_size if self.hadamard_block_size > 1 else None,
        )

    def __str__(self) -> str:
        try:
            return super().__str__()
        except ValueError:
            return repr(self)

    def to_humming_schema(self, param_dtype: torch.dtype) -> "HummingWeightSchema":
        """Omits the type of wide scales, since vLLM finds no expert kernel for FP8 weights with 16-bit scales."""
        return replace(self, bs_dtype=self.bs_dtype if self.bs_dtype and self.bs_dtype.num_bits == 8 else None)

    def _layout(self, dtype: torch.dtype) -> Layout:
        return standard_layout(self.quant_config(), dtype)

    def _read(self, tensors: Tensors, layout: Layout, sizes: Sequence[int], k: int) -> Tensors:
        """For compressed-tensors' W4A8 with int8, vLLM passes a signed byte for each code, and does not say so."""
        codes = tensors["weight"]
        if self.b_dtype != dtypes.uint4 or codes.shape[-1] * 4 != k or k <= 4:
            return tensors
        return tensors | {"weight": pack_signed("weight", codes.view(torch.int8), 4)}

    @staticmethod
    def quant_tensor(tensor: Tensor, schema: "HummingWeightSchema", param_dtype: torch.dtype) -> Tensors:
        """Rotates and quantizes a float weight, or a stack of them."""
        if tensor.dim() == 3:
            return _stack([schema.quant_tensor(matrix, schema, param_dtype) for matrix in tensor])
        with refusing(schema):
            config = schema.quant_config()
            if config.weight == dtypes.int1 and not config.float_zero_point:
                raise ValueError("rounding to 1 bit needs has_zero_point and is_fp_zero_point")
            return quantize(tensor, config, param_dtype)

    def requant_tensors(
        self, tensors: Mapping[str, Tensor], target_weight_schema: "HummingWeightSchema", param_dtype: torch.dtype
    ) -> Tensors:
        """Quantizes a weight, or a stack of experts, again in another format. The result has no bias."""
        codes = tensors["weight"]
        n, k = codes.shape[-2], codes.shape[-1] * 32 // self.b_dtype.num_bits
        count = len(codes) if codes.dim() == 3 else None
        schema, source = self.to_standard({**tensors, "bias": None}, [n], [k], param_dtype, count)  # type: ignore[dict-item]

        def requantize(matrix: Tensors) -> Tensors:
            with refusing(self):
                weight = standard.dequantize(matrix, schema.quant_config(), n, k)
            if schema.hadamard_block_size:
                weight = rotate(weight, schema.hadamard_block_size)
            return self.quant_tensor(weight, target_weight_schema, param_dtype)

        if count is None:
            return requantize(source)
        return _stack([requantize({name: stack[expert] for name, stack in source.items()}) for expert in range(count)])


def _stack(experts: list[Tensors]) -> Tensors:
    return {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}


class _FamilySchema(BaseWeightSchema):
    """One of the checkpoint readers. Keywords are those of a flat config."""

    method: ClassVar[str]
    defaults: ClassVar[Json] = {}

    def __init__(self, /, **config: Any) -> None:
        family = FAMILIES[self.method]
        config = as_json({**self.defaults, **config})
        family.check_model(config)
        flat = flat_config(config, self.method)
        self.reader: WeightSchema = family.from_config(flat)
        self._inputs = input_layout(flat, self.method)
        self.to_humming_schema(torch.bfloat16)  # refuses at once what vLLM cannot load

    @classmethod
    def from_config(cls, config: Json) -> "BaseWeightSchema":
        return cls(**config)

    def to_humming_schema(self, param_dtype: torch.dtype) -> HummingWeightSchema:
        return HummingWeightSchema.describing(format_of(self.reader))

    def __str__(self) -> str:
        return f"{self.method} {super().__str__()}"

    def _layout(self, dtype: torch.dtype) -> Layout:
        return layout_of(self.reader, dtype)

    def _read(self, tensors: Tensors, layout: Layout, sizes: Sequence[int], k: int) -> Tensors:
        return fused.read_modules(self.reader, layout, tensors, sizes, k)


class GPTQWeightSchema(_FamilySchema):
    method = "gptq"


class AWQWeightSchema(_FamilySchema):
    method = "awq"


class AutoRoundWeightSchema(_FamilySchema):
    method = "auto-round"


class CompressedTensorsWeightSchema(_FamilySchema):
    method = "compressed-tensors"


class Fp8WeightSchema(_FamilySchema):
    method = quant_method = "fp8"

    @property
    def weight_scale_key(self) -> str:
        return "weight_scale_inv" if self.weight_block_size else "weight_scale"


class QuarkWeightSchema(_FamilySchema):
    method = "quark"


class Mxfp4WeightSchema(_FamilySchema):
    method = "mxfp4"


class GptOssMxfp4WeightSchema(Mxfp4WeightSchema):
    """Gate and up rows stay interleaved, as vLLM's activation function expects them."""


class ModeloptWeightSchema(_FamilySchema):
    method = "modelopt"


class ModeloptNvfp4WeightSchema(ModeloptWeightSchema):
    defaults = {"quant_algo": "NVFP4"}


class ModeloptMxfp8WeightSchema(ModeloptWeightSchema):
    defaults = {"quant_algo": "MXFP8"}


class BitnetWeightSchema(_FamilySchema):
    """A byte holds codes of four distant rows, which vLLM could not shard. So they become standard as they load."""

    method = "bitnet"
    reader: BitNetSchema

    def to_humming_schema(self, param_dtype: torch.dtype) -> HummingWeightSchema:
        return HummingWeightSchema.describing(QuantConfig("int2", scale_type="tensor"))

    def _layout(self, dtype: torch.dtype) -> Layout:
        return self.to_humming_schema(dtype)._layout(dtype)

    def _read(self, tensors: Tensors, layout: Layout, sizes: Sequence[int], k: int) -> Tensors:
        return tensors

    def process_loaded_weight(self, tensor: Tensor, name: str) -> Tensor:
        if name in self._declared:
            others = {"weight": tensor.new_zeros(1, 1, dtype=torch.uint8), "weight_scale": torch.ones(1)}
            with refusing(self):
                tensor = self.reader.convert(others | {name: tensor}).tensors[name]
        return super().process_loaded_weight(tensor, name)


_SCHEMAS: dict[str, type[BaseWeightSchema]] = {
    **{schema.method: schema for schema in _FamilySchema.__subclasses__()},
    "gpt_oss_mxfp4": GptOssMxfp4WeightSchema,
    "humming": HummingWeightSchema,
}
