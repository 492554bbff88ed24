"""Calls with other float types than the layer's own, and autocast, which is one of them.

Autocast is a dispatch key, so a call outside it pays nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard

from humming import _ops
from humming.config import Format
from humming.dtypes import ACTIVATION_DTYPES
from humming.standard import WIDE_FLOATS

_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}

_library = torch.library.Library("humming", "IMPL")


def is_autocast(x: Tensor) -> bool:
    return x.device.type in _KEYS and torch.is_autocast_enabled(x.device.type)


def narrowed(parameter: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """A float32 parameter in the layer's type. Autocast casts it later, and then scales its gradient."""
    return parameter if out is None and is_autocast(parameter) else parameter.to(dtype)


def call_with_casts(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    result_dtype: torch.dtype,
) -> Tensor:
    """Calls `function` on `tensors` in `dtypes`, and casts its result. No other input of it may require a gradient.

    The first of `dtypes` is the layer's.
    Training in bfloat16 or float32 scales no loss, so its gradients would underflow in a float16 layer. They are
    therefore scaled on their way through it.
    """
    is_narrower = result_dtype != torch.float16 and torch.float16 in dtypes[:1]
    if not (is_narrower and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return _as(function(*map(_as, tensors, dtypes)), result_dtype)
    # The gradient of `carrier` is the scale. Autograd hands it from the result's cast to that of the inputs.
    carrier, *inputs = _Unscale.apply(dtypes, *tensors)
    inputs = [new if old.requires_grad else new.detach() for old, new in zip(tensors, inputs, strict=True)]
    return _Scale.apply(function(*inputs), carrier, result_dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` takes microseconds even to do nothing


class _Scale(torch.autograd.Function):
    """Casts a float16 result. Backwards, a power of two brings the largest gradient to between a half and one."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, carrier: Tensor, dtype: torch.dtype) -> Tensor:
        return result.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        largest = torch.linalg.vector_norm(grad.detach(), torch.inf) if grad.numel() else grad.new_ones(())
        scale = largest.float().nan_to_num(1, 1).log2().ceil().clamp(-100, 100).neg().exp2()
        return (grad * scale).half(), scale, None


class _Unscale(torch.autograd.Function):
    """Casts the inputs. Backwards, it takes that power of two out again."""

    @staticmethod
    def forward(ctx: Any, dtypes: Sequence[torch.dtype], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtypes = [tensor.dtype for tensor in tensors]
        inputs = [tensor.to(dtype, copy=True) for tensor, dtype in zip(tensors, dtypes, strict=True)]
        return tensors[0].new_zeros((), dtype=torch.float32), *inputs

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *((grad.float() / scale).to(dtype) for grad, dtype in zip(grads, ctx.dtypes, strict=True))


def register_autocast(operator: Any, format_name: str, cast: Sequence[str], kept: Sequence[str] = ()) -> None:
    """Under autocast, the arguments `cast` may have any float type, and the result has autocast's.

    `kept` are any other arguments that have a gradient.
    """
    names = [formal.name for formal in operator._schema.arguments]
    format_index = names.index(format_name)
    cast_indices, indices = ([names.index(name) for name in each] for each in (cast, (*cast, *kept)))

    def kernel(device_type: str, keys: DispatchKeySet, *arguments: Any) -> Tensor:
        dtype = ACTIVATION_DTYPES[Format.decode(arguments[format_index]).dtype]
        result_dtype = torch.get_autocast_dtype(device_type)
        given = [index for index in indices if index < len(arguments)]  # the dispatcher leaves out trailing defaults
        floats = [index for index in given if getattr(arguments[index], "dtype", None) in WIDE_FLOATS]
        values = list(arguments)

        def run(*tensors: Tensor) -> Tensor:
            for index, tensor in zip(floats, tensors, strict=True):
                values[index] = tensor
            return operator(*values)

        with _ExcludeDispatchKeyGuard(keys):
            dtypes = [dtype if index in cast_indices else arguments[index].dtype for index in floats]
            return call_with_casts(run, [arguments[index] for index in floats], dtypes, result_dtype)

    for device_type, key in _KEYS.items():
        _library.impl(operator, partial(kernel, device_type, DispatchKeySet(key)), key.name)


for _operator in (_ops.gemm, _ops.gemm_no_grad):
    register_autocast(_operator, "format", ("x", "bias"))
for _operator in (_ops.fused_gemm, _ops.fused_gemm_no_grad):
    register_autocast(_operator, "format", ("x", "bias", "norm_weight", "residual"))
for _operator in (_ops.fused_moe, _ops.fused_moe_no_grad):
    register_autocast(_operator, "w13_format", ("x", "norm_weight", "residual"), ("topk_weights",))
