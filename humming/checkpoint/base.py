"""What the families share: the schema interface, and checked access to config values and tensors."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch

from humming.checkpoint.contradictions import warn
from humming.checkpoint.leftovers import INPUT_LEAVES, STATIC_SCALE_LEAVES, refuse_tensors, refuse_unapplied_keys
from humming.config import QuantConfig, ceil_div
from humming.dtypes import DataType, float4e2m1
from humming.standard import WIDE_FLOATS

Json = Mapping[str, Any]
Tensors = Mapping[str, torch.Tensor]
T = TypeVar("T")


class CheckpointError(ValueError):
    """A model folder is damaged, contradicts itself, or uses a scheme that is not supported."""


@contextmanager
def blame(*where: object) -> Iterator[None]:
    """Put the file and module in front of an error raised by code that knows neither."""
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(": ".join(map(str, (*where, error)))) from error


@dataclass(frozen=True)
class QuantizedWeight:
    """One linear layer as standard tensors; for a projection of experts, each has a leading dimension.

    `config` has the checkpoint's activations if Humming has that scheme; `asked_activation` is their type even if not.
    `dtype` is the model's 16-bit type, if it states one.
    """

    config: QuantConfig
    tensors: dict[str, torch.Tensor]
    shape_n: int
    shape_k: int
    dtype: torch.dtype | None = None
    asked_activation: DataType | None = None

    @property
    def shape(self) -> list[int]:
        return [*self.tensors["weight"].shape[:-2], self.shape_n, self.shape_k]

    def check_against(self, shape: Sequence[int], has_bias: bool) -> None:
        """Raises unless this fits a layer of the model that config.json describes."""
        if self.shape != list(shape):
            raise ValueError(f"its shape is {self.shape}; config.json implies {list(shape)}")
        if has_bias and "bias" not in self.tensors:
            raise ValueError("the tensor bias is missing")


@dataclass(frozen=True)
class InputSchema:
    """The activations that a checkpoint asks for, in the terms of `QuantConfig`. A `dtype` of None means 16 bits.

    `has_other_scales` marks a static scheme that Humming lacks, whose stored scales may have any shape. NVFP4 takes
    its static global scale from the tensor `global_scale`, if that is stored and usable.
    """

    dtype: DataType | None = None
    scale_type: str | None = None
    group_size: int | None = None
    power_of_two: bool = False
    zero_point: bool = False
    has_other_scales: bool = False
    global_scale: str | None = None

    def apply(self, weight: QuantizedWeight, tensors: Tensors) -> QuantizedWeight:
        """`weight` with this scheme, and with the static scale among the module's stored tensors."""
        static: dict[str, torch.Tensor] = {}
        config = self._preferred(weight.config)
        if config.fp4_activation == "nvfp4" and self.global_scale:
            static = self._take_global_scale(tensors, self.global_scale)
            config = replace(config, activation_scale_type="static" if static else None)
        elif config.activation_scale_type == "static":
            scheme, static = self._take_static(tensors)
            config = scheme._preferred(weight.config)
        used = static if config.activation_scale_type == "static" else {}
        return replace(weight, config=config, tensors=weight.tensors | used, asked_activation=self.dtype)

    def _preferred(self, config: QuantConfig) -> QuantConfig:
        return config.prefer_activation(
            self.dtype,
            activation_scale_type=self.scale_type,
            activation_group_size=self.group_size,
            activation_power_of_two=self.power_of_two,
            activation_zero_point=self.zero_point,
        )

    @staticmethod
    def _take_global_scale(tensors: Tensors, leaf: str) -> dict[str, torch.Tensor]:
        if leaf in tensors and tensors[leaf].numel() > 1:
            refuse_tensors([leaf])
        scale = largest_global_scale(tensors, leaf)
        return {} if scale is None else {"input_scale": scale}

    def _take_static(self, tensors: Tensors) -> tuple["InputSchema", dict[str, torch.Tensor]]:
        """The scheme that the stored tensors allow, and those tensors. An expert that saw no token has no scale."""
        leaf = next((leaf for leaf in STATIC_SCALE_LEAVES if leaf in tensors), None)
        if leaf is None or (scale := take_factor(tensors, leaf)) == 0:
            problem = f"{leaf} is 0" if leaf else "input_scale is missing"
            instead = "activations keep 16 bits" if self.zero_point else "scales are found at run time"
            warn(f"the config asks for static activation scales, but {problem}; {instead}")
            return replace(self, scale_type=None), {}
        if not self.zero_point:
            if "input_zero_point" not in tensors or not tensors["input_zero_point"].float().any():
                return self, {"input_scale": scale}
            warn("input_zero_point is not 0, so activations count as asymmetric, although the config does not say so")
        zero = take(tensors, "input_zero_point", (torch.int8, torch.int32), [1], [], [1, 1])
        return replace(self, zero_point=True), {"input_scale": scale, "input_zero_point": zero.int().reshape(1)}

    def unused_leaves(self, tensors: Tensors) -> list[str]:
        """The stored tensors that only say how to round the input. One with a value for each input may be a factor."""
        if self.has_other_scales:
            return [leaf for leaf in INPUT_LEAVES if leaf in tensors]
        leaves = [leaf for leaf in INPUT_LEAVES if leaf in tensors and tensors[leaf].numel() <= 1]
        if leaves and self.scale_type != "static" and self.dtype != float4e2m1:
            warn(f"the config asks for no static activation scales, so the stored {leaves[0]} is not used")
        return leaves


def largest_global_scale(tensors: Tensors, leaf: str) -> torch.Tensor | None:
    """NVFP4's standard `input_scale`, from the stored ones of one module or several. None unless all are usable.

    An expert that saw no token during calibration may have none, or 0, or infinity.
    """
    if leaf not in tensors or not tensors[leaf].numel():
        return None
    scales = tensors[leaf].detach().float()
    if leaf == "input_global_scale":  # compressed-tensors divides by it
        scales = scales.reciprocal()
    is_usable = (scales >= torch.finfo(torch.float32).tiny) & scales.isfinite()
    return scales.max().reshape(1) if is_usable.all() else None


class WeightSchema(ABC):
    """How one module is stored. A schema sees dicts and tensors, never files, and raises plain ValueErrors.

    A stored tensor that `convert` does not look at is refused for it.
    """

    APPLIED_KEYS: ClassVar[tuple[str, ...]] = ()  # those of `leftovers.UNAPPLIED_KEYS` that this family reads
    UNUSED_LEAVES: ClassVar[tuple[str, ...]] = ()  # stored tensors that say nothing about the weight

    @classmethod
    def check_model(cls, config: Json) -> None:
        """Refuse a model that computes more than x W^T + bias with its stored weights, float ones included."""
        refuse_unapplied_keys(config, cls.APPLIED_KEYS)

    @classmethod
    def prepare(cls, config: Json, model_config: Json) -> Json:
        """The quantization config as `module_config` takes it. This runs once for a model."""
        return config

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        """Narrow a model's quantization config to a flat one for `module`, of class `kind`; None if it is left out."""
        return config

    @classmethod
    @abstractmethod
    def from_config(cls, config: Json) -> "WeightSchema":
        """The schema that a flat config describes."""

    @abstractmethod
    def convert(self, tensors: Tensors) -> QuantizedWeight:
        """Standard tensors, but for the bias, from a module's stored ones, keyed by their last name."""

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        """The activations that a flat config asks for."""
        return InputSchema()

    @classmethod
    def split_experts(cls, tensors: Tensors, projection: str) -> list[Tensors]:
        """What `convert` takes for each expert's "gate_proj", "up_proj" or "down_proj", if one module holds all."""
        raise ValueError("one module holds all experts; this quant_method is read only with a module for each")


def without_nulls(config: Json) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def option(config: Json, keys: str | Sequence[str], kind: type[T], default: T | None = None) -> T:
    """The value of the first of `keys` that is neither absent nor null. Without a default it is required."""
    keys = [keys] if isinstance(keys, str) else keys
    for key in keys:
        if (value := config.get(key)) is not None:
            if kind is int and isinstance(value, float) and value.is_integer():
                value = int(value)
            if type(value) is not kind:
                raise ValueError(f"{key} is {reprlib.repr(value)}; expected a value of type {kind.__name__}")
            return value
    if default is None:
        raise ValueError(f"the config has no {keys[0]}")
    return default


def choice(config: Json, keys: str | Sequence[str], accepted: Sequence[str], default: str | None = None) -> str:
    """One of the `accepted` names, however the file cases it and whether it uses dashes or underscores."""
    value = option(config, keys, str, default)
    for name in accepted:
        if value.strip().lower().replace("_", "-") == name.lower().replace("_", "-"):
            return name
    key = keys if isinstance(keys, str) else keys[0]
    raise ValueError(f"{key} {reprlib.repr(value)} is not supported; accepted: {', '.join(accepted)}")


def bits_option(config: Json, keys: str | Sequence[str]) -> int:
    bits = option(config, keys, int)
    if not 1 <= bits <= 8:
        raise ValueError(f"weights of {bits} bits are not supported; accepted: 1 to 8")
    return bits


def group_size_option(config: Json, keys: str | Sequence[str], default: int | None = None) -> int | None:
    """A group size, or None where the file says -1 for one group."""
    size = option(config, keys, int, default)
    if size <= 0 and size != -1:
        raise ValueError(f"group_size is {size}; expected a positive size, or -1 for one group")
    return None if size == -1 else size


def block_option(config: Json, key: str) -> dict[str, Any]:
    """The arguments of `QuantConfig` for a block given as [rows, columns]."""
    sizes = option(config, key, list)
    if len(sizes) != 2 or not all(type(size) in (int, float) and size > 0 and size % 1 == 0 for size in sizes):
        raise ValueError(f"{key} is {reprlib.repr(sizes)}; expected two positive sizes")
    return {"group_size_n": int(sizes[0]), "group_size": int(sizes[1])}


def count_groups(size: int, group_size: int | None) -> int:
    return 1 if group_size is None else ceil_div(size, group_size)


def take(tensors: Tensors, leaf: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> torch.Tensor:
    """The tensor `leaf`, if it has one of `dtypes`, one of any `shapes` (None: any size) and no NaN or infinity.

    One-byte floats are left to `standard.normalize`, which checks them without a wider copy.
    """
    if leaf not in tensors:
        raise ValueError(f"the tensor {leaf} is missing")
    tensor = tensors[leaf]
    if tensor.dtype not in dtypes:
        raise ValueError(f"{leaf} has type {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")

    def fits(shape: Sequence[int | None]) -> bool:
        return len(shape) == tensor.dim() and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )

    if shapes and not any(map(fits, shapes)):
        expected = " or ".join(dict.fromkeys(str(list(shape)).replace("None", "*") for shape in shapes))
        raise ValueError(f"{leaf} has shape {list(tensor.shape)}; the config and the other tensors imply {expected}")
    if tensor.dtype in WIDE_FLOATS and not tensor.isfinite().all():
        raise ValueError(f"{leaf} holds NaN or infinity")
    return tensor


def take_factor(tensors: Tensors, leaf: str, divides: bool = False) -> torch.Tensor:
    """A tensor of one value, as a float32 multiplier [1]."""
    value = take(tensors, leaf, WIDE_FLOATS, [1], [], [1, 1]).float().reshape(1)
    if divides and not value.reciprocal().isfinite():
        raise ValueError(f"{leaf} is {value.item():g}, but the weight is divided by it")
    return value.reciprocal() if divides else value


def take_group_index(
    tensors: Tensors, leaf: str, shape_k: int, group_size: int | None, is_stated: bool
) -> dict[str, torch.Tensor]:
    """The standard `g_idx`, or nothing if the columns are in their natural order, which packs and runs better.

    `is_stated` says whether the config asks for act-order.
    """
    if not is_stated and leaf not in tensors:
        return {}
    index = take(tensors, leaf, (torch.int32, torch.int64), [shape_k])
    groups = count_groups(shape_k, group_size)
    low = int(index.min())
    high = int(index.max())
    if not is_stated and low == high and low in (-1, 0):  # some writers save the index as they initialized it
        return {}
    if low < 0 or high >= groups or (low == high and groups > 1):
        raise ValueError(f"{leaf} names groups {low} to {high}; the scales have groups 0 to {groups - 1}")
    natural = torch.arange(shape_k, device=index.device) // min(group_size or shape_k, shape_k)
    if (index == natural).all():
        return {}
    if not is_stated:
        warn(f"the config does not ask for act-order, but {leaf} reorders the groups; it is used")
    return {"g_idx": index.int()}


def check_integer_codes(config: Json) -> None:
    """AutoRound's `data_type` also reaches the configs that it writes for GPTQ and AWQ."""
    if not (name := option(config, "data_type", str, "int")).strip().lower().startswith("int"):
        raise ValueError(f"data_type {reprlib.repr(name)} is not supported; accepted: int")
