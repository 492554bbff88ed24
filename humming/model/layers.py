"""The linear layers of a model: which ones can be replaced, and the layer that takes their place."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from humming import linear
from humming.config import QuantConfig
from humming.hadamard import rotate
from humming.standard import WIDE_FLOATS

# Routers are small, and a small error in one sends a token to another expert.
ROUTER = re.compile(r"(^|\.)(router|shared_expert_gate)(\.|$)|\.gate(\.|$)")
# The methods that compute x W^T + bias and nothing else. The last holds W as [K, N].
PLAIN_FORWARDS = ("Linear.forward", "FalconLinear.forward", "Conv1D.forward")


def is_linear(name: str, module: nn.Module) -> bool:
    """Whether a quantized layer can stand in for this module."""
    forward = type(module).forward
    return (
        getattr(forward, "__qualname__", None) in PLAIN_FORWARDS
        and forward.__module__.startswith(("torch.", "transformers."))
        and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)  # attention never calls it
        and {name for name, _ in module.named_parameters()} - {"bias"} == {"weight"}
        and not ROUTER.search(name)
    )


def as_rows(module: nn.Module, weight: Tensor) -> Tensor:
    """A linear layer's weight as [N, K]."""
    return weight if isinstance(module, nn.Linear) else weight.t()


class Linear(linear.Linear):
    """A `humming.Linear` for code that was written around a float layer.

    Such code casts its input to `weight.dtype`, passes float32, or multiplies by `weight` itself.
    """

    float_dtype: torch.dtype
    is_transposed: bool
    runs_on: torch.device | None = None  # set if the packed weight is kept elsewhere

    @staticmethod
    def replacing(module: Any, layer: Any) -> "Linear":
        """Makes `layer`, a `humming.Linear`, one of these, with the type and orientation of `module`'s weight."""
        layer.__class__, layer._buffers = Linear, _Buffers(layer._buffers)
        layer.is_transposed = not isinstance(module, nn.Linear)
        layer._set_float_dtype(module.weight.dtype)
        return layer.train(module.training)

    def _set_float_dtype(self, dtype: torch.dtype) -> None:
        """A model's code may take its own type from a bias."""
        self.float_dtype = dtype
        if self.bias is not None and dtype is torch.float32:
            self.bias.data = self.bias.data.float()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():  # the compiler removes a product of which only the type is used
            return self.float_weight()
        return FloatWeight(self, self.runs_on or self._packed("weight").device)

    def float_weight(self) -> Tensor:
        weight = self.dequantize()
        if size := self.config.hadamard_block_size:
            weight = rotate(weight, size)
        return (weight.t() if self.is_transposed else weight).to(self.float_dtype).contiguous()

    def forward(self, x: Tensor, out: Tensor | None = None, input_scale: Tensor | None = None, **fused: Any) -> Tensor:
        if out is None and (dtype := getattr(x, "dtype", None)) is not self.layer_config.dtype and dtype in WIDE_FLOATS:
            return super().forward(x.to(self.dtype), None, input_scale, **fused).to(dtype)
        return super().forward(x, out, input_scale, **fused)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        super()._apply(fn, recurse)
        if not self._packed("weight").is_meta:
            self._set_float_dtype(fn(self._packed("weight").new_empty(0, dtype=self.float_dtype)).dtype)
        return self


class FloatWeight(Tensor):
    """Has the shape, type and device of a layer's float weight. Only an operation on it decodes the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layer: Linear

    def __new__(cls, layer: Linear, device: torch.device) -> "FloatWeight":
        shape = (layer.out_features, layer.in_features)[:: -1 if layer.is_transposed else 1]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.float_dtype, device=device)
        weight.layer = layer
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FloatWeight(size={tuple(self.shape)}, dtype={self.dtype}, format={self.layer.config})"

    def __setitem__(self, index: Any, value: Any) -> None:
        raise self._frozen("an assignment")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise self._frozen("an assignment")
        super().__setattr__(name, value)

    def _frozen(self, operation: object) -> RuntimeError:
        return RuntimeError(
            f"{operation} would change the weight of a quantized layer, which is frozen: {self.layer}; "
            "give this layer the format None"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(first := args[0], cls):
            if func is torch.ops.aten.detach.default:
                return cls(first.layer, first.device)
            is_move = func is torch.ops.aten._to_copy.default and kwargs.get("dtype", first.dtype) == first.dtype
            if is_move and kwargs.get("device", first.device) != first.device:
                return cls(first.layer, kwargs["device"])
        for weight in (first, kwargs.get("out")):
            if isinstance(weight, cls) and func._schema.is_mutable and ("out" in kwargs) == (weight is not first):
                raise weight._frozen(func)
        args, kwargs = tree_map_only(cls, lambda weight: weight.layer.float_weight().to(weight.device), (args, kwargs))
        return func(*args, **kwargs)


class _Buffers(dict[str, Tensor | None]):
    """accelerate moves a buffer by reading the attribute of that name, and storing the moved tensor here."""

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if isinstance(value, FloatWeight):
            value = value.layer._packed("weight").to(value.device)
        super().__setitem__(name, value)


def round_linear(
    module: nn.Module, weight: Tensor, bias: Tensor | None, config: QuantConfig, dtype: torch.dtype
) -> Linear:
    return Linear.replacing(module, linear.Linear.from_float(as_rows(module, weight), config, bias, dtype))


class ScaledActivation(nn.Module):
    """AWQ divides an activation function's output by the factors that it has put into the next layer's columns."""

    def __init__(self, function: nn.Module, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.function = function
        self.scales = nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) / self.scales
