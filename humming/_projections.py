"""What `MoE` and `MLP` share. Both have two packed projections, named w13 and w2, with a function between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from humming import dtypes, standard
from humming._functional import packing
from humming._module import TAKEN, Layer, PackedModule, named_dtype, static_tensors, stored_dtype
from humming.activation import Activation
from humming.config import LayerConfig, QuantConfig
from humming.dtypes import DataType
from humming.standard import Tensors

Packed = tuple[LayerConfig, Tensors]
Self = TypeVar("Self", bound="TwoProjections")


@dataclass(frozen=True, init=False)
class MoEConfig:
    """Describes an MoE layer, all but its sizes.

    Args:
        w13: the format of the gate and up projections.
        w2: that of the down projection. None: the same.
        activation: the function between them, or its name.
        weight_on_input: router weights multiply an expert's input, not its output.
    """

    w13: QuantConfig
    w2: QuantConfig
    activation: Activation
    weight_on_input: bool

    def __init__(
        self,
        w13: QuantConfig | str,
        w2: QuantConfig | str | None = None,
        activation: Activation | str = "silu",
        weight_on_input: bool = False,
    ) -> None:
        if not isinstance(weight_on_input, bool):
            raise TypeError(f"weight_on_input must be True or False, got {weight_on_input!r}")
        vars(self).update(
            w13=QuantConfig.parse(w13),
            w2=QuantConfig.parse(w13 if w2 is None else w2),
            activation=Activation.parse(activation),
            weight_on_input=weight_on_input,
        )


@contextmanager
def naming(projection: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{projection}: {error}") from None


def _split_projections(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Sorts keys such as "w13.weight" by their projection."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict with keys such as 'w13.weight', got {type(tensors).__name__}")
    parts: dict[str, dict[str, Any]] = {"w13": {}, "w2": {}}
    for key, tensor in tensors.items():
        projection, _, name = str(key).partition(".")
        if projection not in parts:
            raise ValueError(f"tensors has the unknown key {key!r}; keys start with 'w13.' or 'w2.'")
        parts[projection][name] = tensor
    return parts


class BaseProjection(PackedModule):
    bias: Tensor | None

    def extra_repr(self) -> str:
        config = self.layer_config
        text = f"{config.shape_n} x {config.shape_k}, bias={self.bias is not None}, format={config.quant}"
        return text + ", act_order=True" * config.reordered


class TwoProjections(Layer):
    """A subclass says how one projection is quantized and packed."""

    _HAS_EXPERTS: ClassVar[bool]  # If so, weights and biases have a leading dimension E.
    _quantize_projection: ClassVar[Callable[..., Packed]]  # It takes the arguments of `quantize_experts`.
    _repack_projection: ClassVar[Callable[..., Packed]]  # It takes the arguments of `repack_experts`.
    w13: BaseProjection
    w2: BaseProjection

    @classmethod
    def from_float(
        cls: type[Self],
        w13: Tensor,
        w2: Tensor,
        config: MoEConfig | QuantConfig | str,
        activation: Activation | str | None = None,
        *,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
        input_scale: Sequence[Tensor | float | None] = (None, None),
        input_zero_point: Sequence[Tensor | int | None] = (None, None),
    ) -> Self:
        """Quantizes `w13` [2I, H], or [I, H] if not gated, and `w2` [H, I], keeping their device and type.

        The weights and biases of an `MoE` have a leading dimension E.

        Args:
            activation: replaces that of `config`, which for a plain format is gated SiLU.
            interleaved: rows of `w13` and `w13_bias` are gate and up in turn, instead of all gate rows first.
            input_scale, input_zero_point: for static activations, of the inputs of `w13` and of `w2`.
        """
        config = cls._read_config(config)
        if activation is not None:
            config = replace(config, activation=Activation.parse(activation))
        for name, pair in (("input_scale", input_scale), ("input_zero_point", input_zero_point)):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair, for the inputs of w13 and of w2, got {pair!r}")
        w13_static, w2_static = map(static_tensors, input_scale, input_zero_point)
        gated = config.activation.gated
        w13 = standard.check_tensor("w13", w13, standard.PLAIN_FLOATS)
        w2 = standard.check_tensor("w2", w2, standard.PLAIN_FLOATS)
        cls._check_sizes(list(w13.shape), list(w2.shape), gated)
        if w13.device != w2.device:
            raise ValueError(f"w13 and w2 must be on one device, got {w13.device} and {w2.device}")

        dtype = dtype or dtypes.default_dtype(w13.device, w13.dtype, w2.dtype)
        with naming("w13"):
            up = cls._quantize_projection(w13, config.w13, dtype, gated, interleaved, bias=w13_bias, **w13_static)
        with naming("w2"):
            down = cls._quantize_projection(w2, config.w2, dtype, False, False, bias=w2_bias, **w2_static)
        return cls._from_packed(up, down, config)

    @classmethod
    def from_quantized(
        cls: type[Self],
        tensors: Mapping[str, Tensor | None],
        config: MoEConfig | QuantConfig | str,
        *,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "config",
    ) -> Self:
        """Packs standard tensors, named as in `state_dict()`: "w13.weight", "w2.bias" and so on.

        Those of an `MoE` have a leading dimension E.

        Args:
            interleaved: as in `from_float`.
            dtype: defaults to the 16-bit type of the biases, zero points or scales, in that order, else to bfloat16.
            device: defaults to that of "w13.weight". Experts move there a few at a time.
            activation: the number type of activations, as in `Linear.from_quantized`. Their function is in `config`,
                and is gated SiLU for a plain format.
        """
        config = cls._read_config(config)
        dtype = named_dtype(activation, dtype)
        parts = _split_projections(tensors)
        w13, w2 = (standard.check_tensor(f"{name}.weight", parts[name].get("weight"), [torch.int32]) for name in parts)
        if not w13.dim() == w2.dim() == 2 + cls._HAS_EXPERTS or w13.shape[:-2] != w2.shape[:-2]:
            expected = "[experts, rows, words] for the same experts" if cls._HAS_EXPERTS else "[rows, words]"
            raise ValueError(f"w13.weight and w2.weight must be {expected}, got {list(w13.shape)} and {list(w2.shape)}")

        gated = config.activation.gated
        device = w13.device if device is None else torch.device(device)
        dtype = dtype or stored_dtype(device, *parts.values())
        hidden, intermediate = w2.shape[-2], w13.shape[-2] >> gated
        with naming("w13"):
            chosen = packing.select_activation(parts["w13"], config.w13, hidden, device, activation)
            up = cls._repack_projection(*chosen, hidden, dtype, device, gated, interleaved)
        with naming("w2"):
            chosen = packing.select_activation(parts["w2"], config.w2, intermediate, device, activation)
            down = cls._repack_projection(*chosen, intermediate, dtype, device, False, False)
        layer = cls._from_packed(up, down, config)
        layer.w13.may_fall_back = layer.w2.may_fall_back = activation == "auto"
        return layer

    @classmethod
    def _read_config(cls, config: MoEConfig | QuantConfig | str) -> MoEConfig:
        config = config if isinstance(config, MoEConfig) else MoEConfig(config)
        if config.weight_on_input and not cls._HAS_EXPERTS:
            raise ValueError("an MLP has no router, so its config must have weight_on_input=False")
        return config

    @classmethod
    def _check_sizes(cls, w13: list[int], w2: list[int], gated: bool) -> None:
        if len(w2) != 2 + cls._HAS_EXPERTS or w13 != [*w2[:-2], w2[-1] << gated, w2[-2]]:
            experts = "E, " if cls._HAS_EXPERTS else ""
            rows, kind = ("2I", "a gated") if gated else ("I", "an ungated")
            raise ValueError(
                f"w13 and w2 must have shapes [{experts}{rows}, H] and [{experts}H, I] for {kind} activation, "
                f"got {w13} and {w2}"
            )

    @classmethod
    def _from_packed(cls: type[Self], w13: Any, w2: Any, config: MoEConfig) -> Self:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return self.w2.dtype

    @property
    def hidden_size(self) -> int:
        return self.w2.layer_config.shape_n

    @property
    def intermediate_size(self) -> int:
        return self.w2.layer_config.shape_k

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads both projections or neither. Torch visits them afterwards, and loads their parameters."""
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        staged = []
        for name in ("w13", "w2"):
            projection: Any = self._modules[name]
            try:
                staged.append(projection._stage_state(state_dict, f"{prefix}{name}.", local_metadata, missing_keys))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}{name}.weight: {error}")
            state_dict[f"{prefix}{name}.{TAKEN}"] = True
        if len(staged) == 2:
            for put_in_place in staged:
                put_in_place()
            return
        for name, bias in self.named_parameters():
            state_dict[prefix + name] = bias
