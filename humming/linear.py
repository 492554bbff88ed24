"""The linear layer: a thin owner of a LayerConfig and its packed tensors."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from humming import _ops, dtypes, standard, transform
from humming.config import LayerConfig, QuantConfig
from humming.dtypes import DataType
from humming.forward import linear
from humming.quantize import quantize
from humming.standard import Tensors

_BUFFERS = ("weight", "weight_scale", *standard.INPUT_KEYS)
_WEIGHT_KEYS = tuple(key for key in standard.KEYS if key != "bias")


def _named_dtype(activation: object, dtype: torch.dtype | None) -> torch.dtype | None:
    """The layer's 16-bit type, which `activation` may name too."""
    named = dtypes.activation_dtype(activation)
    if named and dtype not in (None, named):
        raise ValueError(
            f"activation={activation!r} with dtype={dtype} is not supported: 16-bit activations have the layer's "
            "type. The nearest supported is activation=None."
        )
    return named or dtype


class Linear(nn.Module):
    """y = x W^T + bias with a frozen, quantized W. Make one with `from_float`, `from_quantized` or `from_checkpoint`.

    Attributes:
        layer_config: the format, 16-bit type and shape.
        weight, weight_scale: the packed weight. Opaque; `state_dict()` and `dequantize()` read it.
        input_scale, input_zero_point: of static activations, or None.
        may_fall_back: on a move to a GPU that lacks its 8-bit activations, the layer changes to 16-bit ones.
        bias: a parameter that starts frozen, or None.
        plan: 0 lets the planner choose the GPU kernel; another plan's code forces it.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    bias: nn.Parameter | None

    def __init__(self, layer_config: LayerConfig, packed: Mapping[str, Tensor]) -> None:
        """Takes the result of `transform.repack`."""
        super().__init__()
        if not isinstance(layer_config, LayerConfig):
            raise TypeError(f"layer_config must be a LayerConfig, got {layer_config!r}; see Linear.from_float")
        self.layer_config = layer_config
        self.plan = 0
        self.may_fall_back = False
        for name in _BUFFERS:
            self.register_buffer(name, packed.get(name), persistent=False)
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
        tensors = quantize(weight, config, dtype)
        if input_scale is not None:
            tensors["input_scale"] = torch.as_tensor(input_scale, dtype=torch.float32)
        if input_zero_point is not None:
            tensors["input_zero_point"] = torch.as_tensor(input_zero_point)
        dtype = dtype or dtypes.default_dtype(weight.device, weight.dtype)
        n, k = weight.shape
        return cls(*transform.repack({**tensors, "bias": bias}, config, n, k, dtype))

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
        config, dtype = QuantConfig.parse(config), _named_dtype(activation, dtype)
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must be a dict with keys among {standard.KEYS}, got {type(tensors).__name__}")
        weight = standard.check_tensor("weight", tensors.get("weight"), [torch.int32]).to(device)
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [out_features, words], got {list(weight.shape)}")
        if in_features is None:
            g_idx = tensors.get("g_idx")
            in_features = g_idx.numel() if isinstance(g_idx, Tensor) else weight.shape[1] * 32 // config.weight.num_bits
        hints = (getattr(tensors.get(name), "dtype", None) for name in ("bias", "zero_point", "weight_scale"))
        dtype = dtype or dtypes.default_dtype(weight.device, *hints)
        tensors, config = transform.select_activation(tensors, config, in_features, weight.device, activation)
        layer = cls(*transform.repack({**tensors, "weight": weight}, config, len(weight), in_features, dtype))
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
        from humming.schema import read_linear  # only checkpoints need the readers and safetensors

        dtype = _named_dtype(activation, dtype)
        stored = read_linear(path, prefix)
        device = torch.get_default_device() if device is None else torch.device(device)
        dtype = dtype or dtypes.default_dtype(device, stored.dtype, stored.tensors["weight_scale"].dtype)
        try:
            return cls.from_quantized(stored.tensors, stored.config, stored.shape_k, dtype, device, activation)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, module {prefix}: {error}") from error

    @property
    def config(self) -> QuantConfig:
        return self.layer_config.quant

    @property
    def dtype(self) -> torch.dtype:
        return self.layer_config.dtype

    @property
    def in_features(self) -> int:
        return self.layer_config.shape_k

    @property
    def out_features(self) -> int:
        return self.layer_config.shape_n

    def forward(self, x: Tensor, out: Tensor | None = None, input_scale: Tensor | None = None) -> Tensor:
        """`x` has the layer's 16-bit type, or is the result of `quantize_input`, with its scales as `input_scale`."""
        # `self.weight` would reach these dicts only after a failed lookup and a call of Module.__getattr__.
        buffers: dict[str, Any] = self._buffers
        return linear(
            self.layer_config,
            x,
            buffers["weight"],
            buffers["weight_scale"],
            self._parameters["bias"],
            out,
            self.plan,
            buffers["input_scale"] if input_scale is None else input_scale,
            buffers["input_zero_point"],
        )

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The activations as the product takes them, and their float32 scales, for layers that share an input.

        A layer with 16-bit activations gives `x` and None.
        """
        if self.config.activation is None:
            return x, None
        return _ops.quantize_activations(x, self.layer_config.format_code, self.input_scale, self.input_zero_point)

    def dequantize(self) -> Tensor:
        """The weight as float32 [N, K], read back from the packed form. A rotated weight stays rotated."""
        code = self.layer_config.format_code
        return _ops.dequantize(self.weight, self.weight_scale, code, self.out_features, self.in_features)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"format={self.config}, dtype={self.dtype}"
        )
        return text + ", act_order=True" * self.layer_config.reordered + f", plan={self.plan}" * bool(self.plan)

    # ---- Moving, casting, saving and loading. Whatever leaves the process holds standard tensors. ----

    def _unpack(self) -> Tensors:
        return transform.unpack(self.layer_config, self._buffers)

    def _repack(
        self, tensors: Mapping[str, Tensor | None], dtype: torch.dtype, device: torch.device
    ) -> tuple[LayerConfig, Tensors]:
        """Packs where the tensors are, for a layer that will run on `device`."""
        activation, k = "auto" if self.may_fall_back else "config", self.in_features
        tensors, config = transform.select_activation(tensors, self.config, k, device, activation)
        return transform.repack(tensors, config, self.out_features, k, dtype, self.layer_config.folded)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """Repacks for the other 16-bit type, or to fall back. Casts to any further type keep the layer's own."""
        target = fn(self.weight.new_empty(0, dtype=self.dtype))
        dtype = target.dtype if target.dtype in dtypes.ACTIVATION_DTYPES else self.dtype
        if self.weight.is_meta or not self.may_fall_back:
            transform.check_device(self.config, target.device)
        if self.weight.is_meta:
            self.layer_config = replace(self.layer_config, dtype=dtype)
        elif dtype != self.dtype or not transform.can_run(self.config, target.device):
            self.layer_config, packed = self._repack({**self._unpack(), "bias": self.bias}, dtype, target.device)
            self._buffers.update({name: packed.get(name) for name in _BUFFERS})

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.is_floating_point() and tensor is not self.input_scale else tensor.dtype
            result = fn(tensor)
            return result if result.dtype == wanted else tensor.to(result.device, wanted)

        super()._apply(convert, recurse)
        transform.wait_for_writes(self.weight)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._unpack().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        others = dict(state_dict)
        tensors = {name: others.pop(prefix + name) for name in _WEIGHT_KEYS if prefix + name in others}
        if not tensors:
            missing_keys.extend(prefix + name for name in self._unpack())
        else:
            try:
                bias = None if self.bias is None else others.get(prefix + "bias")
                self._load({**tensors, "bias": bias}, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}weight: {error}")
                return
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, tensors: dict[str, Any], assign: bool) -> None:
        """Replaces the weight, or raises and changes nothing. Unless assigning, a captured graph sees the new one."""
        weight = standard.check_tensor("weight", tensors.get("weight"), [torch.int32])
        weight = weight if assign else weight.to(self.weight)
        new, packed = self._repack({**tensors, "weight": weight}, self.dtype, weight.device)
        if assign:
            self._buffers.update({name: packed.get(name) for name in _BUFFERS})
        else:
            # Packed scales have one type whatever the source's was, except for groups under 8-bit activations.
            keeps_type = new.quant.activation and new.quant.group_size
            same_kernel = replace(new, scale_dtype=(new if keeps_type else self.layer_config).scale_dtype).format_code
            if same_kernel != self.layer_config.format_code or packed["weight"].shape != self.weight.shape:
                raise ValueError(
                    f"these tensors need {new}, but the layer has {self.layer_config}; "
                    "pass assign=True, or make a new layer with Linear.from_quantized"
                )
            for name in packed.keys() & _BUFFERS:
                self.get_buffer(name).copy_(packed[name])
            transform.wait_for_writes(self.weight)
        self.layer_config = new

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.weight.is_meta:
            return state
        return {**state, "_buffers": {**self._buffers, **dict.fromkeys(_BUFFERS)}, "standard_tensors": self._unpack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("standard_tensors", None)
        super().__setstate__(state)
        if tensors is not None:
            self._load(tensors, assign=True)
