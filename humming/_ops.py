"""Loads the compiled operators, and adds what torch wants from Python: fake kernels and the gradient."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from humming.config import ACTIVATION_SCALES, ACTIVATIONS, GROUP_UNIT, SCALE_DTYPES, Format, ceil_div
from humming.dtypes import ACTIVATION_DTYPES, TORCH_DTYPES
from humming.hadamard import rotate

_LIBRARY = Path(__file__).with_name("libhumming.so")

try:
    torch.ops.load_library(str(_LIBRARY))
except OSError as error:
    problem = f"does not load with torch {torch.__version__}: {error.__cause__}" if _LIBRARY.exists() else "is missing"
    raise ImportError(
        f"Humming's compiled library {_LIBRARY} {problem}. Build it with `pip install -e .` in the source folder, "
        "or, after `pip install .`, start Python outside that folder."
    ) from error

repack = torch.ops.humming.repack.default
unpack = torch.ops.humming.unpack.default
dequantize = torch.ops.humming.dequantize.default
quantize_activations = torch.ops.humming.quantize_activations.default
quantize_activations_out = torch.ops.humming.quantize_activations_out.default
gemm = torch.ops.humming.gemm.default
gemm_no_grad = torch.ops.humming.gemm.no_grad
gemm_out = torch.ops.humming.gemm_out.default
fused_moe = torch.ops.humming.fused_moe.default
fused_moe_no_grad = torch.ops.humming.fused_moe.no_grad
fused_moe_out = torch.ops.humming.fused_moe_out.default
moe_gemm = torch.ops.humming.moe_gemm.default

# A packed weight consists of tiles of one size. Scales can be folded if those of a row lie within 2^FOLD_RANGE.
TILE_ROWS, TILE_COLUMNS, _ROW_TABLES, FOLD_RANGE = torch.ops.humming._layout_constants()


def split_row_tables(weight_scale: Tensor, count: int) -> Tensor:
    """Sorts by weight the packed `weight_scale` of `count` weights, each of whole tiles, that were packed as one."""
    return weight_scale.view(_ROW_TABLES, count, -1).transpose(0, 1).flatten()


@torch.library.register_fake(repack)
def _repack_fake(
    weight: Tensor,
    weight_scale: Tensor,
    zero_point: Tensor | None,
    weight_scale_2: Tensor | None,
    column_order: Tensor | None,
    format: int,
    n: int,
    k: int,
) -> tuple[Tensor, Tensor]:
    order = 0 if column_order is None else column_order.shape[0]
    row_tiles = ceil_div(n, TILE_ROWS)
    tiles = weight.new_empty(row_tiles, ceil_div(order or k, TILE_COLUMNS), torch.ops.humming._tile_words(format))
    return tiles, weight.new_empty(_ROW_TABLES * row_tiles * TILE_ROWS + order)


@torch.library.register_fake(unpack)
def _unpack_fake(weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int) -> tuple[Tensor, ...]:
    fields = Format.decode(format)
    order = weight.shape[1] * TILE_COLUMNS if fields.reordered else 0
    rows = ceil_div(n, fields.group_size_n or n)
    groups = ceil_div(order or k, fields.group_units * GROUP_UNIT) if fields.group_units else 1
    scale_dtype = SCALE_DTYPES[fields.scale_dtype]
    zero_shape = [(0,), (ceil_div(n * fields.bits, 32), groups), (n, groups)][fields.zero_point]
    return (
        weight.new_empty(n, ceil_div(k * fields.bits, 32)),
        weight.new_empty(rows, groups, dtype=torch.uint8 if scale_dtype.num_bits == 8 else TORCH_DTYPES[scale_dtype]),
        weight.new_empty(zero_shape, dtype=ACTIVATION_DTYPES[fields.dtype] if fields.zero_point == 2 else torch.int32),
        weight.new_empty([0, 1, n][fields.scale_2_type], dtype=torch.float32),
        weight.new_empty(order),
    )


@torch.library.register_fake(dequantize)
def _dequantize_fake(weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int, float32: bool = True) -> Tensor:
    return weight.new_empty(n, k, dtype=torch.float32 if float32 else ACTIVATION_DTYPES[Format.decode(format).dtype])


def _input_dtype(fields: Format) -> torch.dtype:
    """The type of activations once they are quantized for the GEMM."""
    activation = ACTIVATIONS[fields.activation]
    return TORCH_DTYPES[activation] if activation else ACTIVATION_DTYPES[fields.dtype]


@torch.library.register_fake(quantize_activations)
def _quantize_activations_fake(
    x: Tensor,
    format: int,
    x_scale: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    function: int = 0,
    gating: int = 0,
    *parameters: float,
) -> tuple[Tensor, Tensor]:
    fields = Format.decode(format)
    k = x.shape[-1] // (2 if gating else 1)
    scale = ACTIVATION_SCALES[fields.activation_scale]
    shape = [1] if isinstance(scale, str) else [*x.shape[:-1], ceil_div(k, scale) if scale else 1]
    scales = x.new_empty(shape if fields.activation else [0], dtype=torch.float32)
    return x.new_empty(*x.shape[:-1], k, dtype=_input_dtype(fields)), scales


@torch.library.register_fake(quantize_activations_out)
def fake_write(*arguments: Any) -> None:
    """The fake kernel of an operator that returns nothing."""


def _check_fake_x(x: Tensor, weight: Tensor, format: int, k: int) -> torch.dtype:
    """Checks what a fake kernel can check of a GEMM's input, and returns the type of the output."""
    fields = Format.decode(format)
    dtype = ACTIVATION_DTYPES[fields.dtype]
    accepted = dict.fromkeys((dtype, _input_dtype(fields)))
    torch._check(x.dtype in accepted, lambda: f"x must be {' or '.join(map(str, accepted))}, got {x.dtype}")
    torch._check(x.dim() > 0 and x.shape[-1] == k, lambda: f"x must have shape [..., {k}], got {list(x.shape)}")
    torch._check(x.device == weight.device, lambda: f"x must be on weight's device {weight.device}, got {x.device}")
    return dtype


@torch.library.register_fake(gemm)
@torch.library.register_fake(gemm_no_grad)
def _gemm_fake(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, format: int, n: int, k: int, *others: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], n, dtype=_check_fake_x(x, weight, format, k))


@torch.library.register_fake(gemm_out)
@torch.library.register_fake(moe_gemm)
def _gemm_out_fake(out: Tensor, *arguments: Any) -> None:
    _gemm_fake(*arguments)


@torch.library.register_fake(fused_moe)
@torch.library.register_fake(fused_moe_no_grad)
def _fused_moe_fake(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    w13: Tensor,
    w13_scale: Tensor,
    w13_bias: Tensor | None,
    w2: Tensor,
    w2_scale: Tensor,
    w2_bias: Tensor | None,
    w13_format: int,
    w2_format: int,
    hidden: int,
    *others: Any,
) -> Tensor:
    return x.new_empty(x.shape, dtype=_check_fake_x(x, w13, w13_format, hidden))


@torch.library.register_fake(fused_moe_out)
def _fused_moe_out_fake(out: Tensor, *arguments: Any) -> None:
    _fused_moe_fake(*arguments)


def refusing_gradient(message: str) -> Callable[..., NoReturn]:
    """A backward function that raises. A model that is only being run therefore works even without `no_grad`."""

    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(message)

    return backward


_quantizer_backward = refusing_gradient(
    "quantize_activations, 8-bit activations and their scales have no gradient; "
    "give the layer a 16-bit x, which it quantizes with a straight-through gradient, or detach them"
)
_moe_backward = refusing_gradient(
    "fused_moe has no gradient; detach x and topk_weights, or run it under torch.no_grad()"
)


def _save_for_gemm_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, _, *ctx.format_and_shape = inputs[:7]
    ctx.was_quantized = x.dtype != output.dtype
    ctx.save_for_backward(weight, weight_scale)


def _gemm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and is dequantized only for this call. Quantizing x counts as the identity."""
    if any(ctx.needs_input_grad[8:9]) or (ctx.was_quantized and ctx.needs_input_grad[0]):
        _quantizer_backward(ctx)
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = grad @ dequantize(*ctx.saved_tensors, *ctx.format_and_shape, False)
        if log2_hadamard := Format.decode(ctx.format_and_shape[0]).log2_hadamard:
            grad_x = rotate(grad_x, 2**log2_hadamard).to(grad.dtype)
    if ctx.needs_input_grad[3]:
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
    return grad_x, None, None, grad_bias, None, None, None, None, None, None


def _write_without_gradient(operator: Any, out: Tensor, *arguments: Any) -> None:
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (out, *arguments)):
        raise RuntimeError(f"{operator.name()} records no gradient, but an argument requires one; use torch.no_grad()")
    with torch._C._AutoDispatchBelowAutograd():
        operator(out, *arguments)
    torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old contents


torch.library.register_autograd(quantize_activations, _quantizer_backward)
torch.library.register_autograd(gemm, _gemm_backward, setup_context=_save_for_gemm_backward)
torch.library.register_autograd(fused_moe, _moe_backward)

# Those autograd kernels run in Python, and cost microseconds even with nothing to record. These overloads skip them.
_registrations = torch.library.Library("humming", "IMPL")
for _operator in (gemm_no_grad, fused_moe_no_grad):
    _registrations.impl(_operator, torch.library.fallthrough_kernel, "Autograd")
for _operator in (fused_moe_out, moe_gemm):
    _registrations.impl(_operator, partial(_write_without_gradient, _operator), "Autograd")
