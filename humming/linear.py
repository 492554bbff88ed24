"""The linear layer: a thin owner of a LayerConfig and its packed tensors."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from humming import _ops, dtypes, standard
from humming._autocast import narrowed
from humming._functional import packing
from humming._functional.dense import linear
from humming._functional.fused import fused_linear
from humming._module import PackedModule, PlanSwitches, from_stored, named_dtype, static_tensors, stored_dtype
from humming.config import LayerConfig, QuantConfig
from humming.dtypes import DataType
from humming.quantize import quantize
from humming.standard import Tensors
from humming.standard.marlin import WeightType, scalar_types, to_standard


class Linear(PlanSwitches, PackedModule):
    """y = x W^T + bias with a frozen, quantized W. Make one with one of the `from_` methods.

    Attributes:
        layer_config: the format, 16-bit type and shape.
        weight, weight_scale: the packed weight. Opaque; `state_dict()` and `dequantize()` read it.
        input_scale, input_zero_point: of static activations, or None.
        may_fall_back: on a move to a GPU that lacks its 8-bit activations, the layer changes to 16-bit ones.
        bias: a parameter that starts frozen, or None.
        plan: 0 lets the planner choose the GPU kernel; another plan's code forces it.
    """

    bias: nn.Parameter | None

    def __init__(self, layer_config: LayerConfig, packed: Mapping[str, Tensor]) -> None:
        """Takes the result of `transform.repack`."""
        if not isinstance(layer_config, LayerConfig):
            raise TypeError(f"layer_config must be a LayerConfig, got {layer_config!r}; see Linear.from_float")
        super().__init__(layer_config, packed)
        self.plan = self._invariant_plan = 0
        self.register_parameter("bias", nn.Parameter(packed["bias"], requires_grad=False) if "bias" in packed else None)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        config: QuantConfig | str,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        *,
        input_scale: Tensor | float | None = None,
        input_zero_point: Tensor | int | None = None,
    ) -> "Linear":
        """Quantizes `weight` [N, K], keeping its device and its 16-bit type. Wider weights give a bfloat16 layer.

        Static activations need `input_scale`, and `input_zero_point` if the config has one.
        """
        tensors = quantize(weight, config, dtype) | static_tensors(input_scale, input_zero_point)
        dtype = dtype or dtypes.default_dtype(weight.device, weight.dtype)
        n, k = weight.shape
        return cls(*packing.repack({**tensors, "bias": bias}, config, n, k, dtype))

    @classmethod
    def from_quantized(
        cls,
        tensors: Mapping[str, Tensor | None],
        config: QuantConfig | str,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "config",
    ) -> "Linear":
        """Packs standard tensors, such as a `state_dict()`.

        Args:
            in_features: needed only if a row's codes leave room in its last word and there is no `g_idx`.
            dtype: defaults to the 16-bit type of the bias, zero points or scales, in that order, else to bfloat16.
            device: defaults to that of `tensors["weight"]`.
            activation: "config" for exactly the config's activations, or as in `from_checkpoint`.
        """
        config = QuantConfig.parse(config)
        dtype = named_dtype(activation, dtype)
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must be a dict with keys among {standard.KEYS}, got {type(tensors).__name__}")
        weight = standard.check_tensor("weight", tensors.get("weight"), [torch.int32]).to(device)
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [out_features, words], got {list(weight.shape)}")
        if in_features is None:
            g_idx = tensors.get("g_idx")
            in_features = g_idx.numel() if isinstance(g_idx, Tensor) else weight.shape[1] * 32 // config.weight.num_bits
        dtype = dtype or stored_dtype(weight.device, tensors)
        tensors, config = packing.select_activation(tensors, config, in_features, weight.device, activation)
        layer = cls(*packing.repack({**tensors, "weight": weight}, config, len(weight), in_features, dtype))
        layer.may_fall_back = activation == "auto"
        return layer

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "auto",
    ) -> "Linear":
        """Loads the module named `prefix` from the model folder `path`.

        Args:
            dtype: defaults to the model's 16-bit type.
            device: defaults to torch's default device.
            activation: "auto" for the checkpoint's where this device and format allow them, and else 16 bits; None
                for 16 bits; or a type, which is an error if it cannot be used. `config` shows what runs.
        """
        from humming.checkpoint import read_linear  # only checkpoints need the readers and safetensors

        dtype = named_dtype(activation, dtype)
        stored = read_linear(path, prefix)
        build = partial(cls.from_quantized, stored.tensors, stored.config, stored.shape_k)
        return from_stored(build, stored, path, prefix, dtype, device, activation)

    @classmethod
    def from_marlin(
        cls,
        b_q_weight: Tensor,
        b_scales: Tensor,
        b_q_type: WeightType = scalar_types.uint4b8,
        *,
        b_zeros: Tensor | None = None,
        b_bias: Tensor | None = None,
        global_scale: Tensor | None = None,
        g_idx: Tensor | None = None,
        perm: Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> "Linear":
        """Converts the tensors of a Marlin call, all in Marlin's order. The layer shares no memory with them.

        Args:
            dtype: defaults to the 16-bit type of the scales or bias. NVFP4's `global_scale` depends on the type that
                it was prepared for, so there it must be that one.
            device: defaults to that of `b_q_weight`.
        """
        config, tensors, dtype = to_standard(
            b_q_weight, b_scales, b_q_type, b_zeros, b_bias, global_scale, g_idx, perm, dtype
        )
        return cls.from_quantized(tensors, config, dtype=dtype, device=device)

    @property
    def in_features(self) -> int:
        return self.layer_config.shape_k

    @property
    def out_features(self) -> int:
        return self.layer_config.shape_n

    @property
    def _products(self) -> tuple[LayerConfig, ...]:
        return (self.layer_config,)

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
        """Computes residual + linear(rms_norm(x) * norm_weight). Without `norm_weight` there is no norm.

        `x` has the layer's 16-bit type. Without a norm it may be the result of `quantize_input`, with its scales as
        `input_scale`. `out` may be `residual`.
        """
        # `self.weight` would reach these dicts only after a failed lookup and a call of Module.__getattr__.
        buffers: dict[str, Any] = self._buffers
        bias = self._parameters["bias"]
        if bias is not None and bias.dtype is torch.float32:  # as in a float32 model
            bias = narrowed(bias, self.dtype, out)  # type: ignore[assignment]
        config, weight, weight_scale = self.layer_config, buffers["weight"], buffers["weight_scale"]
        plan = self.plan | self._invariant_plan | self._fast_plan
        scale = buffers["input_scale"] if input_scale is None else input_scale
        zero = buffers["input_zero_point"]
        if norm_weight is None and residual is None:
            return linear(config, x, weight, weight_scale, bias, out, plan, scale, zero)
        return fused_linear(
            config, x, weight, weight_scale, bias, out, plan, scale, zero, norm_weight, norm_eps, residual
        )

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The activations as the product takes them, and their float32 scales, for layers that share an input.

        A layer with 16-bit activations gives `x` and None. 4-bit activations are uint8 rows that hold their codes and
        group scales, so MXFP4 has None beside them too.
        """
        if self.config.activation is None:
            return x, None
        code = self.layer_config.format_code
        values, scales = _ops.quantize_activations(x, code, self.input_scale, self.input_zero_point)
        return values, None if self.config.fp4_activation == "mxfp4" else scales

    def dequantize(self) -> Tensor:
        """The weight as float32 [N, K], read back from the packed form. A rotated weight stays rotated."""
        code = self.layer_config.format_code
        return _ops.dequantize(self._packed("weight"), self.weight_scale, code, self.out_features, self.in_features)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"format={self.config}, dtype={self.dtype}"
        )
        return text + ", act_order=True" * self.layer_config.reordered + self._switches_repr()

    def _unpack(self) -> Tensors:
        return packing.unpack(self.layer_config, self._buffers)

    def _pack(
        self, tensors: Mapping[str, Any], config: QuantConfig, dtype: torch.dtype, device: torch.device
    ) -> tuple[LayerConfig, Tensors]:
        tensors = {**tensors, "weight": tensors["weight"].to(device)}
        return packing.repack(tensors, config, self.out_features, self.in_features, dtype, self.layer_config.folded)
