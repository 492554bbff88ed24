"""The feed-forward layer: two packed weights, with the activation function in the first product's epilogue."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from humming import _ops
from humming._autocast import narrowed
from humming._functional import packing
from humming._functional.fused import fused_linear
from humming._module import PlanSwitches, from_stored, named_dtype
from humming._projections import BaseProjection, MoEConfig, Packed, TwoProjections
from humming.activation import Activation
from humming.config import LayerConfig, QuantConfig
from humming.dtypes import DataType
from humming.experts import ExpertsConfig, gate_rows_first, interleave_rows, quantize_gated, repack_gated, unpack_gated
from humming.quantize import quantize
from humming.standard import Tensors


def _is_gated(layer_config: LayerConfig) -> bool:
    return isinstance(layer_config, ExpertsConfig) and layer_config.gated


def _quantize(
    weight: Tensor, config: QuantConfig, dtype: torch.dtype, gated: bool, interleaved: bool, **others: Tensor | None
) -> Packed:
    if gated:
        return quantize_gated(weight, config, dtype, interleaved, others)
    tensors = {**quantize(weight, config, dtype), **others}
    return _repack(tensors, config, weight.shape[1], dtype, weight.device, gated, interleaved)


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


class Projection(BaseProjection):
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
            bias = interleave_rows(bias) if _is_gated(self.layer_config) else bias
        input_scale = buffers["input_scale"] if input_scale is None else input_scale
        weight, scale, zero_point = buffers["weight"], buffers["weight_scale"], buffers["input_zero_point"]
        return fused_linear(self.layer_config, x, weight, scale, bias, out, plan, input_scale, zero_point, **fused)

    def dequantize(self) -> Tensor:
        config = self.layer_config
        values = _ops.dequantize(self.weight, self.weight_scale, config.format_code, config.shape_n, config.shape_k)
        return gate_rows_first(values) if _is_gated(config) else values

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

    _HAS_EXPERTS = False
    _quantize_projection = staticmethod(_quantize)
    _repack_projection = staticmethod(_repack)
    w13: Projection
    w2: Projection

    def __init__(self, w13: Packed, w2: Packed, activation: Activation | str = "silu") -> None:
        """Takes two results of `transform.repack`, or for a gated w13 one of `experts.repack_gated`."""
        super().__init__()
        if not all(isinstance(pair, tuple) and isinstance(pair[0], LayerConfig) for pair in (w13, w2)):
            raise TypeError("w13 and w2 must be packed weights with their configs; see MLP.from_float")
        up = w13[0]
        down = w2[0]
        self.activation = Activation.parse(activation)
        gated = self.activation.gated
        self._check_sizes([up.shape_n, up.shape_k], [down.shape_n, down.shape_k], gated)
        if (_is_gated(up), _is_gated(down), up.dtype) != (gated, False, down.dtype):
            raise ValueError(f"w13 must have gated={gated} and w2 gated=False, with one dtype; got {up} and {down}")
        self.w13, self.w2 = Projection(*w13), Projection(*w2)
        self.plan = self._invariant_plan = self._fast_plan = 0

    @classmethod
    def _from_packed(cls, w13: Packed, w2: Packed, config: MoEConfig) -> "MLP":
        return cls(w13, w2, config.activation)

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

        dtype = named_dtype(activation, dtype)
        stored = read_mlp(path, prefix)
        config = MoEConfig(stored.w13.config, stored.w2.config, stored.activation)
        build = partial(cls.from_quantized, stored.tensors, config)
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
