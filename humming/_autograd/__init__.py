"""The operators' gradients. Every derivative that passes through one is right or raises an error.

Autograd kernels run in Python, and cost microseconds even with nothing to record. Decoding is bound by host time, so
a call that needs no derivative goes round them: through a `no_grad` overload, or through `write`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_inference_mode_enabled
from torch._C import _AutoDispatchBelowAutograd, _increment_version, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from humming import _autocast, _ops  # noqa: F401 (`_autocast` registers kernels)
from humming._autograd import gemm, moe, router

# Only torch.func's transforms and torch.jit.trace switch these dispatch keys on. Under them a tensor
# does not show whether it requires a gradient, or the call is recorded to be run on other tensors.
_TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "Tracer")
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY

_library = torch.library.Library("humming", "IMPL")


def may_be_differentiated() -> bool:
    """Whether a call must not take a `no_grad` overload, even if none of its tensors requires a gradient.

    That is so in forward mode, and while a graph is recorded. torch.compile alone records again for other tensors.
    """
    if forward_ad._current_level >= 0:
        return True
    if is_dynamo_compiling():  # Up to torch 2.11, Dynamo takes is_exporting() to be true even under torch.compile.
        return torch.compiler._is_exporting_flag
    return _len_torch_dispatch_stack() > 0 and (is_exporting() or torch._C._get_dispatch_mode(_MAKE_FX) is not None)


def _needs_gradient(operator: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether a backward pass may follow. Raises if a forward-mode one is under way."""
    if forward_ad._current_level >= 0:
        tensors = (value for value in arguments if isinstance(value, Tensor))
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(
                f"{operator.name()} has no forward-mode gradient, but an argument has a tangent; detach it"
            )
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def register_backward(
    operator: Any,
    backward: Callable[..., tuple[Tensor | None, ...]],
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    no_grad: Any = None,
) -> None:
    """As `torch.library.register_autograd`, which would drop tangents. `no_grad` is the overload for inference."""

    def run(*arguments: Any) -> Any:
        with _AutoDispatchBelowAutograd():
            return operator(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        if save:
            save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def kernel(*arguments: Any) -> Any:
        if not _needs_gradient(operator, arguments):
            return run(*arguments)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"{operator.name()} has no gradient under torch.func.grad, vjp or jacrev; use torch.autograd.grad"
            )
        return function.apply(*arguments)

    _library.impl(operator, kernel, "Autograd")
    if no_grad:
        _library.impl(no_grad, torch.library.fallthrough_kernel, "Autograd")
        for key in _TRANSFORM_KEYS:
            _library.impl(no_grad, operator, key)


def register_write(operator: Any) -> None:
    """For an operator that writes its first argument, which autograd cannot follow."""

    def kernel(out: Tensor, *arguments: Any) -> None:
        if _needs_gradient(operator, (out, *arguments)):
            raise RuntimeError(
                f"{operator.name()} records no gradient, but an argument requires one; use torch.no_grad()"
            )
        with _AutoDispatchBelowAutograd():
            operator(out, *arguments)
        _increment_version((out,))  # so that autograd notices if it had saved the old contents

    _library.impl(operator, kernel, "Autograd")


def write(operator: Any, arguments: tuple[Any, ...]) -> None:
    """Calls an operator of `register_write`, for a caller who knows that no argument requires a gradient."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        operator(*arguments)
        return
    if is_inference_mode_enabled():  # it skips autograd kernels already
        operator(*arguments)
    else:
        with _AutoDispatchBelowAutograd():
            operator(*arguments)
    _increment_version(arguments[:1])


def refusing_gradient(message: str) -> Callable[..., NoReturn]:
    """A backward function that raises. A model that is only being run therefore works even without `no_grad`."""

    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(message)

    return backward


register_backward(_ops.gemm, gemm.backward, gemm.save, no_grad=_ops.gemm_no_grad)
register_backward(_ops.fused_gemm, gemm.backward, gemm.save_fused, no_grad=_ops.fused_gemm_no_grad)
register_backward(_ops.fused_moe, moe.backward, moe.save, no_grad=_ops.fused_moe_no_grad)
register_backward(_ops.route, router.backward, router.save, no_grad=_ops.route_no_grad)
register_backward(_ops.quantize_activations, refusing_gradient(gemm.QUANTIZER_REFUSAL))
for _operator in (_ops.gemm_out, _ops.fused_gemm_out, _ops.fused_moe_out, _ops.moe_gemm, _ops.quantize_activations_out):
    register_write(_operator)
