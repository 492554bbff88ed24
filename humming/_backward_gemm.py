"""grad W, the product that a backward pass needs. The kernels compute only x W^T, so torch multiplies here.

A weight is decoded one band of columns at a time. Each band gives whole columns of the result, so no sum is split.
Nothing here reads a tensor on the host, and nothing adds atomically.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from humming import _ops
from humming.config import Format, ceil_div
from humming.hadamard import rotate

BAND_WEIGHTS = 2**27  # So many weights are decoded at once, unless one k-block of a matrix has more.
_MAX_GROUPS = 1023  # of torch's grouped product


def times_weight(grad: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int) -> Tensor:
    """The gradient [..., k] of a GEMM's x, from that [..., n] of its output. Quantizing x counts as the identity."""
    if n * k <= BAND_WEIGHTS:
        return _rotated_back(grad @ _ops.dequantize(weight, weight_scale, format, n, k, False), format)
    result = _by_bands(lambda band: grad @ band[0], weight[None], weight_scale[None], format, n)
    if Format.decode(format).reordered:
        result = result.index_select(-1, _packed_columns(weight[None], weight_scale[None], k)[0])
    return _rotated_back(result[..., :k], format)


def times_experts(
    grad: Tensor, experts: Tensor, offsets: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int
) -> Tensor:
    """The same for the rows [R, n] of a stack of experts, in the grouped contiguous form of `moe_gemm`.

    `offsets` is int32 and starts at 0. `experts` has each row's expert. Rows from `offsets[-1]` on may name any of
    them, and their results are arbitrary.
    """
    if _has_grouped_mm(grad, weight):
        result = _by_bands(partial(torch._grouped_mm, grad, offs=offsets[1:]), weight, weight_scale, format, n)
    else:
        result = _by_blocks(grad, experts, offsets, weight, weight_scale, format, n)
    if Format.decode(format).reordered:
        result = result.gather(1, _packed_columns(weight, weight_scale, k)[experts])
    return _rotated_back(result[:, :k], format)


def _has_grouped_mm(grad: Tensor, weight: Tensor) -> bool:
    """On other GPUs and in float16, torch reads the offsets on the host. It needs rows of whole 16 bytes."""
    count, rows = len(weight), len(weight) * weight.shape[1] * _ops.TILE_ROWS
    if count > _MAX_GROUPS or rows * _ops.TILE_COLUMNS > BAND_WEIGHTS or grad.shape[1] % 8:
        return False
    if not grad.is_cuda:
        return grad.dtype == torch.bfloat16
    return grad.dtype == torch.bfloat16 and torch.cuda.get_device_capability(grad.device) in ((9, 0), (10, 0))


def _by_blocks(
    grad: Tensor, experts: Tensor, offsets: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int
) -> Tensor:
    """Cuts each expert's rows into blocks of one size, for a batched product whose shape the routing does not change.

    A block is as long as the mean expert, so there are fewer than two blocks for each expert.
    """
    routes, count, device = len(grad), len(weight), grad.device
    size = ceil_div(routes, count)
    blocks = torch.arange(min(routes, (routes + count * (size - 1)) // size), device=device)
    lengths = (offsets.diff() + size - 1) // size
    ends = lengths.cumsum(0)
    shifts = (ends - lengths) * size - offsets[:-1]  # from an expert's rows to their places in the blocks
    owners = torch.searchsorted(ends, blocks, right=True).clamp_max(count - 1)
    sources = ((blocks * size - shifts[owners])[:, None] + torch.arange(size, device=device)).clamp_max(routes - 1)
    places = (torch.arange(routes, device=device) + shifts[experts]).clamp_max(len(blocks) * size - 1)

    rows = weight.shape[1] * _ops.TILE_ROWS
    step = max(BAND_WEIGHTS // (rows * weight.shape[2] * _ops.TILE_COLUMNS), 1)
    results = [
        _by_bands(partial(torch.bmm, grad[source]), weight.index_select(0, owner), weight_scale[owner], format, n)
        for source, owner in zip(sources.split(step), owners.split(step), strict=True)
    ]
    return torch.cat(results).flatten(0, 1)[places]


def _by_bands(product: Callable[[Tensor], Tensor], stack: Tensor, scales: Tensor, format: int, n: int) -> Tensor:
    """Joins the `product` of each band [count, n, columns] of a stack of weights. Columns keep their packed order.

    A packed tile holds all that its weights need, so a band of the whole stack is decoded as one tall matrix.
    """
    count, row_tiles, k_blocks, _ = stack.shape
    rows = count * row_tiles * _ops.TILE_ROWS
    tables = scales[:, : _table_words(stack)].unflatten(1, (_ops._ROW_TABLES, -1)).transpose(0, 1).flatten()
    plain = Format.decode(format)._replace(reordered=0, log2_hadamard=0).encode()
    bands = ceil_div(k_blocks, max(BAND_WEIGHTS // (rows * _ops.TILE_COLUMNS), 1))

    def decode(tiles: Tensor) -> Tensor:
        columns = tiles.shape[1] * _ops.TILE_COLUMNS
        return _ops.dequantize(tiles.contiguous(), tables, plain, rows, columns, False).view(count, -1, columns)[:, :n]

    results = [product(decode(tiles)) for tiles in stack.flatten(0, 1).split(ceil_div(k_blocks, bands), 1)]
    return torch.cat(results, -1) if len(results) > 1 else results[0]


def _table_words(stack: Tensor) -> int:
    """A packed `weight_scale` has its row tables first, and then any column order."""
    return _ops._ROW_TABLES * stack.shape[1] * _ops.TILE_ROWS


def _packed_columns(stack: Tensor, scales: Tensor, k: int) -> Tensor:
    """Where each weight of a stack with act-order has packed each of its k columns."""
    order = scales[:, _table_words(stack) :]
    return order.masked_fill(order < 0, k).argsort(1)[:, :k]


def _rotated_back(grad: Tensor, format: int) -> Tensor:
    log2_hadamard = Format.decode(format).log2_hadamard
    return rotate(grad, 2**log2_hadamard).to(grad.dtype) if log2_hadamard else grad
