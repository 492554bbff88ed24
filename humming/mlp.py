"""The feed-forward layer: two packed weights, with the activation function in the first product's epilogue."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from humming import _ops, dtypes, standard
from humming._autocast import narrowed
from humming._functional import packing
from humming._functional.fused import fused_linear
from humming._module import PackedModule, PlanSwitches, from_stored, named_dtype
from humming._projections import TwoProjections, naming, split_projections, static_tensors
from humming.activation import Activation
from humming.config import LayerConfig, QuantConfig
from humming.dtypes import DataType
from humming.experts import ExpertsConfig, quantize_gated, repack_gated, unpack_gated
from humming.moe import MoEConfig, _as_config
from humming.quantize import quantize
from humming.standard import Tensors

Packed = tuple[LayerConfig, Tensors]


def _is_gated(layer_config: LayerConfig) -> bool:
    return isinstance(layer_config, ExpertsConfig) and layer_config.gated


def _read_config(config: MoEConfig | QuantConfig | str) -> MoEConfig:
    if (config := _as_config(config)).weight_on_input:
        raise ValueError("an MLP has no router, so its config must have weight_on_input=False")
    return config


def _check_sizes(w13: list[int], w2: list[int], gated: bool) -> None:
    if len(w2) != 2 or w13 != [w2[1] << gated, w2[0]]:
        expected = "[2I, H] and [H, I] for a gated" if gated else "[I, H] and [H, I] for an ungated"
        raise ValueError(f"w13 and w2 must have shapes {expected} activation, got {w13} and {w2}")


def _repack(
    tensors: Mapping[str, Any],
    config: QuantConfig,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    gated: bool = False,
    interleaved: bool = False,
    fold: bool = True,
) -> Packed:
    if gated:
        return repack_gated(tensors, config, k, dtype, device, interleaved, fold)
    if interleaved:
        raise ValueError("interleaved=True needs gate and up rows, but the activation is not gated")
    weight = tensors["weight"].to(device)
    return packing.repack({**tensors, "weight": weight}, config, len(weight), k, dtype, fold)


class Projection(PackedModule):
    """One of an MLP's two weights. Its `state_dict()` and its `bias` have all gate rows first."""

    bias: nn.Parameter | None

    def __init__(self, layer_config: LayerConfig, packed: Mapping[str, Tensor]) -> None:
        super().__init__(layer_config, packed)
        self.register_parameter("bias", nn.Parameter(packed["bias"], requires_grad=False) if "bias" in packed else None)

    def multiply(self, x: Tensor, out: Tensor | None, plan: int, input_scale: Tensor | None, **fused: Any) -> Tensor:
        """Calls `fused_linear`, which gets the keywords."""
        buffers: dict[str, Any] = self._buffers
        bias: Tensor | None = self._parameters["bias"]
        if bias is not None:
            bias = narrowed(bias, self.dtype, out) if bias.dtype is torch.float32 else bias
            bias = bias.view(2, -1).T.flatten() if _is_gated(self.layer_config) else bias
        input_scale = buffers["input_scale"] if input_scale is None else input_scale
        weight, scale, zero_point = buffers["weight"], buffers["weight_scale"], buffers["input_zero_point"]
        return fused_linear(self.layer_config, x, weight, scale, bias, out, plan, input_scale, zero_point, **fused)

    def dequantize(self) -> Tensor:
        config = self.layer_config
        values = _ops.dequantize(self.weight, self.weight_scale, config.format_code, config.shape_n, config.shape_k)
        return torch.cat([values[0::2], values[1::2]]) if _is_gated(config) else values

    def extra_repr(self) -> str:
        config = self.layer_config
        text = f"{config.shape_n} x {config.shape_k}, bias={self.bias is not None}, format={config.quant}"
        return text + ", act_order=True" * config.reordered

    def _unpack(self) -> Tensors:
        if isinstance(self.layer_config, ExpertsConfig):
            return unpack_gated(self.layer_config, self._buffers)
        return packing.unpack(self.layer_config, self._buffers)

    def _pack(
        self, tensors: Mapping[str, Any], config: QuantConfig, dtype: torch.dtype, device: torch.device
    ) -> Packed:
        old = self.layer_config
        if (shape := list(tensors["weight"].shape))[:-1] != [old.shape_n]:
            raise ValueError(f"weight must have shape [{old.shape_n}, words], got {shape}")
        return _repack(tensors, config, old.shape_k, dtype, device, _is_gated(old), fold=old.folded)


class MLP(PlanSwitches, TwoProjections):
    """y = w2 f(w13 x + bias13) + bias2, with frozen, quantized weights. Make one with one of the `from_` methods.

    Attributes:
        w13, w2: the packed projections. Opaque, but for their `bias`; `state_dict()` and `dequantize()` read them.
        activation: the function f.
        plan: 0 lets the planner choose the GPU kernels; another plan's code forces them.
    """

    w2: Projection

    def __init__(self, w13: Packed, w2: Packed, activation: Activation | str = "silu") -> None:
        """Takes two results of `transform.repack`, or for a gated w13 one of `experts.repack_gated`."""
        super().__init__()
        if not all(isinstance(pair, tuple) and isinstance(pair[0], LayerConfig) for pair in (w13, w2)):
            raise TypeError("w13 and w2 must be packed weights with their configs; see MLP.from_float")
        up, down, self.activation = w13[0], w2[0], Activation.parse(activation)
        gated = self.activation.gated
        _check_sizes([up.shape_n, up.shape_k], [down.shape_n, down.shape_k], gated)
        if (_is_gated(up), _is_gated(down), up.dtype) != (gated, False, down.dtype):
            raise ValueError(f"w13 must have gated={gated} and w2 gated=False, with one dtype; got {up} and {down}")
        self.w13, self.w2 = Projection(*w13), Projection(*w2)
        self.plan = self._invariant_plan = self._fast_plan = 0

    @classmethod
    def from_float(
        cls,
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
    ) -> "MLP":
        """Quantizes `w13` [2I, H], or [I, H] if not gated, and `w2` [H, I]. The rest is as in `MoE.from_float`."""
        config = _read_config(config)
        config = config if activation is None else replace(config, activation=Activation.parse(activation))
        first, second = (static_tensors(index, input_scale, input_zero_point) for index in (0, 1))
        gated, accepted = config.activation.gated, (*standard.WIDE_FLOATS, torch.float64)
        w13, w2 = standard.check_tensor("w13", w13, accepted), standard.check_tensor("w2", w2, accepted)
        _check_sizes(list(w13.shape), list(w2.shape), gated)
        if w13.device != w2.device:
            raise ValueError(f"w13 and w2 must be on one device, got {w13.device} and {w2.device}")
        dtype = dtype or dtypes.default_dtype(w13.device, w13.dtype, w2.dtype)
        hidden, intermediate = w2.shape
        with naming("w13"):
            if gated:
                up: Packed = quantize_gated(w13, config.w13, dtype, interleaved, w13_bias, first)
            else:
                tensors = {**quantize(w13, config.w13, dtype), **first, "bias": w13_bias}
                up = _repack(tensors, config.w13, hidden, dtype, w13.device, interleaved=interleaved)
        with naming("w2"):
            tensors = {**quantize(w2, config.w2, dtype), **second, "bias": w2_bias}
            down = _repack(tensors, config.w2, intermediate, dtype, w2.device)
        return cls(up, down, config.activation)

    @classmethod
    def from_quantized(
        cls,
        tensors: Mapping[str, Tensor | None],
        config: MoEConfig | QuantConfig | str,
        *,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "config",
    ) -> "MLP":
        """Packs standard tensors, named as in `state_dict()`. The rest is as in `MoE.from_quantized`.

        `activation` is the number type of activations. Their function is in `config`, and is gated SiLU for a format.
        """
        config, dtype = _read_config(config), named_dtype(activation, dtype)
        parts = split_projections(tensors)
        w13, w2 = (standard.check_tensor(f"{name}.weight", parts[name].get("weight"), [torch.int32]) for name in parts)
        if w13.dim() != 2 or w2.dim() != 2:
            raise ValueError(
                f"w13.weight and w2.weight must be [rows, words], got {list(w13.shape)} and {list(w2.shape)}"
            )

        gated = config.activation.gated
        device = w13.device if device is None else torch.device(device)
        hints = (part.get(name) for name in ("bias", "zero_point", "weight_scale") for part in parts.values())
        dtype = dtype or dtypes.default_dtype(device, *(getattr(hint, "dtype", None) for hint in hints))
        hidden, intermediate = len(w2), len(w13) >> gated
        with naming("w13"):
            chosen = packing.select_activation(parts["w13"], config.w13, hidden, device, activation)
            up = _repack(*chosen, hidden, dtype, device, gated, interleaved)
        with naming("w2"):
            chosen = packing.select_activation(parts["w2"], config.w2, intermediate, device, activation)
            down = _repack(*chosen, intermediate, dtype, device)
        layer = cls(up, down, config.activation)
        layer.w13.may_fall_back = layer.w2.may_fall_back = activation == "auto"
        return layer

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "auto",
    ) -> "MLP":
        """Loads the projections under `prefix`, such as "model.layers.0.mlp", from the model folder `path`.

        Their function is the one in config.json. The other arguments are as in `Linear.from_checkpoint`.
        """
        from humming.checkpoint.mlp import read_mlp  # only checkpoints need the readers and safetensors

        dtype, stored = named_dtype(activation, dtype), read_mlp(path, prefix)
        build = partial(
            cls.from_quantized, stored.tensors, MoEConfig(stored.w13.config, stored.w2.config, stored.activation)
        )
        return from_stored(build, stored.w2, path, prefix, dtype, device, activation)

    @property
    def config(self) -> MoEConfig:
        return MoEConfig(self.w13.config, self.w2.config, self.activation)

    @property
    def _products(self) -> tuple[LayerConfig, ...]:
        return self.w13.layer_config, self.w2.layer_config

    def forward(
        self,
        x: Tensor,
        out: Tensor | None = None,
        input_scale: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Computes residual + mlp(rms_norm(x) * norm_weight), as `Linear` does. `out` may be `residual`, or `x`."""
        # Attributes would reach these dicts only after a failed lookup and a call of Module.__getattr__.
        modules: dict[str, Any] = self._modules
        plan = self.plan | self._invariant_plan | self._fast_plan
        hidden = modules["w13"].multiply(
            x, None, plan, input_scale, norm_weight=norm_weight, norm_eps=norm_eps, function=self.activation.arguments
        )
        if out is not None and hidden.dtype is not (dtype := modules["w2"].layer_config.dtype):
            hidden = hidden.to(dtype)  # Autocast has changed it, and does not apply to a call with `out`.
        return modules["w2"].multiply(hidden, out, plan, None, residual=residual)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """`w13`, with all gate rows first, and `w2` as float32, read back from the packed form."""
        return self.w13.dequantize(), self.w2.dequantize()

    def extra_repr(self) -> str:
        return f"activation={self.activation}, dtype={self.dtype}" + self._switches_repr()
