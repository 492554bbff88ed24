"""The linear layers of a model: which ones can be replaced, and the layer that takes their place."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from humming import linear
from humming._autocast import call_with_casts, is_autocast
from humming.config import QuantConfig
from humming.hadamard import rotate
from humming.standard import WIDE_FLOATS

# Routers are small, and a small error in one sends a token to another expert.
ROUTER = re.compile(r"(^|\.)(router|shared_expert_gate)(\.|$)|\.gate(\.|$)")
# The methods that compute x W^T + bias and nothing else. The last holds W as [K, N].
PLAIN_FORWARDS = ("Linear.forward", "FalconLinear.forward", "Conv1D.forward")
HOOK_TABLES = re.compile(r"_(forward|backward)(_pre)?_hooks.*|_is_full_backward_hook")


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


def with_hooks_of(old: nn.Module, new: nn.Module) -> nn.Module:
    vars(new).update({name: table for name, table in vars(old).items() if HOOK_TABLES.fullmatch(name)})
    return new


class Replacement(linear.Linear):
    """A `humming.Linear` for code that was written around a float layer.

    Such code casts its input to `weight.dtype`, passes float32, or multiplies by `weight` itself.
    """

    float_dtype: torch.dtype
    is_transposed: bool
    _is_hf_initialized = True  # or else transformers would try to fill the weight with random numbers
    runs_on: torch.device | None = None  # set if the packed weight is kept elsewhere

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

    def float_weight(self, dtype: torch.dtype | None = None) -> Tensor:
        weight = self.dequantize()
        if size := self.config.hadamard_block_size:
            weight = rotate(weight, size)
        return (weight.t() if self.is_transposed else weight).to(dtype or self.float_dtype).contiguous()

    def forward(self, x: Tensor, out: Tensor | None = None, input_scale: Tensor | None = None, **fused: Any) -> Tensor:
        dtype = getattr(x, "dtype", None)
        if dtype is self.layer_config.dtype or out is not None or dtype not in WIDE_FLOATS or is_autocast(x):
            return linear.Linear.forward(self, x, out, input_scale, **fused)
        call: Any = partial(linear.Linear.forward, self, input_scale=input_scale, **fused)
        if fused or (self.bias is not None and self.bias.requires_grad):
            return call(x.to(self.dtype)).to(x.dtype)
        return call_with_casts(call, [x], [self.dtype], x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Replacement":
        super()._apply(fn, recurse)
        if not self._packed("weight").is_meta:
            self._set_float_dtype(fn(self._packed("weight").new_empty(0, dtype=self.float_dtype)).dtype)
        return self


class Linear(Replacement, nn.Linear):  # type: ignore[misc, override]
    """PEFT finds the layers that it can adapt by their class."""


def replace_linear(module: Any, layer: Any) -> Replacement:
    """Gives `layer`, a `humming.Linear`, the kind of class that `module` has, and the type of its weight."""
    layer.is_transposed = not isinstance(module, nn.Linear)
    if layer.is_transposed:
        from humming.model.conv1d import Conv1D  # it needs transformers
    layer.__class__ = Conv1D if layer.is_transposed else Linear
    layer._buffers = _Buffers(layer._buffers)
    layer._set_float_dtype(module.weight.dtype)
    return layer.train(module.training)


class FloatWeight(Tensor):
    """Has the shape, type and device of a layer's float weight. Only an operation on it decodes the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    layer: Replacement

    def __new__(cls, layer: Replacement, device: torch.device) -> "FloatWeight":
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
            "call model.dequantize() first, as for merging an adapter, or give this layer the format None"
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
) -> Replacement:
    return replace_linear(module, linear.Linear.from_float(as_rows(module, weight), config, bias, dtype))


class ScaledActivation(nn.Module):
    """AWQ divides an activation function's output by the factors that it has put into the next layer's columns."""

    def __init__(self, function: nn.Module, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.function = function
        self.scales = nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) / self.scales
