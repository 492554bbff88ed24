"""Loads the compiled operators, and adds their fake kernels. `_autograd` adds their gradients."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from humming.config import ACTIVATION_SCALES, ACTIVATIONS, GROUP_UNIT, MXFP4_ACTIVATION, SCALE_DTYPES, Format, ceil_div
from humming.dtypes import ACTIVATION_DTYPES, TORCH_DTYPES

_LIBRARY = Path(__file__).with_name("libhumming.so")

try:
    torch.ops.load_library(str(_LIBRARY))
except OSError as error:
    problem = f"does not load with torch {torch.__version__}: {error.__cause__}" if _LIBRARY.exists() else "is missing"
    raise ImportError(
        f"Humming's compiled library {_LIBRARY} {problem}. Build it with `pip install -e .` in the source folder, "
        "or, after `pip install .`, start Python outside that folder."
    ) from error


def _call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Torch's own `__call__`, but a failed allocation is an OutOfMemoryError, which callers catch to try again.

    The stable ABI lets the library throw only what becomes a RuntimeError. A wrapper would add a frame to each call.
    """
    try:
        return self._op(*arguments, **keywords)
    except RuntimeError as error:
        if not (message := str(error)).startswith("could not allocate"):  # from `allocate` in csrc/bindings
            raise
        # Some callers, such as accelerate, look for the first words of torch's own message.
        raise torch.OutOfMemoryError("CUDA out of memory. " * (" on cuda:" in message) + message) from None


class _Overload(OpOverload):
    __call__ = _call


class _Packet(OpOverloadPacket):
    __call__ = _call


def load_operator(name: str, overload: str = "default") -> Any:
    """An operator of the library. It is changed in place, since compiled graphs find it under `torch.ops` too."""
    packet = getattr(torch.ops.humming, name)
    operator = getattr(packet, overload)
    packet.__class__, operator.__class__ = _Packet, _Overload
    return operator


def register_fake(operator: Any, fake: Any = None) -> Any:
    """As `torch.library.register_fake`. One meta tensor sends a real call here, which must not return empty memory."""
    if fake is None:
        return lambda fake: register_fake(operator, fake)

    def checked(*arguments: Any) -> Any:
        named = zip(operator._schema.arguments, arguments, strict=False)
        tensors = {formal.name: value for formal, value in named if isinstance(value, Tensor)}
        if on_meta := [name for name, tensor in tensors.items() if tensor.device.type == "meta"]:
            for name, tensor in tensors.items():
                if name not in on_meta and tensor.numel():
                    raise RuntimeError(
                        f"{operator.name()}: {name} is on {tensor.device}, but {', '.join(on_meta)} on the meta "
                        "device, where tensors have no values; load all of the layer's tensors first"
                    )
        return fake(*arguments)

    torch.library.register_fake(operator, checked)
    return fake


repack = load_operator("repack")
unpack = load_operator("unpack")
dequantize = load_operator("dequantize")
dequantize_band = load_operator("_dequantize_band")
quantize_activations = load_operator("quantize_activations")
quantize_activations_out = load_operator("quantize_activations_out")
gemm = load_operator("gemm")
gemm_no_grad = load_operator("gemm", "no_grad")
gemm_out = load_operator("gemm_out")
fused_gemm = load_operator("fused_gemm")
fused_gemm_no_grad = load_operator("fused_gemm", "no_grad")
fused_gemm_out = load_operator("fused_gemm_out")
fused_moe = load_operator("fused_moe")
fused_moe_no_grad = load_operator("fused_moe", "no_grad")
fused_moe_out = load_operator("fused_moe_out")
moe_gemm = load_operator("moe_gemm")
route = load_operator("route")
route_no_grad = load_operator("route", "no_grad")

# A packed weight consists of tiles of one size. Scales can be folded if those of a row lie within 2^FOLD_RANGE.
TILE_ROWS, TILE_COLUMNS, _ROW_TABLES, FOLD_RANGE = torch.ops.humming._layout_constants()


def split_row_tables(weight_scale: Tensor, count: int) -> Tensor:
    """Sorts by weight the packed `weight_scale` of `count` weights, each of whole tiles, that were packed as one."""
    return weight_scale.view(_ROW_TABLES, count, -1).transpose(0, 1).flatten()


def cut_into_bands(stack: Tensor, n: int, most: int) -> list[tuple[int, int]]:
    """The last arguments of `dequantize_band` for even bands of `most` weights or fewer, or else the narrowest ones."""
    blocks = stack.shape[2]
    width = ceil_div(blocks, ceil_div(blocks, max(most // narrowest_band(stack, n), 1)))
    return [(first, min(width, blocks - first)) for first in range(0, blocks, width)]


def narrowest_band(stack: Tensor, n: int) -> int:
    """The fewest weights of a stack that `dequantize_band` can decode at once."""
    return len(stack) * n * TILE_COLUMNS


@register_fake(repack)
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


@register_fake(unpack)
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


@register_fake(dequantize)
def _dequantize_fake(weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int, float32: bool = True) -> Tensor:
    return weight.new_empty(n, k, dtype=torch.float32 if float32 else ACTIVATION_DTYPES[Format.decode(format).dtype])


@register_fake(dequantize_band)
def _dequantize_band_fake(
    weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int, first_block: int, blocks: int
) -> tuple[Tensor, Tensor]:
    fields = Format.decode(format)
    count, columns = weight.shape[0], blocks * TILE_COLUMNS
    values = weight.new_empty(count, n, columns, dtype=ACTIVATION_DTYPES[fields.dtype])
    return values, weight.new_empty((count, columns) if fields.reordered else (0,))


def _input_dtype(fields: Format) -> torch.dtype:
    """The type of activations once they are quantized for the GEMM."""
    activation = ACTIVATIONS[fields.activation]
    return TORCH_DTYPES.get(activation, torch.uint8) if activation else ACTIVATION_DTYPES[fields.dtype]


@register_fake(quantize_activations)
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
    scales = x.new_empty([0] if fields.activation in (0, MXFP4_ACTIVATION) else shape, dtype=torch.float32)
    return x.new_empty(*x.shape[:-1], fields.input_width(k), dtype=_input_dtype(fields)), scales


@register_fake(quantize_activations_out)
def fake_write(*arguments: Any) -> None:
    """The fake kernel of an operator that returns nothing."""


def _check_fake_x(x: Tensor, weight: Tensor, format: int, k: int) -> torch.dtype:
    """Checks what a fake kernel can check of a GEMM's input, and returns the type of the output."""
    fields = Format.decode(format)
    dtype = ACTIVATION_DTYPES[fields.dtype]
    accepted = dict.fromkeys((dtype, _input_dtype(fields)))
    torch._check(x.dtype in accepted, lambda: f"x must be {' or '.join(map(str, accepted))}, got {x.dtype}")
    k = k if x.dtype == dtype else fields.input_width(k)
    torch._check(x.dim() > 0 and x.shape[-1] == k, lambda: f"x must have shape [..., {k}], got {list(x.shape)}")
    torch._check(x.device == weight.device, lambda: f"x must be on weight's device {weight.device}, got {x.device}")
    return dtype


@register_fake(gemm)
@register_fake(gemm_no_grad)
def _gemm_fake(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, format: int, n: int, k: int, *others: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], n, dtype=_check_fake_x(x, weight, format, k))


@register_fake(gemm_out)
@register_fake(moe_gemm)
def _gemm_out_fake(out: Tensor, *arguments: Any) -> None:
    _gemm_fake(*arguments)


@register_fake(fused_gemm)
@register_fake(fused_gemm_no_grad)
def _fused_gemm_fake(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    format: int,
    n: int,
    k: int,
    plan: int,
    x_scale: Tensor | None,
    x_zero_point: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
    residual: Tensor | None,
    function: int = 0,
    gated: bool = False,
    *parameters: float,
) -> Tensor:
    result = x.new_empty(*x.shape[:-1], n // 2 if gated else n, dtype=_check_fake_x(x, weight, format, k))
    if residual is not None:
        message = "residual must have the result's shape {}, got {}"
        torch._check(residual.shape == result.shape, lambda: message.format(list(result.shape), list(residual.shape)))
    return result


@register_fake(fused_gemm_out)
def _fused_gemm_out_fake(out: Tensor, *arguments: Any) -> None:
    _fused_gemm_fake(*arguments)


@register_fake(fused_moe)
@register_fake(fused_moe_no_grad)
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
    return x.new_empty(*x.shape[:-1], hidden, dtype=_check_fake_x(x, w13, w13_format, hidden))


@register_fake(fused_moe_out)
def _fused_moe_out_fake(out: Tensor, *arguments: Any) -> None:
    _fused_moe_fake(*arguments)


@register_fake(route)
@register_fake(route_no_grad)
def _route_fake(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    top_k: int,
    scoring: int = 0,
    renormalize: bool = True,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    shared_slots: int = 0,
    shared_gate: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*x.shape[:-1], top_k + shared_slots)
    normalized = x.new_empty(0 if norm_weight is None else x.shape)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32), normalized
